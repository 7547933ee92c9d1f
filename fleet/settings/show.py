"""The settings that are in effect, as YAML, with no secret in it."""

import re
from typing import Any

import yaml
from msgspec import Struct

from fleet.settings.fields import fields_of, is_secret
from fleet.settings.schema import Settings

HIDDEN = "***"
_CREDENTIALS = re.compile(r"(?<=://)\S*@(?![0-9]+/?$)|(?<=password=)[^&\s]+", re.IGNORECASE)


def show(settings: Settings) -> str:
    """Only what differs from the defaults."""
    return yaml.safe_dump(_shown(settings, ""), sort_keys=False, allow_unicode=True, width=120)


def _shown(value: Any, name: str) -> Any:
    if isinstance(value, Struct):
        fields = [field for field in fields_of(type(value)).values() if getattr(value, field.name) != field.default]
        return {field.name: _shown(getattr(value, field.name), field.name) for field in fields}
    if isinstance(value, tuple | list):
        return hide_arguments(value) if name == "command" else [_shown(item, name) for item in value]
    if isinstance(value, dict):
        opaque = is_secret(name) or name == "files"
        return {key: HIDDEN if opaque else _shown(item, str(key)) for key, item in sorted(value.items())}
    if isinstance(value, str):
        return HIDDEN if is_secret(name) else _CREDENTIALS.sub(lambda m: HIDDEN + "@" * m[0].endswith("@"), value)
    return value


def hide_arguments(argv: tuple[str, ...] | list[str]) -> list[str]:
    """Hides the values of options such as `--api-key`, also inside a shell's script."""
    shown = []
    for before, argument in zip(("", *argv), argv, strict=False):
        if before.startswith("-") and is_secret(before) and not argument.startswith("--"):
            shown.append(HIDDEN)
        else:
            pattern = r"(?i)((?:--[\w-]*(?:key|token|secret|password)[= ]|\w*(?:key|token|secret|password)=))\S+"
            shown.append(_shown(re.sub(pattern, rf"\1{HIDDEN}", argument), ""))
    return shown
