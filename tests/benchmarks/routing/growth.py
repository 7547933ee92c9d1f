"""The coordinator's CPU per request with 800 engines, against that with 8. It is the whole process, probes included.

python -m tests.benchmarks.routing.growth
"""

import resource

import click
import uvloop

from tests.benchmarks.report import report
from tests.benchmarks.routing.selection import paced_link_seconds


@click.command(context_settings={"show_default": True})
@click.option("--engines", type=click.IntRange(1, 4096), default=800)
@click.option("--rate", type=click.IntRange(100), default=2000, help="Requests a second, in both fleets.")
@click.option("--seconds", type=click.IntRange(1), default=60, help="Long enough for the rarest probe.")
def growth(engines: int, rate: int, seconds: int) -> None:
    """Both fleets run at the same time, so that the machine's other work weighs on both alike."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    few, many = uvloop.run(paced_link_seconds((8, engines), rate, seconds))
    report("growth", engines=engines, rate=rate, microseconds_8=few * 1e6, microseconds=many * 1e6, ratio=many / few)


if __name__ == "__main__":
    growth()
