"""`fleetctl status`."""

import contextlib
import json
import time
from collections.abc import Iterable, Sequence
from typing import Any

import click

from fleet.cli.connect import coordinator_call, fleet_target, supervisor_call
from fleet.supervisor.calls import Status
from ipc.logs import printable
from ipc.rundir import RunDir

_PATIENCE_SECONDS = 3


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print what the coordinator's /status serves.")
@fleet_target
def status(run_dir: RunDir, as_json: bool) -> None:
    """Show a fleet's processes and workers."""
    report = _ask(run_dir)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo("\n".join(printable(line).rstrip() for line in _lines(report)))


def _ask(run_dir: RunDir) -> dict[str, Any]:
    """Either of the two may be away."""
    report: dict[str, Any] | None = None
    with contextlib.suppress(click.ClickException):
        report = supervisor_call(run_dir, Status(), _PATIENCE_SECONDS).status
    try:
        if report is None or report["supervisor"]["coordinator_ready"]:
            return dict(coordinator_call(run_dir, "GET", "/status", timeout=_PATIENCE_SECONDS))
    except click.ClickException:
        if report is None:
            raise
    return report | {
        "warnings": ["the coordinator does not answer: workers are not shown, and readiness is as last known"]
    }


def _lines(report: dict[str, Any]) -> Iterable[str]:
    yield "  ".join(
        filter(None, ("ready" if report["ready"] else "NOT READY", report.get("url"), report.get("summary")))
    )
    if report.get("cluster"):
        yield report["cluster"]["summary"]
    processes, workers = report["processes"], report["workers"]
    yield from _table(
        ("PROCESS", "PID", "STATE", "UP", "RESTARTS", "DETAIL"),
        [
            (p["name"], p["pid"], p["state"], _age(p.get("started_at")), p["restarts"], p.get("detail"))
            for p in processes
        ],
    )
    yield from _table(
        ("WORKER", "ROLE", "STATE", "IN FLIGHT", "MODELS", "DETAIL"),
        [
            (w["id"], w["role"], w["state"], w["in_flight"], ", ".join(w.get("models", ())), w.get("detail"))
            for w in workers
        ],
    )
    for process in processes:
        if process["state"] in ("backoff", "starting") and process.get("last_output"):
            yield from ("", f"Last output of {process['name']}:", *(f"  {line}" for line in process["last_output"]))
    for warning in report.get("warnings", ()):
        yield from ("", f"Warning: {warning}")


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterable[str]:
    if rows:
        cells = [["" if cell is None else str(cell) for cell in row] for row in (header, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        yield ""
        yield from ("  ".join(map(str.ljust, row, widths)) for row in cells)


def _age(since: float | None) -> str:
    if since is None:
        return ""
    seconds = max(0, time.time() - since)
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.0f}s"
