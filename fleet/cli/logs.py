"""`fleetctl logs`."""

import contextlib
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
@click.option("-n", "--lines", "count", type=click.IntRange(0), metavar="N", help="Begin with only the last N lines.")
@fleet_target
def logs(run_dir: RunDir, name: str, follow: bool, count: int | None) -> None:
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
        lines = _read(reader)
        _print(lines if count is None else lines[max(0, len(lines) - count) :])
        while follow:
            time.sleep(_POLL_SECONDS)
            _print(_read(reader))


def _read(reader: LogReader) -> list[str]:
    try:
        return reader.read()
    except OSError as error:
        raise click.ClickException(f"the log cannot be read: {error}") from None


def _print(lines: list[str]) -> None:
    if lines:
        click.echo("\n".join(lines))
