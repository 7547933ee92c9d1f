"""`fleetctl scale`."""

import click

from fleet.cli.connect import fleet_target, supervisor_call
from fleet.supervisor.control.messages import Scale
from ipc.rundir import RunDir


@click.command()
@click.option("--http-workers", "--frontends", "http_workers", type=click.IntRange(0), metavar="N", help="Frontends.")
@click.option("--generators", type=click.IntRange(0), metavar="N", help="Embedded generators.")
@click.option("--prefill-generators", type=click.IntRange(0), metavar="N", help="Generators that only prefill.")
@click.option("--decode-generators", type=click.IntRange(0), metavar="N", help="Generators that decode.")
@fleet_target
def scale(run_dir: RunDir, **given: int | None) -> None:
    """Change how many frontends or generators run, losing no request.

    A count holds through reloads, until the settings change it or the fleet restarts.
    """
    counts = {name: min(count, 2**31) for name, count in given.items() if count is not None}
    if not counts:
        raise click.UsageError("say what to scale, as in: fleetctl scale --http-workers 4")
    supervisor_call(run_dir, Scale(counts))
    click.echo("The fleet has scaled.")
