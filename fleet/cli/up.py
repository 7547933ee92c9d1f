"""`fleetctl up`."""

import asyncio
import contextlib
import os
import resource

import click

from fleet.cli.options import settings_errors_as_exit, settings_options
from fleet.settings.load import load
from fleet.settings.sources import Sources
from fleet.supervisor.errors import StartError
from fleet.supervisor.supervisor import Supervisor
from fleet.supervisor.system.log_files import LogFiles
from fleet.supervisor.system.output import FleetLog
from fleet.supervisor.system.resources import RuntimeResources
from fleet.supervisor.system.shortage import explain, is_shortage
from ipc.logs import configure_logging, style_of

_MAX_OPEN_FILES = 2**20


@click.command()
@settings_options
def up(sources: Sources) -> None:
    """Run a fleet in the foreground.

    With no worker flags it serves a small model on one embedded generator. Settings come from flags, then FLEET_*
    variables, then the config file. SIGTERM and SIGINT drain and stop it; SIGHUP reloads it.
    """
    _fill_standard_streams()
    with settings_errors_as_exit():
        settings = load(sources).settings
    _raise_open_file_limit()
    try:
        with settings_errors_as_exit(), contextlib.closing(RuntimeResources.acquire(settings)) as resources:
            output = FleetLog(style_of(settings.log), LogFiles(resources.state_dir))
            configure_logging(settings.log, output.write)
            with contextlib.closing(output):
                asyncio.run(_supervise(sources, resources, output))
    except StartError as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        if not is_shortage(error):
            raise
        raise click.ClickException(explain(error)) from None


async def _supervise(sources: Sources, resources: RuntimeResources, output: FleetLog) -> None:
    await Supervisor(sources, resources, output).run()


def _fill_standard_streams() -> None:
    """Opens /dev/null as any closed standard stream. Otherwise a socket could take its number, and get the log."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _raise_open_file_limit() -> None:
    """Raises the soft limit, for the children too. Every stream takes two descriptors, and the usual limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))
