import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path

import click

from tests.chaos.storm import run_storm


@click.command(context_settings={"show_default": True})
@click.option("--seconds", type=click.IntRange(1, 86400), default=600)
@click.option("--seed", type=int, default=1)
def main(seconds, seed):
    """Storm a fleet under load, and print what its clients saw."""
    directory = Path(tempfile.mkdtemp(prefix="fleet-chaos-"))
    click.echo(f"The fleet's log is {directory}/fleet.log; it is kept if anything goes wrong.", err=True)
    with contextlib.redirect_stdout(io.StringIO()):
        result = run_storm(directory, seed, seconds)
    click.echo(json.dumps(result, indent=2))
    if result["problems"]:
        raise SystemExit(1)
    shutil.rmtree(directory)


main()
