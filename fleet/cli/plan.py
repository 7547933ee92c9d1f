"""`fleetctl plan`."""

import shlex
from collections.abc import Iterable, Iterator

import click

from fleet.cli.options import settings_errors_as_exit, settings_options
from fleet.schema.sizes import size_text
from fleet.settings.engines import EngineInstance, instances
from fleet.settings.groups import Group
from fleet.settings.load import load
from fleet.settings.show import hide, hide_arguments
from fleet.settings.sources import Sources
from ipc.logs import printable

_ROLES = {"any": "serves requests", "context": "prefills", "generation": "decodes"}


@click.command()
@settings_options
def plan(sources: Sources) -> None:
    """Print the engine commands that `up` would run, and run nothing. Secrets are hidden."""
    with settings_errors_as_exit():
        loaded = load(sources)
        engines = instances(loaded.settings, ports={})
    for warning in loaded.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    click.echo(group_summaries(loaded.groups), nl=False)
    click.echo("\n\n".join("\n".join(_lines(engine)) for engine in engines) or "# These settings launch no engines.")


def group_summaries(groups: Iterable[Group]) -> str:
    """A comment for each entry of which its commands alone do not tell enough."""
    lines = []
    for group in groups:
        least, most = group.count
        if group.is_top_level or (least == most and not (group.embedded or group.memory or group.adapters)):
            continue
        facts = [
            f"{least if least == most else f'{least} to {most}'} {'generator' if group.embedded else 'replica'}s",
            f"{size_text(group.memory)} each" if group.memory else "",
            f"adapters {', '.join(group.adapters)}" if group.adapters else "",
        ]
        lines.append(printable(f"# {group.name} serves {', '.join(group.models)}: {', '.join(filter(None, facts))}"))
    return "".join(f"{line}\n" for line in lines)


def _lines(engine: EngineInstance) -> Iterator[str]:
    entry = engine.entry
    work = _ROLES[entry.role] if entry.routed else "gets no requests from Fleet"
    yield f"# {engine.name} {work}" + ("" if entry.port else "; its ports are picked anew at each start")
    for path, text in engine.files.items():
        yield f"# {path}:"
        yield from (f"#   {hide(line)}" for line in text.splitlines())
    words = [f"{name}={shlex.quote(hide(value, name))}" for name, value in engine.env.items()]
    words += map(shlex.quote, hide_arguments(engine.argv))
    line = " ".join(words)
    yield f"(cd {shlex.quote(entry.working_dir)} && {line})" if entry.working_dir else line
