"""The libraries that move pages, by name. Checking a choice imports none of them."""

import importlib
from importlib.util import find_spec
from typing import Any, NamedTuple

from fleet.generator.errors import ModelError
from ipc.settings.generator import GeneratorSettings


class _Entry(NamedTuple):
    module: str
    class_name: str
    packages: tuple[str, ...]


# Each is installed by the extra of the same name.
LIBRARIES = {
    "nixl": _Entry("fleet.generator.kv.links.nixl", "NixlLibrary", ("nixl", "torch")),
    "nccl": _Entry("fleet.generator.kv.links.nccl", "NcclLibrary", ("torch",)),
}


def library_of(settings: GeneratorSettings) -> str:
    """The library that this generator moves pages with, if any. Only prefill and decode generators move any."""
    transport = settings.kv_transfer.transport
    return transport if transport in LIBRARIES and settings.role != "any" else ""


def check_transport(name: str) -> None:
    if name in LIBRARIES and not all(map(find_spec, LIBRARIES[name].packages)):
        raise ModelError(f"the {name} KV transport is not installed: install Fleet with its `{name}` extra")


def import_library(name: str) -> Any:
    check_transport(name)
    entry = LIBRARIES[name]
    try:
        return getattr(importlib.import_module(entry.module), entry.class_name)
    except (ImportError, OSError) as error:
        raise ModelError(f"cannot import the {name} KV transport: {error}") from None
