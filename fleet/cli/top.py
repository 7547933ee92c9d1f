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
_WINDOW = 5  # CPU use is over this many refreshes.
_SPARKS = "▁▂▃▄▅▆▇█"
_LINES_SHOWN = 3  # of each of problems, warnings and restarts
_LEVEL_STYLES = {"critical": "red", "warning": "yellow"}
_FIXED_LINES = 14
_MIN_TABLE_ROWS = 6  # of models, workers and processes together


@click.command()
@fleet_target
@click.option("--interval", type=Finite(0.1, 3600), default=1.0, metavar="SECONDS", help="Between refreshes.")
def top(run_dir: RunDir, interval: float) -> None:
    """Watch traffic, workers and processes. Press q to leave. Without a terminal, it prints one view."""
    console = Console()
    history = deque([_read_status(run_dir)], maxlen=_HISTORY)
    if not console.is_terminal:
        time.sleep(interval)
        console.width = 160
        console.print(view([*history, _read_status(run_dir)]))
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
                history.append(_read_status(run_dir, timeout=2))
                trouble = ""
            except click.ClickException as error:  # A restart or a reload is just what one watches for.
                trouble = error.message


def _read_status(run_dir: RunDir, timeout: float = 10) -> Status:
    status: Status = coordinator_call(run_dir, "GET", "/status", timeout=timeout)
    if "traffic" not in status:
        raise click.ClickException("the running coordinator is of an earlier release; reload the fleet to use this")
    return status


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
    problems = status["problems"]
    if trouble:
        since = time.strftime("%H:%M:%S", time.localtime(status["time"]))
        problems = [{"level": "critical", "label": f"no contact since {since}", "text": trouble}]
    state = Text("ready", "bold green")
    if problems:
        state = plain(problems[0]["label"], f"bold {_LEVEL_STYLES[problems[0]['level']]}")
    notes = [plain(problem["text"], _LEVEL_STYLES[problem["level"]]) for problem in problems[:_LINES_SHOWN]]
    notes += [plain(f"warning: {warning}", "yellow") for warning in status["warnings"][:_LINES_SHOWN]]
    restarts = [
        plain(
            f"{time.strftime('%H:%M:%S', time.localtime(restart['at']))}  {restart['name']}: {restart['cause']}", "red"
        )
        for restart in sorted(status["recent_restarts"], key=lambda restart: -restart["at"])[:_LINES_SHOWN]
    ]
    heading = Text("  ").join([Text("Fleet", "bold"), state, plain(status["summary"]), plain(status["url"], "dim")])
    # In a low terminal the restarts give way first, and then the last notes. A blank line goes with the restarts.
    spare = height - _FIXED_LINES - _MIN_TABLE_ROWS
    notes = notes[: max(1, spare)]
    restarts = restarts[: max(0, spare - len(notes) - 1)]
    # When the lists do not fit, what is wrong or busiest is shown first.
    room = max(_MIN_TABLE_ROWS, height - _FIXED_LINES - len(notes) - len(restarts) - bool(restarts))
    models, hidden_models = _cut(
        status["model_states"],
        room // 3,
        lambda m: (m["state"] not in ("unavailable", "failed"), m["state"] != "ready"),
    )
    room -= len(models) + len(hidden_models)
    workers = status["workers"]
    processes = status["processes"]
    worker_room = max(room // 2, room - len(processes))
    workers, hidden_workers = _cut(workers, worker_room, lambda w: (w["state"] == "healthy", -w["in_flight"]))
    processes, hidden_processes = _cut(
        processes, room - len(workers) - len(hidden_workers), lambda p: (p["state"] == "ready", -p["restarts"])
    )
    lines: list[RenderableType] = [
        heading,
        *notes,
        "",
        _model_table(models, status),
        *hidden_models,
        "",
        _traffic(history),
        "",
    ]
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


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:.3g} ms" if seconds < 0.999 else f"{seconds:,.2f} s"


def _sparkline(values: Sequence[float]) -> Text:
    peak = max(values, default=0) or 1
    return Text("".join(_SPARKS[round(value / peak * (len(_SPARKS) - 1))] for value in values), "cyan")


def _rate(per_second: float | None) -> str:
    return "-" if per_second is None else f"{per_second:,.1f}/s"


def _traffic(history: Sequence[Status]) -> Table:
    """The coordinator works the figures out, so they are the page's."""
    status = history[-1]
    readings = [reading["traffic"]["all"] for reading in history]
    now = readings[-1]
    table = Table.grid(padding=(0, 2))
    for width in 12, 32, None:
        table.add_column(no_wrap=True, width=width, overflow="crop")
    table.columns[0].style = "bold dim"
    cached = "-" if now["cached_share"] is None else f"{now['cached_share']:.0%}"
    for label, name, remark in (
        ("requests", "requests_per_second", f"{status['totals']['failures']:,} failed in all"),
        ("tokens", "tokens_per_second", f"cache hits {cached}"),
    ):
        table.add_row(label, f"{_rate(now[name])}, {remark}", _sparkline([each[name] or 0 for each in readings]))
    loads = [reading["traffic"]["in_flight"] for reading in history]
    table.add_row("open", f"{loads[-1]}, {status['queued']} queued", _sparkline(loads))
    for name in "first_token", "inter_token", "duration":
        figure = f"p50 {_duration(now[name]['p50'])}, p99 {_duration(now[name]['p99'])}"
        table.add_row(name.replace("_", " "), figure, _sparkline([each[name]["p50"] or 0 for each in readings]))
    return table


def _model_table(models: Sequence[Status], status: Status) -> Table:
    table = new_table("MODEL", "STATE", ">HEALTHY", ">REQUESTS", ">TOKENS", ">FAILED", "")
    for model in models:
        traffic = status["traffic"]["models"].get(model["name"], {})
        table.add_row(
            plain(model["name"]),
            state_text(model["state"]),
            f"{model['healthy_workers']}/{model['workers']}",
            _rate(traffic.get("requests_per_second", 0)),
            _rate(traffic.get("tokens_per_second", 0)),
            plain(traffic.get("failures", 0), "red" if traffic.get("failures") else ""),
            plain(model["detail"], "dim"),
        )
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
