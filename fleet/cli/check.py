"""`fleetctl check`."""

import click
from msgspec.structs import replace

from fleet.cli.options import settings_errors_as_exit, settings_options
from fleet.cli.plan import group_summaries
from fleet.settings.load import load
from fleet.settings.show import show
from fleet.settings.sources import Sources
from fleet.supervisor.planner.installed import check_installed, missing_programs
from fleet.supervisor.planner.model_files import model_files
from ipc.logs import printable


@click.command()
@settings_options
def check(sources: Sources) -> None:
    """Validate the settings, and start nothing.

    It prints those that differ from the defaults, with secrets hidden.
    """
    with settings_errors_as_exit():
        loaded = load(sources)
        check_installed(loaded)
        files = model_files(loaded, progress=None)
        for error in files.errors.values():
            raise error
    settings = loaded.settings
    downloads = [
        f"the model {name} is not a folder and not cached: a start will download it" for name in files.uncached
    ]
    # A config is often checked on another machine than the one with the engines.
    for warning in dict.fromkeys((*loaded.warnings, *map(str, missing_programs(loaded.groups)), *downloads)):
        click.echo(f"Warning: {printable(warning)}", err=True)
    if not (settings.generator_count or loaded.tree.has("model")):
        settings = replace(settings, model=None)  # Nothing would serve the default one.
    click.echo(f"# The settings are valid.\n{group_summaries(loaded.groups)}{show(settings)}", nl=False)
