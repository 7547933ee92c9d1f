"""`fleetctl top`: a live view of the fleet, drawn from `/status`."""

import contextlib
import os
import select
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from fleet.cli.connect import coordinator_call, fleet_target
from fleet.cli.numbers import Finite
from fleet.cli.tables import new_table, plain, state_text
from fleet.cli.worker_table import worker_table
from ipc.rundir import RunDir

Status = dict[str, Any]

_HISTORY = 41
_WINDOW = 5  # Figures are over this many refreshes.
_SPARKS = "▁▂▃▄▅▆▇█"
_RESTARTS_SHOWN = 3


@click.command()
@fleet_target
@click.option("--interval", type=Finite(0.1, 3600), default=1.0, metavar="SECONDS", help="Between refreshes.")
def top(run_dir: RunDir, interval: float) -> None:
    """Watch traffic, workers and processes. Press q to leave. Without a terminal, it prints one view."""
    console = Console()
    history = deque([coordinator_call(run_dir, "GET", "/status")], maxlen=_HISTORY)
    if not console.is_terminal:
        time.sleep(interval)
        console.width = 160
        console.print(view([*history, coordinator_call(run_dir, "GET", "/status")]))
        return
    trouble = ""
    with (
        contextlib.suppress(KeyboardInterrupt),
        _keyboard() as quits_within,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            live.update(view(list(history), trouble, console.height), refresh=True)
            if quits_within(interval):
                return
            try:
                history.append(coordinator_call(run_dir, "GET", "/status", timeout=2))
                trouble = ""
            except click.ClickException as error:  # A restart or a reload is just what one watches for.
                trouble = error.message


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bool]]:
    keys = [sys.stdin.fileno()] if sys.stdin.isatty() else []

    def quits_within(seconds: float) -> bool:
        return bool(select.select(keys, [], [], seconds)[0]) and os.read(keys[0], 64)[:1] in b"qQ\x04"

    with contextlib.ExitStack() as restore:
        for descriptor in keys:
            restore.callback(termios.tcsetattr, descriptor, termios.TCSADRAIN, termios.tcgetattr(descriptor))
            tty.setcbreak(descriptor)
        yield quits_within


def view(history: Sequence[Status], trouble: str = "", height: int = 10_000) -> RenderableType:
    status = history[-1]
    earlier = history[max(0, len(history) - 1 - _WINDOW)]
    state = Text("ready", "bold green") if status["ready"] else Text("not ready", "bold red")
    notes = [plain(trouble, "bold red")] if trouble else []
    notes += [plain(f"warning: {warning}", "yellow") for warning in status["warnings"][:3]]
    restarts = [
        plain(
            f"{time.strftime('%H:%M:%S', time.localtime(restart['at']))}  {restart['name']}: {restart['cause']}", "red"
        )
        for restart in sorted(status["recent_restarts"], key=lambda restart: -restart["at"])[:_RESTARTS_SHOWN]
    ]
    heading = Text("  ").join([Text("Fleet", "bold"), state, plain(status["summary"]), plain(status["url"], "dim")])
    # When the lists do not fit, what is wrong or busiest is shown first.
    room = max(4, height - 13 - len(notes) - len(restarts))
    workers = status["workers"]
    processes = status["processes"]
    worker_room = max(room // 2, room - len(processes))
    workers, hidden_workers = _cut(workers, worker_room, lambda w: (w["state"] == "healthy", -w["in_flight"]))
    processes, hidden_processes = _cut(
        processes, room - len(workers) - len(hidden_workers), lambda p: (p["state"] == "ready", -p["restarts"])
    )
    lines: list[RenderableType] = [heading, *notes, "", _traffic(history, earlier), ""]
    lines += [
        worker_table(workers, live=True),
        *hidden_workers,
        "",
        _process_table(processes, earlier, status),
        *hidden_processes,
    ]
    lines += ["", *restarts] if restarts else []
    for line in lines:
        if isinstance(line, Text):
            line.no_wrap = True
            line.overflow = "ellipsis"
    return Group(*lines)


def _cut(rows: list[Status], room: int, urgency: Callable[[Status], Any]) -> tuple[list[Status], list[Text]]:
    if len(rows) <= room:
        return rows, []
    return sorted(rows, key=urgency)[: room - 1], [Text(f"and {len(rows) - room + 1} more", "dim")]


def _increase(before: Status, after: Status, name: str) -> float:
    return float(max(0, after["totals"][name] - before["totals"][name]))


def _rate(before: Status, after: Status, name: str) -> float:
    seconds = after["time"] - before["time"]
    return _increase(before, after, name) / seconds if seconds > 0 else 0


def quantile(before: Status, after: Status, name: str, share: float) -> float | None:
    """Of what a histogram gained between two readings, interpolated within its bucket as Prometheus does."""
    old = before["totals"][name]
    new = after["totals"][name]
    cumulative = [0, *accumulate(max(0, b - a) for a, b in zip(old["counts"], new["counts"], strict=False))]
    bounds = [0, *new["bounds"], new["bounds"][-1]]
    rank = share * cumulative[-1]
    for (low, high), (below, within) in zip(pairwise(bounds), pairwise(cumulative), strict=False):
        if below < rank <= within:
            return float(low + (high - low) * (rank - below) / (within - below))
    return None


def _duration(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _sparkline(values: Sequence[float]) -> Text:
    peak = max(values, default=0) or 1
    return Text("".join(_SPARKS[round(value / peak * (len(_SPARKS) - 1))] for value in values), "cyan")


def _traffic(history: Sequence[Status], earlier: Status) -> Table:
    status = history[-1]
    steps = list(pairwise(history))
    table = Table.grid(padding=(0, 2))
    for width in 12, 28, None:
        table.add_column(no_wrap=True, width=width, overflow="crop")
    table.columns[0].style = "bold dim"
    prompt_tokens = _increase(earlier, status, "prompt_tokens")
    cached = f"{_increase(earlier, status, 'cached_tokens') / prompt_tokens:.0%}" if prompt_tokens else "-"
    loads = [sum(worker["in_flight"] for worker in reading["workers"]) for reading in history]
    for label, name, remark in (
        ("requests", "requests", f"{_rate(earlier, status, 'errors'):.1f}/s failed"),
        ("tokens", "completion_tokens", f"cache hits {cached}"),
    ):
        figure = f"{_rate(earlier, status, name):,.1f}/s, {remark}"
        table.add_row(label, figure, _sparkline([_rate(*step, name) for step in steps]))
    table.add_row("in flight", f"{loads[-1]}, {status['queued']} queued", _sparkline(loads[1:]))
    for name in "first_token", "inter_token":
        p50, p99 = (_duration(quantile(earlier, status, name, share)) for share in (0.5, 0.99))
        medians = [quantile(*step, name, 0.5) or 0 for step in steps]
        table.add_row(name.replace("_", " "), f"p50 {p50}, p99 {p99}", _sparkline(medians))
    return table


def _process_table(processes: Sequence[Status], earlier: Status, status: Status) -> Table:
    table = new_table("PROCESS", ">PID", "STATE", ">CPU", ">MEMORY", ">LAG", ">RESTARTS", "")
    cpu_before = {process["pid"]: process["cpu_seconds"] for process in earlier["processes"]}
    seconds = status["time"] - earlier["time"]
    for process in processes:
        before = cpu_before.get(process["pid"])
        after = process["cpu_seconds"]
        memory = process["memory_bytes"]
        known = before is not None and after is not None and seconds > 0
        table.add_row(
            plain(process["name"]),
            plain(process["pid"]),
            state_text(process["state"]),
            f"{max(0, after - before) / seconds:.0%}" if known else "-",
            "-" if memory is None else f"{memory / 2**20:,.0f} MiB",
            _duration(process["loop_lag_seconds"]),
            plain(process["restarts"], "red" if process["restarts"] else ""),
            plain(process["detail"], "dim"),
        )
    return table
