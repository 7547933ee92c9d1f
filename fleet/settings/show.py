"""The settings that are in effect, as YAML, with no secret in it."""

import re
from collections.abc import Sequence
from typing import Any

import yaml
from msgspec import Struct

from fleet.schema.fields import fields_of
from fleet.schema.secrets import SECRET_WORDS, looks_secret
from fleet.schema.settings import Settings
from fleet.schema.sizes import size_text
from ipc.settings.kinds import Kind

HIDDEN = "***"
_CREDENTIALS = re.compile(r"(?<=://)\S*@(?![0-9]+/?$)")
_NAMED_VALUE = re.compile(
    rf"""((?<![\w-])(?:--(?:[\w-]*[_-])?(?:{SECRET_WORDS})[ ]+(?!--)  # an option in a shell's script
                    |[\w-]*(?:{SECRET_WORDS})["']?(?:=|[ ]*[:=][ ]+|(?<=["']):)))  # a variable, YAML or JSON
        (?:"(?:\\.|[^"\\])*"|'[^']*'|\[[^]]*]|{{[^}}]*}}|\S+)""",
    re.IGNORECASE | re.VERBOSE,
)


def show(settings: Settings) -> str:
    """Only what differs from the defaults."""
    return yaml.safe_dump(_shown(settings, "plain"), sort_keys=False, allow_unicode=True, width=120)


def _shown(value: Any, kind: Kind, key: str = "") -> Any:
    """`key` is the name that the user gave the value, in a map such as `env`."""
    if isinstance(value, Struct):
        fields = [field for field in fields_of(type(value)).values() if getattr(value, field.name) != field.default]
        return {field.name: _shown(getattr(value, field.name), field.kind) for field in fields}
    if isinstance(value, tuple | list):
        return hide_arguments(value) if kind == "command" else [_shown(item, kind, key) for item in value]
    if isinstance(value, dict):
        opaque = kind == "file_contents" or looks_secret(key)
        return {name: HIDDEN if opaque else _shown(item, "plain", str(name)) for name, item in sorted(value.items())}
    if kind == "size":
        return size_text(value)
    if isinstance(value, str):
        return HIDDEN if kind == "secret" else hide(value, key)
    return value


def hide(text: str, name: str = "") -> str:
    """All of the text if its `name` is a secret's, else the secrets in its URLs, options and `name: value` pairs."""
    if looks_secret(name):
        return HIDDEN
    text = _CREDENTIALS.sub(lambda match: HIDDEN + "@" * match[0].endswith("@"), text)
    return _NAMED_VALUE.sub(lambda match: match[1] + HIDDEN, text)


def hide_arguments(argv: Sequence[str]) -> list[str]:
    return [
        hide(argument, before if before.startswith("-") and not argument.startswith("--") else "")
        for before, argument in zip(("", *argv), argv, strict=False)
    ]
