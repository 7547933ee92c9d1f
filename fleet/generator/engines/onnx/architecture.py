"""Reads config.json, and refuses whatever the graph would not compute exactly as transformers does."""

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from fleet.generator.errors import ModelError
from fleet.generator.fetch import CONFIG, read_json

Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]

# By model type: transformers' defaults, for the keys that a config may leave out.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
}


class Rope(Struct, frozen=True, kw_only=True):
    """The rotary position embedding's parameters."""

    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    partial_rotary_factor: float = 1.0
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count = 8192


class Architecture(Struct, frozen=True, kw_only=True):
    """The keys of config.json that the graph depends on."""

    model_type: str
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    rope: Rope
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    sliding_window: Count | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.num_attention_heads + self.kv_heads) * self.head_size
        return self.num_hidden_layers * self.hidden_size * (attention + 3 * self.intermediate_size)

    def window(self, layer: int) -> int | None:
        """How many tokens the layer attends to, the current one included. None: all."""
        if self.model_type == "llama" or (self.model_type != "mistral" and not self.use_sliding_window):
            return None
        if self.layer_types:
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return self.sliding_window if self.model_type == "mistral" or layer >= self.max_window_layers else None

    def rotary_tables(self, positions: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Cosines and sines. The angles are rounded to fp32, as they were when the model was trained."""
        rope = self.rope
        exponents = np.arange(0, self.head_size, 2, dtype=np.float32) / self.head_size
        frequencies = 1 / (rope.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        if rope.rope_type == "linear":
            frequencies = frequencies / rope.factor
        elif rope.rope_type == "llama3":
            turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
            kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clip(0, 1)
            frequencies = (1 - kept) * frequencies / rope.factor + kept * frequencies
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies)
        return np.cos(angles), np.sin(angles)


def read_architecture(directory: Path) -> Architecture:
    config = read_json(directory / CONFIG)
    kind = config.get("model_type")
    classes = config.get("architectures")
    if not isinstance(kind, str) or kind not in _DEFAULTS:
        raise _unsupported(f"the model type {kind!r} (it has {', '.join(_DEFAULTS)})")
    if classes and f"{kind}forcausallm" not in str(classes).lower():
        raise _unsupported(f"the architecture {classes}")
    if config.get("quantization_config"):
        raise _unsupported("weights that are already quantized")
    try:
        architecture = msgspec.convert({**_DEFAULTS[kind], **config, "rope": _rope(config)}, Architecture)
    except msgspec.ValidationError as error:
        raise ModelError(f"{directory / CONFIG}: {error}") from None
    if architecture.num_attention_heads % architecture.kv_heads:
        raise ModelError(f"{directory / CONFIG}: num_key_value_heads must divide num_attention_heads")
    if architecture.layer_types and len(architecture.layer_types) != architecture.num_hidden_layers:
        raise ModelError(f"{directory / CONFIG}: layer_types must have an entry for each layer")
    if architecture.hidden_act not in ("silu", "swish"):
        raise _unsupported(f"the activation {architecture.hidden_act!r}")
    if architecture.rope.rope_type not in ("default", "linear", "llama3"):
        raise _unsupported(f"the rope scaling {architecture.rope.rope_type!r}")
    if architecture.rope.partial_rotary_factor != 1:
        raise _unsupported("a partial rotary embedding")
    if architecture.head_size % 16:
        raise _unsupported(f"a head size of {architecture.head_size}, which is not a multiple of 16")
    return architecture


def _rope(config: dict[str, Any]) -> Any:
    """Collects the rope parameters, which transformers 4 and 5 store under different keys."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        return given
    outside = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    return {"rope_type": given.get("type", "default"), **outside, **given}


def _unsupported(what: str) -> ModelError:
    return ModelError(
        f"the onnx engine does not support {what}: use --engine transformers, or put vLLM, SGLang or llama.cpp "
        "behind --upstream"
    )
