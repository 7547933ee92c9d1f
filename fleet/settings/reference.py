"""Rewrites the tables of the settings page: `python -m fleet.settings.reference docs/reference/settings.md`."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import inspect

from fleet.launcher.entry import PresetEntry
from fleet.schema.embedded import EmbeddedEntry
from fleet.schema.fields import SettingField, alternatives, fields_of
from fleet.schema.settings import KeyEntry, Settings
from fleet.schema.workers import EngineCommand, Upstream, WorkerOptions
from fleet.settings.sources import FLAGS

MARKER = "<!-- Everything below is generated: python -m fleet.settings.reference docs/reference/settings.md -->\n"


def regenerate(page: str) -> str:
    return page.partition(MARKER)[0] + MARKER + "\n".join(_reference()) + "\n"


def _reference() -> Iterator[str]:
    top = fields_of(Settings).values()
    shared = fields_of(WorkerOptions)
    yield from _table("Top level", "", [field for field in top if not field.section], "")
    yield from _table("Entries of `api_keys`", "A bare string is a `key`.", fields_of(KeyEntry).values())
    for title, note, struct in (
        ("Entries of `upstreams`, `prefill` and `decode`", "A bare string is a `url`.", Upstream),
        (
            "Entries of `engines` with a command",
            "See [supervised engines](supervisor.md#supervised-engines).",
            EngineCommand,
        ),
        ("Entries of `engines` with a preset", "See [engine presets](presets.md).", PresetEntry),
    ):
        own = [field for field in fields_of(struct).values() if shared.get(field.name) != field]
        yield from _table(title, note, own)
    yield from _table("Options of any HTTP engine", "For upstreams, commands and presets.", shared.values())
    note = "See [several models on one machine](../guides/several-models.md)."
    yield from _table("Entries of `engines` with `preset: embedded`", note, fields_of(EmbeddedEntry).values())
    for field in top:
        if field.section:
            yield from _table(f"`{field.name}`", field.description, fields_of(field.section).values(), f"{field.name}.")


def _table(title: str, note: str, fields: Iterable[SettingField], prefix: str | None = None) -> Iterator[str]:
    """`prefix` is what comes before these fields' names in `FLAGS`."""
    flags = {flag.setting: f" (`--{name}`)" for name, flag in FLAGS.items()}
    yield from ("", f"## {title}", "", *([note, ""] if note else []), "| Key | Default | Meaning |", "|---|---|---|")
    for field in fields:
        cells = [f"`{field.name}`" + flags.get(f"{prefix}{field.name}", ""), _default(field), _meaning(field)]
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _default(field: SettingField) -> str:
    if field.required:
        return "required"
    if field.default in (None, (), {}, [], "") or field.section:
        return ""
    return f"`{str(field.default).lower() if isinstance(field.default, bool) else field.default}`"


def _meaning(field: SettingField) -> str:
    kind = alternatives(field.type)[0]
    choices = ", ".join(f"`{value}`" for value in kind.values) if isinstance(kind, inspect.LiteralType) else ""
    return field.description + (f" One of {choices}." if choices else "")


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(regenerate(path.read_text()))
