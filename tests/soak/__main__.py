import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path

import click

from tests.soak.soak import ROUND_SECONDS, run_soak


@click.command(context_settings={"show_default": True})
@click.option("--seconds", type=click.IntRange(1, 7 * 86400), default=3600)
@click.option("--round-seconds", type=click.FloatRange(0, 60), default=ROUND_SECONDS, help="Less is more load.")
@click.option("--seed", type=int, default=1)
def main(seconds, round_seconds, seed):
    """Keep a fleet under steady load, and print how its processes grew."""
    directory = Path(tempfile.mkdtemp(prefix="fleet-soak-"))
    click.echo(f"{directory} has fleet.log and samples.csv; it is kept if anything goes wrong.", err=True)
    with contextlib.redirect_stdout(io.StringIO()):
        result = run_soak(directory, seed, seconds, round_seconds)
    click.echo(json.dumps(result.figures, indent=2))
    if result.figures["problems"]:
        raise SystemExit(1)
    shutil.rmtree(directory)


main()
