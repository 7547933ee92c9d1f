"""Keeps a model's name working while a reload moves it to other workers. No I/O."""

from collections.abc import Collection, Iterable, Mapping

from coordinator.workers.registry import WorkerRecord
from ipc.workers import Worker, WorkerSpec


def any_arriving(records: Iterable[WorkerRecord]) -> bool:
    """Some worker's models are not known yet. Its start time-out, or its first probe, bounds the wait."""
    return any(m.process == "starting" or (m.host and m.host.running and not m.host.probed) for m in records)


def irreplaceable(removed: Collection[WorkerSpec], records: Collection[WorkerRecord]) -> tuple[WorkerSpec, ...]:
    """Those of `removed` that serve a model which no remaining worker does."""
    ids = {spec.id for spec in removed}
    healthy = [record for record in records if record.worker.state == "healthy"]
    covered = {job for record in healthy if record.declared_id not in ids for job in _jobs(record.worker)}
    needed = {record.declared_id for record in healthy if not _jobs(record.worker) <= covered}
    return tuple(spec for spec in removed if spec.id in needed)


def live_aliases(wanted: Mapping[str, str], before: Mapping[str, str], workers: Iterable[Worker]) -> dict[str, str]:
    """An alias stays with its former model until its new one exists."""
    models = {model for worker in workers for model in worker.models}
    return {
        alias: before[alias] if model not in models and before.get(alias) in models else model
        for alias, model in wanted.items()
    }


def _jobs(worker: Worker) -> set[tuple[str, str]]:
    return {(model, worker.spec.role) for model in worker.models}
