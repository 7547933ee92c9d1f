"""The table of workers that `status`, `workers list` and `top` show."""

from collections.abc import Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from fleet.cli.tables import new_table, plain, state_text

_BAR_WIDTH = 12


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
