"""Engines by name, with their options. Checking a choice imports no runtime."""

import difflib
import importlib
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from fleet.generator.errors import ModelError
from ipc.generation.messages import GENERATE
from ipc.generation.tasks import EMBED, IMAGE, RERANK, VIDEO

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


class DiffusersOptions(Struct, frozen=True, kw_only=True):
    """The `engine_options` of `diffusers`."""

    threads: Threads | None = None
    device: str | None = None
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    fps: Annotated[int, Meta(ge=1, le=120)] | None = None  # the rate that a video model was trained at


class SimOptions(Struct, frozen=True, kw_only=True):
    """The `engine_options` of `sim`."""

    prefill_tokens_per_second: Speed = 50_000
    decode_tokens_per_second: Speed = 200  # of each stream, whatever the batch size
    kv_bytes_per_token: Annotated[int, Meta(ge=8, le=2**24, multiple_of=8)] = 8
    mean_reply_tokens: Annotated[int, Meta(ge=0)] = 0  # 0: a reply never ends by itself


class _Entry(NamedTuple):
    targets: dict[str, str]  # by task: a module of this package, and a class
    options: type[Struct]
    weights: bool = True
    packages: tuple[str, ...] = ()  # what the extra of the same name installs


_BUILT_IN = {
    "diffusers": _Entry(
        dict.fromkeys((IMAGE, VIDEO), "diffusers.engine:DiffusersEngine"),
        DiffusersOptions,
        packages=("av", "diffusers", "torch", "transformers"),
    ),
    "onnx": _Entry(
        {GENERATE: "onnx.engine:OnnxEngine"} | dict.fromkeys((EMBED, RERANK), "onnx.encoder:OnnxEncoder"), OnnxOptions
    ),
    "sim": _Entry({GENERATE: "sim:SimEngine"}, SimOptions, weights=False),
    "transformers": _Entry(
        {GENERATE: "transformers.engine:TransformersEngine"}
        | dict.fromkeys((EMBED, RERANK), "transformers.encoder:TransformersEncoder"),
        TransformersOptions,
        packages=("torch", "transformers"),
    ),
}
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
    if engine in ("diffusers", "transformers") and precision == "int8":
        raise ModelError(f"the {engine} engine has no int8 precision: use fp32, or leave the precision out")
    if engine in _BUILT_IN:
        _require_extra(engine)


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


def engine_for(engine: str, task: str) -> str:
    """The engine that runs a model of this task. Only `diffusers` draws, so it stands in for the two general ones."""
    return "diffusers" if task in (IMAGE, VIDEO) and engine in ("onnx", "transformers") else engine


def import_engine(engine: str, task: str = GENERATE) -> Any:
    engine = engine_for(engine, task)
    module, _, name = _target(engine, task).partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ModelError(f"cannot import the engine {engine}: {error}") from None


def _target(engine: str, task: str) -> str:
    if engine not in _BUILT_IN:
        return engine
    targets = _BUILT_IN[engine].targets
    if task not in targets:
        raise ModelError(f"the {engine} engine cannot run this model, whose task is {task!r}: leave the engine out")
    _require_extra(engine)
    return f"{__package__}.{targets[task]}"


def _require_extra(engine: str) -> None:
    if not all(map(find_spec, _BUILT_IN[engine].packages)):
        raise ModelError(f"the {engine} engine is not installed: install Fleet with its `{engine}` extra")
