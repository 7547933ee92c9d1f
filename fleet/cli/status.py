"""`fleetctl status`."""

import contextlib
import json
import time
from collections.abc import Iterable
from typing import Any

import click
from rich.console import RenderableType
from rich.table import Table

from fleet.cli.connect import coordinator_call, fleet_target, supervisor_call
from fleet.cli.models import model_table
from fleet.cli.tables import new_table, plain, show, state_text
from fleet.cli.worker_table import worker_table
from ipc.control import Status
from ipc.logs import SUPERVISOR
from ipc.rundir import RunDir

_TIMEOUT_SECONDS = 3


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print what the coordinator's /status serves.")
@fleet_target
def status(run_dir: RunDir, as_json: bool) -> None:
    """Show a fleet's models, processes and workers."""
    report = _ask(run_dir)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        show(_parts(report))


def _ask(run_dir: RunDir) -> dict[str, Any]:
    """The coordinator's status, or the supervisor's shorter one while the coordinator is away."""
    report: dict[str, Any] | None = None
    with contextlib.suppress(click.ClickException):
        report = supervisor_call(run_dir, Status(), _TIMEOUT_SECONDS).status
    try:
        if report is None or report["supervisor"]["coordinator_ready"]:
            return dict(coordinator_call(run_dir, "GET", "/status", timeout=_TIMEOUT_SECONDS))
    except click.ClickException:
        if report is None:
            raise
    return report | {
        "warnings": ["the coordinator does not answer: workers are not shown, and readiness is as last known"]
    }


def _parts(report: dict[str, Any]) -> Iterable[RenderableType]:
    headline = "ready" if report["ready"] else "NOT READY", report.get("url"), report.get("summary")
    yield plain("  ".join(filter(None, headline)))
    if report.get("cluster"):
        yield plain(report["cluster"]["summary"])
    if report.get("model_states"):
        yield from ("", model_table(report["model_states"]))
    yield from ("", _process_table(report))
    if report["workers"]:
        yield from ("", worker_table(report["workers"]))
    for process in report["processes"]:
        if process["state"] in ("backoff", "starting") and process.get("last_output"):
            lines = "", f"Last output of {process['name']}:", *(f"  {line}" for line in process["last_output"])
            yield from map(plain, lines)
    for warning in report.get("warnings", ()):
        yield from ("", plain(f"Warning: {warning}", "yellow"))


def _process_table(report: dict[str, Any]) -> Table:
    processes = report["processes"]
    if supervisor := report.get("supervisor"):
        processes = [{"name": SUPERVISOR, "state": "ready", "restarts": None, **supervisor}, *processes]
    table = new_table("PROCESS", ">PID", "STATE", ">UP", ">RESTARTS", "VERSION", "DETAIL", wrap=True)
    for process in processes:
        table.add_row(
            plain(process["name"]),
            plain(process["pid"]),
            state_text(process["state"]),
            _age(process.get("started_at")),
            plain(process["restarts"]),
            plain(process.get("version") or ("unknown" if process["pid"] else None)),
            plain(process.get("detail") or ""),
        )
    return table


def _age(since: float | None) -> str:
    if since is None:
        return ""
    seconds = max(0, time.time() - since)
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.0f}s"
