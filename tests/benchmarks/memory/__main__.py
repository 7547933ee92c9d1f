"""`python -m tests.benchmarks.memory [--only stalls|bursts] [CASE...]`, where a case may be the start of a name.

Each case is run twice. Alone, at the largest size and with the default budget, it must succeed and stall another
stream for 50 ms at most. In a burst, the frontend must stay within its bound, and then give the memory back.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import click
from msgspec.structs import replace

from ipc.settings.frontend import HttpSettings
from tests.benchmarks.memory.cases import CASES, CHAT, Case, Setting, small_chat
from tests.benchmarks.memory.client import OVERLOADED, Call, Probe, send
from tests.benchmarks.memory.meter import Meter
from tests.benchmarks.memory.rig import Rig, running_rig
from tests.benchmarks.report import report

_MIB = 2**20
_DEFAULT_BUDGET = HttpSettings().body_budget_bytes
_LARGEST_SIZE = 60 * 10**6
_MAX_STALL_SECONDS = 0.05
_STALL_TRIES = 3
# As multiples of the budget, over the idle frontend's memory.
_MAX_PEAK = 1.5
_MAX_LEFT = 0.1
_CAP = 2
_LEAST_SERVED = 3  # A frontend that refused a whole burst would meet the bound too.
# The engine takes this long to answer in a burst, so that the requests are all held at once.
_HOLD_SECONDS = 0.3


@contextlib.contextmanager
def _measured_rig(budget: int, cases: dict[str, Case]) -> Iterator[tuple[Rig, Meter]]:
    models = {case.model for case in cases.values()}
    with running_rig(budget, models) as rig:
        for model in models:  # The idle frontend has read its models' tokenizers.
            send(rig.port, Call(CHAT, small_chat(model)))
        meter = Meter(rig.frontend_pid())
        meter.cap(_CAP * budget)
        report("memory", budget_mib=budget // _MIB, idle_mib=meter.idle // _MIB)
        yield rig, meter
        log = rig.log.read_text(errors="replace")
    if "Traceback" in log:
        raise click.ClickException(f"the fleet logged a traceback:\n{log[log.index('Traceback') :][:4000]}")


def _alone(rig: Rig, meter: Meter, name: str, case: Case) -> list[str]:
    """Other processes can only lengthen a gap, so a miss is tried again and the shortest counts."""
    call = case.make(Setting(case.model, _LARGEST_SIZE, partial(send, rig.port)))
    stall = float("inf")
    for _ in range(_STALL_TRIES):
        probe = Probe()
        rig.wait_until_idle()
        with meter.watching(with_forks=False), probe.running(rig.port, small_chat("probe", stream=True)):
            result = send(rig.port, call)
            rig.wait_until_idle(but=1)
            time.sleep(0.1)  # A job is stored after its worker has finished.
        stall = min(stall, probe.longest_gap)
        if stall <= _MAX_STALL_SECONDS:
            break
    report("memory alone", case=name, status=result.status, stall_ms=round(stall * 1000), peak_mib=meter.peak // _MIB)
    misses = {
        f"it got {result.status}: {result.start[:300]!r}": result.status != case.status,
        f"it stalled another stream for {stall * 1000:.0f} ms": stall > _MAX_STALL_SECONDS,
        f"it took {meter.peak // _MIB} MiB": meter.peak > _MAX_PEAK * _DEFAULT_BUDGET,
    }
    return [f"{name}, alone: {miss}" for miss, is_missed in misses.items() if is_missed]


def _burst(rig: Rig, meter: Meter, name: str, case: Case, budget: int) -> list[str]:
    """A request is as large a part of the budget as the largest one is of the default budget."""
    size = min(_LARGEST_SIZE, _LARGEST_SIZE * budget // _DEFAULT_BUDGET)
    call = case.make(Setting(case.model, size, partial(send, rig.port)))
    call = call._replace(script=replace(call.script, wait=call.script.wait or _HOLD_SECONDS))
    began = time.monotonic()
    with meter.watching(with_forks=True), ThreadPoolExecutor(case.burst) as clients:
        results = list(clients.map(partial(send, rig.port), [call] * case.burst))
        rig.wait_until_idle()
        left = meter.settle(int(_MAX_LEFT * budget))
    statuses = Counter(result.status for result in results)
    served = statuses[case.status]
    peak = meter.peak / budget
    figures = {"peak": peak, "left": left / budget, "seconds": time.monotonic() - began}
    report("memory burst", case=name, served=served, refused=statuses[OVERLOADED], **figures)
    wrong = next((result for result in results if result.status not in (case.status, OVERLOADED)), None)
    misses = {
        f"one got {wrong and (wrong.status, wrong.start[:300])}": wrong is not None,
        f"only {served} were served": served < min(case.burst, _LEAST_SERVED),
        f"the peak was {peak:.2f} times the budget": peak > _MAX_PEAK,
        f"{left // _MIB} MiB was not given back": left > _MAX_LEFT * budget,
    }
    return [f"{name}, in a burst: {miss}" for miss, is_missed in misses.items() if is_missed]


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--only", type=click.Choice(["stalls", "bursts"]))
@click.option("--budget-mib", default=256, show_default=True, help="The budget in the bursts.")
def main(names: tuple[str, ...], only: str | None, budget_mib: int) -> None:
    cases = {name: case for name, case in CASES.items() if name.startswith(names or "")}
    if not cases:
        raise click.UsageError(f"The cases are: {', '.join(CASES)}.")
    misses = []
    if only != "bursts":
        with _measured_rig(_DEFAULT_BUDGET, cases) as (rig, meter):
            for name, case in cases.items():
                misses += _alone(rig, meter, name, case)
    if only != "stalls":
        with _measured_rig(budget_mib * _MIB, cases) as (rig, meter):
            for name, case in cases.items():
                misses += _burst(rig, meter, name, case, budget_mib * _MIB)
    if misses:
        raise click.ClickException("\n".join(["targets were missed", *misses]))


if __name__ == "__main__":
    main()
