"""Plug-ins, named `package.module:Class`, that lie in a folder rather than being installed."""

import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder


def holds_plugin(folder: str, name: str) -> bool:
    module, colon, _ = name.partition(":")
    return bool(colon) and PathFinder.find_spec(module.partition(".")[0], [folder]) is not None


def add_plugin_dirs(folders: Iterable[str]) -> None:
    """Adds them last, so that a file in one never takes the place of an installed module."""
    sys.path += [folder for folder in folders if folder not in sys.path]
