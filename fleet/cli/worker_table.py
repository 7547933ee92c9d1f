"""The look of `fleetctl`'s tables, and the table of workers that `status`, `workers list` and `top` show."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ipc.logs import printable

_STYLES = {"healthy": "green", "ready": "green", "unhealthy": "bold red", "backoff": "bold red"}
_BAR_WIDTH = 12


def plain(value: object, style: str = "") -> Text:
    """Engines choose names and messages, so none of it may act as markup or as a terminal's control code."""
    return Text("-" if value is None else printable(str(value)), style)


def show(parts: Iterable[RenderableType]) -> None:
    """Prints each on lines of its own. Only a terminal's width cuts a table: a script must get its ids whole."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 10_000
    for part in parts:
        console.print(part, soft_wrap=not isinstance(part, Table))


def state_text(state: str) -> Text:
    return plain(state, _STYLES.get(state, "yellow"))


def new_table(*headings: str, wrap: bool = False) -> Table:
    """A heading that starts with `>` marks numbers. The last column is cut to the room that is left, or wraps."""
    table = Table(box=None, pad_edge=False, header_style="bold dim", expand=not wrap)
    for heading in headings[:-1]:
        table.add_column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left", no_wrap=True)
    table.add_column(headings[-1], no_wrap=not wrap, ratio=None if wrap else 1)
    return table


def worker_table(workers: Sequence[dict[str, Any]], addresses: bool = False, live: bool = False) -> Table:
    """`addresses` adds the URL and DP rank. A `live` table has a bar for load, and one line to a worker."""
    middle = ("URL", ">RANK") * addresses + ("",) * live
    table = new_table("WORKER", "ROLE", "STATE", ">IN FLIGHT", *middle, "MODELS", wrap=not live)
    peak = max([_BAR_WIDTH, *(worker["in_flight"] for worker in workers)])
    for worker in workers:
        bar = Text(("━" * -(-worker["in_flight"] * _BAR_WIDTH // peak)).ljust(_BAR_WIDTH), "cyan")
        models = plain(", ".join(worker["models"]))
        table.add_row(
            plain(worker["id"]),
            plain(worker["role"]),
            state_text(worker["state"]),
            plain(worker["in_flight"]),
            *((plain(worker["url"]), plain(worker["dp_rank"])) if addresses else ()),
            *((bar,) if live else ()),
            Text(" ").join(
                part for part in (models, plain(worker["detail"] and f"({worker['detail']})", "red")) if part
            ),
        )
    return table
