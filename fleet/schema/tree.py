"""Settings as the user wrote them: untyped text, each piece with the place that it came from.

A scalar stays text until its field's type is known. That is why `"8000"` and `8000` are the same port, and why
`no`, `1.10` and `12:30` survive as names.
"""

import difflib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

KeyPath = tuple[str | int, ...]


class SettingsError(Exception):
    """An operator's mistake. The message is complete, and holds no secret."""


@dataclass(frozen=True)
class ConfigNode:
    """A scalar, list or map of the settings, and the place where it was written."""

    value: "str | list[ConfigNode] | dict[str, ConfigNode] | None"
    where: str  # such as "fleet.yaml:3", "--port" or "FLEET_PORT"
    base: Path  # what a relative path here starts from
    quoted: bool = False
    folded: bool = False  # The text was written on several lines, which YAML has joined.

    def error(self, message: str) -> SettingsError:
        return SettingsError(f"{self.where}: {message}")

    def find(self, *path: str | int) -> "ConfigNode":
        """The node at `path`, or the nearest one above it."""
        node = self
        for key in path:
            if isinstance(node.value, dict) and key in node.value:
                node = node.value[str(key)]
            elif isinstance(node.value, list) and isinstance(key, int) and key < len(node.value):
                node = node.value[key]
            else:
                break
        return node

    def has(self, key: str) -> bool:
        return isinstance(self.value, dict) and key in self.value and self.value[key].value is not None

    def folder_or_id(self, name: str) -> str:
        """The absolute path, if a name that was written here is a file or a folder. Else the name itself."""
        path = self.base / os.path.expanduser(name)
        return os.path.normpath(path) if os.path.exists(path) else name

    def with_data(self, data: Any) -> "ConfigNode":
        """Plain data as a tree, all of it from this node's place."""
        if isinstance(data, dict):
            return replace(self, value={str(key): self.with_data(item) for key, item in data.items()})
        if isinstance(data, list | tuple):
            return replace(self, value=[self.with_data(item) for item in data])
        return replace(self, value=None if data is None else str(data), quoted=isinstance(data, str))


def overlay(lower: ConfigNode, upper: ConfigNode) -> ConfigNode:
    """Maps merge key by key. Any other value, a list too, replaces the one below it."""
    if not (isinstance(lower.value, dict) and isinstance(upper.value, dict)):
        return upper
    merged = {key: overlay(lower.value[key], node) if key in lower.value else node for key, node in upper.value.items()}
    return replace(lower, value={**lower.value, **merged})


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name of which `name` is a misspelling or a part. One that only shares a word means something else."""
    words = name.split("_")
    for candidate in difflib.get_close_matches(name, list(known), n=5, cutoff=0.6):
        theirs = candidate.split("_")
        if len(words) != len(theirs) or all(map(_is_misspelling, words, theirs)):
            return candidate
    return None


def _is_misspelling(word: str, of: str) -> bool:
    return difflib.SequenceMatcher(None, word, of).ratio() >= 0.6
