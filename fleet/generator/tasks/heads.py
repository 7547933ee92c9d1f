"""What follows the encoder, as sentence-transformers reads it from the model's files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fleet.generator.engines.onnx.checkpoint import Checkpoint
from fleet.generator.errors import ModelError
from fleet.generator.fetch import CONFIG, read_json, sentence_modules
from fleet.generator.task_engine import Floats, Integers

_Layer = Callable[[Floats], Floats]

_POOLED = "sentence_embedding"
# Each takes the states of one input's tokens.
_POOLINGS: dict[str, _Layer] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, axis=0, weights=np.arange(1, len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}
# Older files have a flag for each mode. Their results are joined in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, _Layer] = {
    "Identity": lambda values: values,
    "Sigmoid": lambda values: np.exp(-np.logaddexp(0, -values)),
    "Tanh": np.tanh,
}


class Head(Protocol):
    """Turns the encoder's output into one row of results for each input."""

    width: int  # of a row

    def apply(self, output: Floats, lengths: Integers) -> Floats: ...

    def shorten(self, row: Floats, dimensions: int | None) -> Floats: ...


class EmbeddingHead:
    """Pooling, then any dense layers and normalising. A model with no modules.json is pooled by the mean."""

    def __init__(self, directory: Path, state_width: int) -> None:
        self.width = state_width
        self._poolings = [_POOLINGS["mean"]]
        self._layers: list[_Layer] = []
        for kind, folder in sentence_modules(directory):
            if kind == "Pooling":
                self._poolings = _read_poolings(folder / CONFIG)
                self.width = state_width * len(self._poolings)
            elif kind == "Dense":
                self._add_dense(folder)
            elif kind == "Normalize":
                self._layers.append(_normalize)
            elif kind != "Transformer":
                raise ModelError(f"generators do not support the module {kind!r} of the model in {directory}")

    def apply(self, output: Floats, lengths: Integers) -> Floats:
        unpadded = [states[:length] for states, length in zip(output, lengths, strict=True)]
        rows = np.stack([np.concatenate([pool(states) for pool in self._poolings]) for states in unpadded])
        for layer in self._layers:
            rows = layer(rows)
        return rows

    def shorten(self, row: Floats, dimensions: int | None) -> Floats:
        if dimensions is None:
            return row
        is_normalized = self._layers[-1:] == [_normalize]
        return _normalize(row[:dimensions]) if is_normalized else row[:dimensions]

    def _add_dense(self, folder: Path) -> None:
        config = read_json(folder / CONFIG)
        features = {config.get(key) or _POOLED for key in ("module_input_name", "module_output_name")}
        if config.get("use_residual") or features != {_POOLED}:
            raise ModelError(f"generators support only a plain dense layer after the pooling, unlike {folder}")
        checkpoint = Checkpoint(folder)
        width = config.get("out_features", 0)
        weight = checkpoint.read("linear.weight", width, self.width)
        bias = checkpoint.read("linear.bias", width) if config.get("bias", True) else np.float32(0)
        activation = _activation(config.get("activation_function", "Tanh"), folder)
        self._layers.append(lambda rows: activation(rows @ weight.T + bias))
        self.width = width


class ScoreHead:
    """A cross-encoder's activation, which is the sigmoid unless its files name another."""

    width = 1

    def __init__(self, directory: Path) -> None:
        config = read_json(directory / CONFIG)
        labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        if labels != 1:
            raise ModelError(f"the model in {directory} is a classifier with {labels} labels; a reranker has one")
        own_file = directory / "config_sentence_transformers.json"
        name = (
            (own_file.exists() and read_json(own_file).get("activation_fn"))
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        self._activation = _activation(name or "Sigmoid", directory)

    def apply(self, output: Floats, lengths: Integers) -> Floats:
        return self._activation(output)

    def shorten(self, row: Floats, dimensions: int | None) -> Floats:
        return row


def _read_poolings(path: Path) -> list[_Layer]:
    config = read_json(path)
    modes = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)] or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if unknown := [mode for mode in modes if str(mode) not in _POOLINGS]:
        raise ModelError(f"generators do not support the pooling {unknown[0]!r} in {path}")
    return [_POOLINGS[mode] for mode in modes]


def _activation(class_path: Any, folder: Path) -> _Layer:
    name = str(class_path).rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise ModelError(f"generators do not support the activation {class_path!r} in {folder}")
    return _ACTIVATIONS[name]


def _normalize(rows: Floats) -> Floats:
    normalized: Floats = rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(min=1e-12)
    return normalized
