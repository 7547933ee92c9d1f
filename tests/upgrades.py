"""Upgrades a fleet back and forth between two builds, under clients that never retry.

    python -m tests.upgrades [COUNT]

It fails if a request fails, a line of an engine's output is lost, or the fleet's descriptors or memory grow.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.fleet import wait_until
from tests.support.supervised_fleet import Traffic
from tests.support.upgraded_fleet import UpgradedFleet

_MEMORY_GROWTH = 1.05


def footprint(fleet):
    """The descriptors and resident bytes of the supervisor, and then of Fleet's other processes together."""
    supervisor = fleet.supervisor_footprint()
    others = [psutil.Process(pid) for pid in fleet.own_pids()]
    return *supervisor, sum(each.num_fds() for each in others), sum(each.memory_info().rss for each in others)


def run(fleet, count):
    footprints = []
    seconds = []
    with Traffic(fleet) as relayed, fleet.generated_traffic() as generated:
        for number in range(1, count + 1):
            fleet.install_other_build()
            began = time.monotonic()
            fleet.upgrade()
            seconds.append(time.monotonic() - began)
            relayed.flows()
            generated.flows()
            footprints.append(footprint(fleet))
            descriptors, memory, other_descriptors, other_memory = footprints[-1]
            print(
                f"{number:2}  {seconds[-1]:4.1f} s  supervisor: {descriptors} descriptors, {memory / 1e6:.1f} MB  "
                f"others: {other_descriptors} descriptors, {other_memory / 1e6:.0f} MB",
                file=sys.stderr,
            )
    sent = relayed.done + generated.done
    wait_until(lambda: fleet.metric("fleet_requests_total") == sent, "every request to be counted once")
    lines = fleet.check_that_no_output_is_lost()
    assert "Traceback" not in fleet.log()
    assert not any(row["restarts"] for row in fleet.status()["processes"])
    first, last = footprints[:3], footprints[-3:]
    # The others' descriptors include the clients' connections, which come and go.
    for column, allowed in enumerate([1, _MEMORY_GROWTH, 1.05, _MEMORY_GROWTH]):
        assert min(row[column] for row in last) <= allowed * min(row[column] for row in first)
    return (
        f"{count} upgrades, of {statistics.median(seconds):.1f} s in the median. None of {sent} requests failed, "
        f"{fleet.metric('fleet_resumptions_total'):.0f} were resumed, and none of an engine's {lines} lines was lost."
    )


def main(count=20):
    # A `Fleet` prints the end of its log as it stops.
    with contextlib.redirect_stdout(io.StringIO()) as log, tempfile.TemporaryDirectory() as directory:
        try:
            with UpgradedFleet(Path(directory)) as fleet:
                summary = run(fleet, count)
        except AssertionError as error:
            error.add_note(log.getvalue())
            raise
    print(summary)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
