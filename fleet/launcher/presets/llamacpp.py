"""llama.cpp's `llama-server`. It is given devices only where the entry asks for them."""

import os
from typing import ClassVar

from fleet.launcher.devices import VARIABLES
from fleet.launcher.entry import PresetEntry, require
from fleet.launcher.presets.base import EnginePreset, Instance, LaunchSpec

_GPU_FLAGS = ("-dev", "--device", "-ngl", "--gpu-layers", "--n-gpu-layers")
_GPU_VARIABLES = {*VARIABLES.values(), "LLAMA_ARG_DEVICE", "LLAMA_ARG_N_GPU_LAYERS"}


class Llamacpp(EnginePreset):
    """The preset for llama.cpp."""

    program = ("llama-server",)
    accelerators = ("cuda", "rocm", "xpu", "cpu")
    own_keys = ()
    reserved_flags: ClassVar = {"--alias": "served_name", "-a": "served_name"}

    def check(self, entry: PresetEntry) -> None:
        require(entry.engine_role == "any", "role", "llama.cpp cannot hand KV from one server to another")

    def devices_needed(self, entry: PresetEntry) -> int:
        asks_for_devices = entry.devices or entry.accelerator or entry.tp > 1
        return super().devices_needed(entry) if asks_for_devices else 0

    def launch(self, instance: Instance) -> LaunchSpec:
        entry = instance.entry
        launch = LaunchSpec()
        local = os.path.isabs(instance.model) or instance.model.endswith(".gguf")
        launch.add("--model" if local else "--hf-repo", instance.model, "--alias", entry.served)
        launch.add("--host", entry.host, "--port", instance.port)
        if self.devices_needed(entry):
            return launch
        if not _places_itself(entry):
            # A GPU build would otherwise take every GPU, those of other entries too.
            launch.add("--device", "none")
        if entry.count.most > 1 and not entry.passes("-t", "--threads"):
            # Divide the cores, or each server would spin on all of them.
            launch.add("--threads", max(1, len(os.sched_getaffinity(0)) // entry.count.most))
        return launch


def _places_itself(entry: PresetEntry) -> bool:
    """Whether the entry's own `args` or `env` say which GPUs to use."""
    return entry.passes(*_GPU_FLAGS) or not _GPU_VARIABLES.isdisjoint(entry.env)
