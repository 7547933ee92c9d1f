"""Whether the workers can serve a request, and if not, what is missing. No I/O."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from coordinator.workers.registry import WorkerRecord
from ipc.engines import PROFILES, profile_of
from ipc.workers import DECODE, PREFILL, ModelStatus

*_DIALECTS, _LAST_DIALECT = (name for name, profile in PROFILES.items() if profile.disaggregates)


@dataclass(frozen=True)
class Readiness:
    ready: bool
    summary: str
    problems: tuple[str, ...] = ()  # what the operator has to mend, whether or not the fleet is ready


def assess(records: Collection[WorkerRecord], models: Mapping[str, ModelStatus]) -> Readiness:
    healthy = [record.worker for record in records if record.worker.state == "healthy"]
    prefilled = {model for worker in healthy if worker.spec.role != DECODE for model in worker.models}
    problems = []
    served: set[str] = set()
    lacking_prefill: dict[str, str] = {}  # model name to engine title
    for worker in healthy:
        profile = profile_of(worker)
        if worker.spec.role == "any":
            served.update(worker.models)
        elif not profile.disaggregates:
            choices = f"{', '.join(_DIALECTS)} or {_LAST_DIALECT}"
            problems.append(f"cannot tell which engine {worker.spec.id} is; set --dialect to {choices}")
        elif worker.spec.role == DECODE:
            for model in worker.models:
                if profile.local_prefill or model in prefilled:
                    served.add(model)
                else:
                    lacking_prefill[model] = profile.title
    for model in sorted(lacking_prefill.keys() - served):
        problems.append(f"{model} has no healthy prefill worker, and {lacking_prefill[model]} needs one")
    failed = [f"{name} has failed ({status.detail})" for name, status in models.items() if status.state == "failed"]
    if served:
        return Readiness(True, f"{len(healthy)} of {len(records)} workers healthy", (*problems, *failed))
    if any(status.on_demand and status.is_coming for status in models.values()):
        return Readiness(True, "no model is loaded; a request loads its own", (*problems, *failed))
    return Readiness(False, problems[0] if problems else _missing(records), (*problems, *failed))


def _missing(records: Collection[WorkerRecord]) -> str:
    serving = [record for record in records if record.worker.spec.role != PREFILL]
    if not serving:
        return "no decode worker is registered" if records else "no worker is registered"
    states = ", ".join(f"{count} {state}" for state, count in Counter(r.worker.state for r in serving).items())
    causes = (f"; {record.worker.spec.id}: {record.detail}" for record in serving if record.detail)
    return f"no worker can serve ({states}){next(causes, '')}"
