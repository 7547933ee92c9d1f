"""The whole fleet's metrics in Prometheus's text format."""

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from coordinator.monitoring.processes import ResourceUsage
from coordinator.monitoring.snapshot import Snapshot
from coordinator.monitoring.text_format import Family, encode, gauge
from coordinator.monitoring.traffic import Totals
from ipc import metrics
from ipc.workers import WorkerState


def render(
    snapshot: Snapshot,
    totals: Totals,
    usages: Sequence[ResourceUsage | None],
    cpu_seconds: Mapping[str, float],
    joules: Mapping[str, float],
) -> bytes:
    """`cpu_seconds` is by process name, and `joules` by zone."""
    energy = Family("counter", "fleet_host_energy_joules_total", "Energy that the host's meters count.", ["zone"])
    for zone, total in joules.items():
        energy.add([zone], total)
    families = [*_shared(totals, snapshot.models), *_workers(snapshot), *_processes(snapshot, usages, cpu_seconds)]
    return encode([*families, _versions(snapshot), energy])


def _first_series(metric: metrics.Metric, models: Sequence[str]) -> list[tuple[str, ...]]:
    """Shown at zero before their first event: `rate` misses the first step of a series that appears with it."""
    if metric.kind == "gauge":
        return []
    if metric is metrics.REQUESTS:
        return [("/v1/chat/completions", model, "200") for model in models or [""]]
    if metric is metrics.KV_TRANSFER_BYTES:
        return [("shm",), ("tcp",)]
    if metric.labels == ("model",):
        return [(model,) for model in models]
    return [] if metric.labels else [()]


def _shared(totals: Totals, models: Sequence[str]) -> Iterator[Family]:
    series: dict[str, dict[tuple[str, ...], Sequence[float]]] = {
        name: dict.fromkeys(_first_series(metric, models), [0.0] * metric.width)
        for name, metric in metrics.CATALOG.items()
    }
    for (name, labels), values in totals.items():
        series[name][labels] = values
    for name, metric in metrics.CATALOG.items():
        if not metric.is_exposed:
            continue
        if metric is metrics.USAGE:
            for place, part in enumerate(metrics.SETTLED_USAGE):
                usage = Family("counter", f"{name}_{part}_total", metric.help, metric.labels)
                for labels, values in series[name].items():
                    usage.add(labels, values[place])
                yield usage
        else:
            family = Family(metric.kind, name, metric.help, metric.labels)
            for labels, values in series[name].items():
                if metric.kind == "histogram":
                    family.add_histogram(labels, metric.buckets, values)
                else:
                    family.add(labels, values[0])
            yield family


def _workers(snapshot: Snapshot) -> Iterator[Family]:
    yield gauge("fleet_ready", "1 when the fleet can serve.", snapshot.state.ready)
    yield gauge("fleet_warnings", "Problems that `fleetctl status` lists.", len(snapshot.warnings))
    cluster = snapshot.cluster or {}
    if "role" in cluster:
        deciding = cluster["role"] != "standby"
        yield gauge("fleet_cluster_deciding", "1 on a node whose coordinator decides.", deciding)
        yield gauge("fleet_cluster_nodes", "Nodes that this one knows of.", len(cluster["nodes"]))
        yield gauge("fleet_cluster_degraded", "1 when it is cut off.", bool(cluster["degraded"]))
        if not deciding:  # Sums over all nodes must count each worker once.
            return
    yield gauge("fleet_queued_requests", "Requests that wait for admission.", snapshot.queued)
    load = Family("gauge", "fleet_worker_in_flight", "Requests that a worker holds.", ["worker", "role"])
    states = Family("gauge", "fleet_worker_state", "1 for a worker's state.", ["worker", "role", "state"])
    for worker in snapshot.workers:
        labels = [worker["id"], worker["role"]]
        load.add(labels, worker["in_flight"])
        for state in get_args(WorkerState):
            states.add([*labels, state], worker["state"] == state)
    yield from (load, states)
    yield from _models(snapshot)


def _models(snapshot: Snapshot) -> Iterator[Family]:
    states = Family("gauge", "fleet_model_state", "1 for a model's state.", ["model", "state"])
    workers = Family("gauge", "fleet_model_healthy_workers", "Healthy workers of a model.", ["model"])
    for model in snapshot.model_states:
        states.add([model["name"], model["state"]], 1)
        workers.add([model["name"]], model["healthy_workers"])
    yield from (states, workers)


def _processes(
    snapshot: Snapshot, usages: Sequence[ResourceUsage | None], cpu_seconds: Mapping[str, float]
) -> Iterator[Family]:
    names = ["role", "slot", "name"]
    ready = Family("gauge", "fleet_process_ready", "1 when a slot has a ready process.", names)
    backoff = Family("gauge", "fleet_process_backoff", "1 while a slot waits to be restarted.", names)
    restarts = Family("counter", "fleet_process_restarts_total", "Failures of a slot's processes.", names)
    cpu = Family("counter", "fleet_process_cpu_seconds_total", "CPU time of a slot's processes.", names)
    memory = Family("gauge", "fleet_process_resident_memory_bytes", "Their resident memory.", names)
    # During a reload a slot has both its old process and its new one.
    slots: dict[tuple[str, ...], list[int]] = {}
    processes = snapshot.process_table.processes
    for index, process in enumerate(processes):
        slots.setdefault((process.role, str(process.slot), process.name), []).append(index)
    for labels, indexes in slots.items():
        states = [processes[index].state for index in indexes]
        ready.add(labels, "ready" in states)
        backoff.add(labels, "backoff" in states)
        restarts.add(labels, max(processes[index].restarts for index in indexes))
        cpu.add(labels, cpu_seconds.get(labels[2], 0))
        memory.add(labels, sum(usage.memory_bytes for index in indexes if (usage := usages[index])))
    yield from (ready, backoff, restarts, cpu, memory)


def _versions(snapshot: Snapshot) -> Family:
    table = snapshot.process_table
    running: set[tuple[str, ...]] = {(p.role, p.name, p.version) for p in table.processes if p.pid and p.version}
    if table.supervisor and table.supervisor.version:
        running.add(("supervisor", "supervisor", table.supervisor.version))
    info = Family("gauge", "fleet_process_info", "1 for the version that a process runs.", ["role", "name", "version"])
    for labels in sorted(running):
        info.add(labels, 1)
    return info
