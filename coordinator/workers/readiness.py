"""Whether the workers can serve a request, and if not, what is missing."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from coordinator.workers.registry import WorkerRecord
from ipc.workers import Worker

_DIALECTS = ("vllm", "sglang", "trtllm")


@dataclass(frozen=True)
class Readiness:
    ready: bool
    summary: str
    problems: tuple[str, ...] = ()  # those that the operator has to mend, whether or not it is ready


def _dialect(worker: Worker) -> str:
    return worker.facts.name if worker.spec.dialect == "auto" else worker.spec.dialect


def _can_hand_off(worker: Worker) -> bool:
    return worker.spec.kind == "generator" or _dialect(worker) in _DIALECTS


def assess(records: Collection[WorkerRecord]) -> Readiness:
    healthy = [record.worker for record in records if record.worker.state == "healthy"]
    problems = [
        f"cannot tell which engine {worker.spec.id} is; set --dialect to vllm, sglang or trtllm"
        for worker in healthy
        if worker.spec.role != "any" and not _can_hand_off(worker)
    ]
    prefilled = {model for worker in healthy if worker.spec.role != "generation" for model in worker.models}
    served: set[str] = set()
    stranded: set[str] = set()
    for worker in healthy:
        if worker.spec.role == "any":
            served.update(worker.models)
        elif worker.spec.role == "generation" and _can_hand_off(worker):
            # Every other engine's decode worker can do its own prefill.
            needs_prefill = worker.spec.kind == "http" and _dialect(worker) == "sglang"
            for model in worker.models:
                (stranded if needs_prefill and model not in prefilled else served).add(model)
    problems += [f"{model} has no healthy prefill worker, and SGLang needs one" for model in sorted(stranded - served)]
    if served:
        return Readiness(True, f"{len(healthy)} of {len(records)} workers healthy", tuple(problems))
    return Readiness(False, problems[0] if problems else _missing(records), tuple(problems))


def _missing(records: Collection[WorkerRecord]) -> str:
    serving = [record for record in records if record.worker.spec.role != "context"]
    if not serving:
        return "no decode worker is registered" if records else "no worker is registered"
    states = ", ".join(f"{count} {state}" for state, count in Counter(m.worker.state for m in serving).items())
    causes = (f"; {record.worker.spec.id}: {record.detail}" for record in serving if record.detail)
    return f"no worker can serve ({states}){next(causes, '')}"
