"""`fleetctl usage`."""

import csv
import json
import re
import sys
from datetime import UTC, datetime
from typing import Any

import click

from fleet.cli.connect import coordinator_call, fleet_target
from fleet.cli.tables import new_table, plain, show
from ipc.logs import printable
from ipc.rundir import RunDir

_NAMES = ("day", "key", "model")
_COUNTS = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens")
_DATE = click.DateTime(["%Y-%m-%d"])
_STORE_SECONDS = 15
# What a spreadsheet would not keep as text: a formula, a number, a truth value, or a date such as MAR-1.
_NOT_TEXT = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d", re.IGNORECASE
)


@click.command()
@click.option("--from", "--since", "first", type=_DATE, metavar="DATE", help="The first day.  [default: this month's]")
@click.option("--to", "--until", "last", type=_DATE, metavar="DATE", help="The last day.  [default: today]")
@click.option("--key", metavar="NAME", help="Only this key.")
@click.option("--model", metavar="NAME", help="Only this model.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@fleet_target
def usage(
    run_dir: RunDir,
    first: datetime | None,
    last: datetime | None,
    key: str | None,
    model: str | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show what each key has used of each model, by day in UTC."""
    if as_json and as_csv:
        raise click.UsageError("choose --json or --csv")
    last_day = (last or datetime.now(UTC)).date()
    first_day = first.date() if first else last_day.replace(day=1)
    answer = coordinator_call(run_dir, "GET", f"/usage?from={first_day}&to={last_day}", timeout=_STORE_SECONDS)
    rows = [row for row in answer["usage"] if key in (None, row["key"]) and model in (None, row["model"])]
    for warning in answer.get("warnings", ()):
        click.echo(f"Warning: {printable(warning)}", err=True)
    if as_json:
        click.echo(json.dumps({"usage": rows}, indent=2))
    elif as_csv:
        _write_csv(rows)
    elif rows:
        _show(rows)
    else:
        click.echo(f"Nothing was used from {first_day} to {last_day}.")


def _write_csv(rows: list[dict[str, Any]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow((*_NAMES, *_COUNTS))
    for row in rows:
        writer.writerow((row["day"], _as_text(row["key"]), _as_text(row["model"]), *(row[name] for name in _COUNTS)))


def _as_text(name: str) -> str:
    return f"'{name}" if _NOT_TEXT.match(name) else name


def _show(rows: list[dict[str, Any]]) -> None:
    table = new_table("DAY", "KEY", "MODEL", ">REQUESTS", ">PROMPT", ">COMPLETION", ">CACHED", "", wrap=True)
    for row in rows:
        table.add_row(*(plain(row[name] or None) for name in _NAMES), *(f"{row[name]:,}" for name in _COUNTS))
    table.add_row("total", "", "", *(f"{sum(row[name] for row in rows):,}" for name in _COUNTS), style="bold")
    show([table])
