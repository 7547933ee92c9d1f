"""`fleetctl scale`."""

import re

import click

from fleet.cli.connect import fleet_target, require_feature, supervisor_call
from ipc.control import Scale, ScaleModels
from ipc.rundir import RunDir


@click.command()
@click.argument("models", metavar="[NAME=N]...", nargs=-1)
@click.option("--http-workers", "--frontends", "http_workers", type=click.IntRange(0), metavar="N", help="Frontends.")
@click.option("--generators", type=click.IntRange(0), metavar="N", help="Embedded generators.")
@click.option("--prefill-generators", type=click.IntRange(0), metavar="N", help="Generators that only prefill.")
@click.option("--decode-generators", type=click.IntRange(0), metavar="N", help="Generators that decode.")
@fleet_target
def scale(run_dir: RunDir, models: tuple[str, ...], **given: int | None) -> None:
    """Change how many replicas, frontends or generators run, losing no request.

    NAME is a model or an entry of `engines`. NAME=auto goes back to the settings' own counts.
    A count holds through reloads, until the settings change it or the fleet restarts.
    """
    counts = {name: min(count, 2**31) for name, count in given.items() if count is not None}
    replicas = dict(map(_name_and_count, models))
    if not (counts or replicas):
        raise click.UsageError(
            "say what to scale, as in: fleetctl scale my-model=2, or fleetctl scale --http-workers 4"
        )
    if replicas:
        require_feature(run_dir, "scales_models")
        supervisor_call(run_dir, ScaleModels(replicas))
    if counts:
        supervisor_call(run_dir, Scale(counts))
    click.echo("The fleet has scaled.")


def _name_and_count(text: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.+)=([0-9]{1,9}|auto)", text)
    if not match:
        raise click.UsageError(f"write {text!r} as NAME=N, with a whole number or `auto`")
    return match[1], None if match[2] == "auto" else int(match[2])
