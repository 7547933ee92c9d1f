"""`fleetctl keys`."""

import json
from typing import Any
from urllib.parse import quote

import click

from fleet.cli.connect import coordinator_call, fleet_target
from fleet.cli.tables import new_table, plain, show
from ipc.logs import printable
from ipc.rundir import RunDir

_COUNT = click.IntRange(1)
_LIMITS = {
    "max_in_flight": "at once",
    "requests_per_minute": "requests a minute",
    "tokens_per_minute": "tokens a minute",
    "tokens_per_day": "tokens a day",
    "tokens_per_month": "tokens a month",
}
_STORE_SECONDS = 15


@click.group()
def keys() -> None:
    """Add, list and revoke API keys, with no reload."""


@keys.command()
@click.argument("name")
@click.option("--models", "--model", metavar="A,B", multiple=True, help="The only models and aliases that it may use.")
@click.option("--tokens-per-day", type=_COUNT, metavar="N", help="Prompt and output tokens in a day, in UTC.")
@click.option("--tokens-per-month", type=_COUNT, metavar="N", help="The same in a calendar month.")
@click.option("--tokens-per-minute", type=_COUNT, metavar="N", help="The same in any minute.")
@click.option("--requests-per-minute", type=_COUNT, metavar="N", help="Requests in any minute.")
@click.option("--max-in-flight", type=_COUNT, metavar="N", help="Requests at once.")
@click.option("--expires", metavar="DATE", help="Its last day, such as 2027-06-30.")
@click.option(
    "--priority", type=int, metavar="N", help="The most urgent priority of its requests. Lower is more urgent."
)
@click.option("--json", "as_json", is_flag=True, help="Print the key with its rules, as JSON.")
@fleet_target
def add(run_dir: RunDir, name: str, models: tuple[str, ...], as_json: bool, **rules: Any) -> None:
    """Make a key, and print it. It is stored only as a hash, so it cannot be shown again.

    Once a key has been added, every client needs one.
    """
    listed = [model.strip() for text in models for model in text.split(",") if model.strip()]
    body = {"name": name, "models": listed if models else None, **rules}
    added = coordinator_call(run_dir, "POST", "/keys", body, _STORE_SECONDS)
    click.echo(json.dumps(added, indent=2) if as_json else added["key"])
    click.echo(f"That is the key of {printable(name)}. It will not be shown again.", err=True)


@keys.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print what the coordinator's /keys serves.")
@fleet_target
def list_keys(run_dir: RunDir, as_json: bool) -> None:
    """Show each key's name and rules."""
    listing = coordinator_call(run_dir, "GET", "/keys")
    if as_json:
        click.echo(json.dumps(listing, indent=2))
        return
    table = new_table("NAME", "FROM", "MODELS", "EXPIRES", ">PRIORITY", "LIMITS", wrap=True)
    for key in listing["keys"]:
        limits = ", ".join(f"{key[name]:,} {unit}" for name, unit in _LIMITS.items() if key[name])
        cells = key["name"], key["source"], ", ".join(key["models"] or ["all"]), key["expires"], key["priority"], limits
        table.add_row(*map(plain, cells))
    show([table if listing["keys"] else "There are no keys."])


@keys.command()
@click.argument("name")
@fleet_target
def revoke(run_dir: RunDir, name: str) -> None:
    """Refuse a key from now on. Its running requests go on, and its usage stays in the ledger."""
    coordinator_call(run_dir, "DELETE", f"/keys/{quote(name, safe='', errors='replace')}", timeout=_STORE_SECONDS)
    click.echo(f"{printable(name)} is revoked.")


@keys.command()
@click.confirmation_option(
    prompt="Unless the settings have keys, anyone who can reach the fleet can then use it. Go on?"
)
@fleet_target
def clear(run_dir: RunDir) -> None:
    """Remove all added keys, and stop asking for them."""
    coordinator_call(run_dir, "DELETE", "/keys", timeout=_STORE_SECONDS)
    click.echo("The added keys are removed.")
