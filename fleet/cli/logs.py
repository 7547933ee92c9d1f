"""`fleetctl logs`."""

import contextlib
import sys
import time

import click

from fleet.cli.connect import fleet_target, require_feature, supervisor_call
from ipc.control import FindLogs
from ipc.log_files import LogReader
from ipc.rundir import RunDir

_POLL_SECONDS = 0.1


@click.command()
@click.argument("name")
@click.option("-f", "--follow", is_flag=True, help="Go on printing new lines, until interrupted.")
@click.option(
    "-n",
    "--lines",
    "count",
    type=click.IntRange(0),
    default=sys.maxsize,
    metavar="N",
    help="Begin with only the last N lines.",
)
@fleet_target
def logs(run_dir: RunDir, name: str, follow: bool, count: int) -> None:
    """Print a process's log, with that of its earlier runs.

    NAME is `supervisor`, or a process in `fleetctl status`, or one that has stopped. A model, an entry of `engines` or
    a role such as `frontend` stands for all its processes.
    """
    require_feature(run_dir, "keeps_logs")
    found = supervisor_call(run_dir, FindLogs(name)).logs
    assert found
    if found.problem:
        click.echo(f"Warning: {found.problem}", err=True)
    with contextlib.closing(LogReader(found.directory, found.names)) as reader, contextlib.suppress(KeyboardInterrupt):
        _print_new_lines(reader, min(count, sys.maxsize))
        while follow:
            time.sleep(_POLL_SECONDS)
            _print_new_lines(reader)


def _print_new_lines(reader: LogReader, last: int = sys.maxsize) -> None:
    try:
        lines = reader.read(last)
    except OSError as error:
        raise click.ClickException(f"the log cannot be read: {error}") from None
    if lines:
        click.echo("\n".join(lines))
