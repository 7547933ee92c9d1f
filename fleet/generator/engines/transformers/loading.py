"""Opens a generator's device, and loads a model onto it."""

from typing import Any

import torch
import transformers

from fleet.generator.engine import EngineConfig
from fleet.generator.engines.transformers.placement import choose_device
from fleet.generator.errors import ModelError, first_line


def open_device(named: str | None, index: int) -> Any:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    name = choose_device(named, accelerator and accelerator.type, torch.accelerator.device_count(), index)
    try:
        device = torch.device(name)
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ModelError(f"torch cannot use the device {name!r}: {first_line(error)}") from None
    if device.type != "cpu" and device.index is not None:
        torch.accelerator.set_device_index(device.index)
    return device


def load_model(auto_class: Any, config: EngineConfig, device: Any) -> Any:
    transformers.logging.disable_progress_bar()
    # Half precision is slow on most CPUs.
    dtype = torch.float32 if config.precision == "fp32" or device.type == "cpu" else "auto"
    try:
        model, report = auto_class.from_pretrained(
            config.directory,
            dtype=dtype,
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{auto_class.__name__} cannot load {config.directory} with no remote code: {first_line(error)}"
        ) from None
    # transformers would fill them with random values. Embeddings do not pass through a bare encoder's pooler.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise ModelError(f"the weights in {config.directory} have no tensor {missing[0]}")
    return model.to(device).eval().requires_grad_(False)
