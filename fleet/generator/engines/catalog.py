"""Engines by name, with their options. Checking a choice imports no runtime."""

import difflib
import importlib
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from fleet.generator.errors import ModelError
from ipc.generation.messages import GENERATE
from ipc.generation.tasks import EMBED, RERANK

Speed = Annotated[float, Meta(gt=0)]
Threads = Annotated[int, Meta(ge=1, le=4096)]
OptionsT = TypeVar("OptionsT", bound=Struct)


class OnnxOptions(Struct, frozen=True, kw_only=True):
    """The `engine_options` of `onnx`."""

    threads: Threads | None = None


class TransformersOptions(Struct, frozen=True, kw_only=True):
    """The `engine_options` of `transformers`."""

    threads: Threads | None = None
    device: str | None = None


class SimOptions(Struct, frozen=True, kw_only=True):
    """The `engine_options` of `sim`."""

    prefill_tokens_per_second: Speed = 50_000
    decode_tokens_per_second: Speed = 200  # of each stream, whatever the batch size
    kv_bytes_per_token: Annotated[int, Meta(ge=8, le=2**24, multiple_of=8)] = 8
    mean_reply_tokens: Annotated[int, Meta(ge=0)] = 0  # 0: a reply never ends by itself


class _Entry(NamedTuple):
    target: str
    options: type[Struct]
    weights: bool = True


_BUILT_IN = {
    "onnx": _Entry("fleet.generator.engines.onnx.engine:OnnxEngine", OnnxOptions),
    "sim": _Entry("fleet.generator.engines.sim:SimEngine", SimOptions, weights=False),
    "transformers": _Entry("fleet.generator.engines.transformers.engine:TransformersEngine", TransformersOptions),
}
_ENCODERS = {
    "onnx": "fleet.generator.engines.onnx.encoder:OnnxEncoder",
    "transformers": "fleet.generator.engines.transformers.encoder:TransformersEncoder",
}
# The classes that built-in engines have for tasks other than generating text.
_TASK_TARGETS = {EMBED: _ENCODERS, RERANK: _ENCODERS}
_TARGET = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")


def needs_weights(engine: str) -> bool | None:
    """Whether to download the weights. None for a plug-in engine, which gets them if the model has any."""
    return _BUILT_IN[engine].weights if engine in _BUILT_IN else None


def check_engine(engine: str, options: Mapping[str, Any], precision: str | None = None) -> None:
    if engine in _BUILT_IN:
        parse_options(_BUILT_IN[engine].options, options)
    elif not _TARGET.fullmatch(engine):
        raise ModelError(f"unknown engine {engine!r}: use {', '.join(_BUILT_IN)} or package.module:Class")
    elif find_spec(package := re.split("[.:]", engine)[0]) is None:
        raise ModelError(f"the engine {engine} needs the package {package!r}: install it, or put it on PYTHONPATH")
    if engine == "transformers":
        if precision == "int8":
            raise ModelError("the transformers engine has no int8 precision: use fp32, or leave the precision out")
        if not (find_spec("torch") and find_spec("transformers")):
            raise ModelError("the transformers engine is not installed: install Fleet with its `transformers` extra")


def parse_options(kind: type[OptionsT], options: Mapping[str, Any]) -> OptionsT:
    known = kind.__struct_fields__
    for name in options:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, n=1)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"this engine has {', '.join(known)}"
            raise ModelError(f"unknown engine option {name!r}: {advice}")
    try:
        return msgspec.convert(options, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(f"bad engine option: {error}") from None


def import_engine(engine: str, task: str = GENERATE) -> Any:
    module, _, name = _target(engine, task).partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ModelError(f"cannot import the engine {engine}: {error}") from None


def _target(engine: str, task: str) -> str:
    if engine not in _BUILT_IN:
        return engine
    if task == GENERATE:
        return _BUILT_IN[engine].target
    if engine not in _TASK_TARGETS[task]:
        raise ModelError(f"the {engine} engine cannot run this model, whose task is {task!r}: leave the engine out")
    return _TASK_TARGETS[task][engine]
