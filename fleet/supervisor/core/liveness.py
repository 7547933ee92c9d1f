"""When a silent process counts as hung."""

from math import inf

from fleet.supervisor.core.hangs import ProcStat
from fleet.supervisor.core.slots import Phase, Process
from ipc.child import EngineVerdict

_GENERATOR_WORK_WEIGHT = 1 / 6


def hang_cause(process: Process, stat: ProcStat, verdict: EngineVerdict | None, hang_timeout: float, now: float) -> str:
    """Adds the sample to the process's detector. Returns why the process must be killed, or nothing."""
    spec = process.spec
    if verdict and verdict.state == "stopped":
        stat = stat._replace(state="stopped")
    detector = process.hang_detector
    detector.observe(stat, now, _GENERATOR_WORK_WEIGHT if spec.role == "generator" else 1)
    if detector.stopped >= hang_timeout:
        return f"hung: it was stopped by a signal for {detector.stopped:.0f} s"
    # An engine stops answering probes as it shuts down, but our own children send heartbeats until they exit.
    heartbeat_expected = process.ready_at < inf and (
        spec.command is None or (spec.command.probe.kind != "none" and process.phase is not Phase.STOPPING)
    )
    if heartbeat_expected and detector.weighted_seconds >= spec.silence_timeout:
        sign = "passed no liveness probe" if spec.command else "sent no heartbeat"
        cause = f" ({verdict.cause})" if verdict else ""
        return f"hung: it {sign} for {now - detector.since:.0f} s{cause}"
    return ""
