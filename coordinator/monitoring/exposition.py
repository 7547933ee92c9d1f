"""The whole fleet's metrics in Prometheus's text format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from coordinator.monitoring.processes import ResourceUsage
from coordinator.monitoring.snapshot import Snapshot
from coordinator.monitoring.traffic import Totals
from ipc import metrics
from ipc.workers import WorkerState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render(
    snapshot: Snapshot,
    totals: Totals,
    usages: Sequence[ResourceUsage | None],
    cpu_seconds: Mapping[str, float],
    joules: Mapping[str, float],
) -> bytes:
    """`cpu_seconds` is by process name, and `joules` by zone."""
    energy = CounterMetricFamily("fleet_host_energy_joules", "Energy that the host's meters count.", labels=["zone"])
    for zone, total in joules.items():
        energy.add_metric([zone], total)
    families = [*_shared(totals, snapshot.models), *_workers(snapshot), *_processes(snapshot, usages, cpu_seconds)]
    return generate_latest(_Families([*families, _versions(snapshot), energy]))


class _Families(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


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


def _shared(totals: Totals, models: Sequence[str]) -> Iterator[Metric]:
    series: dict[str, dict[tuple[str, ...], Sequence[float]]] = {
        name: dict.fromkeys(_first_series(metric, models), [0.0] * metric.width)
        for name, metric in metrics.CATALOG.items()
    }
    for (name, labels), values in totals.items():
        series[name][labels] = values
    for name, metric in metrics.CATALOG.items():
        if not metric.is_exposed:
            continue
        if metric.kind == "histogram":
            histogram = HistogramMetricFamily(name, metric.help, labels=metric.labels)
            bounds = [*map(floatToGoString, metric.buckets), "+Inf"]
            for labels, values in series[name].items():
                histogram.add_metric(labels, list(zip(bounds, accumulate(values[:-1]), strict=True)), values[-1])
            yield histogram
        elif metric is metrics.USAGE:
            for place, part in enumerate(metrics.SETTLED_USAGE):
                usage = CounterMetricFamily(f"{name}_{part}", metric.help, labels=metric.labels)
                for labels, values in series[name].items():
                    usage.add_metric(labels, values[place])
                yield usage
        else:
            kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
            family = kind(name, metric.help, labels=metric.labels)
            for labels, values in series[name].items():
                family.add_metric(labels, values[0])
            yield family


def _workers(snapshot: Snapshot) -> Iterator[Metric]:
    yield GaugeMetricFamily("fleet_ready", "1 when the fleet can serve.", snapshot.state.ready)
    yield GaugeMetricFamily("fleet_warnings", "Problems that `fleetctl status` lists.", len(snapshot.warnings))
    cluster = snapshot.cluster or {}
    if "role" in cluster:
        deciding = cluster["role"] != "standby"
        yield GaugeMetricFamily("fleet_cluster_deciding", "1 on a node whose coordinator decides.", deciding)
        yield GaugeMetricFamily("fleet_cluster_nodes", "Nodes that this one knows of.", len(cluster["nodes"]))
        yield GaugeMetricFamily("fleet_cluster_degraded", "1 when it is cut off.", bool(cluster["degraded"]))
        if not deciding:  # Sums over all nodes must count each worker once.
            return
    yield GaugeMetricFamily("fleet_queued_requests", "Requests that wait for admission.", snapshot.queued)
    load = GaugeMetricFamily("fleet_worker_in_flight", "Requests that a worker holds.", labels=["worker", "role"])
    states = GaugeMetricFamily("fleet_worker_state", "1 for a worker's state.", labels=["worker", "role", "state"])
    for worker in snapshot.workers:
        labels = [worker["id"], worker["role"]]
        load.add_metric(labels, worker["in_flight"])
        for state in get_args(WorkerState):
            states.add_metric([*labels, state], worker["state"] == state)
    yield from (load, states)
    yield from _models(snapshot)


def _models(snapshot: Snapshot) -> Iterator[Metric]:
    states = GaugeMetricFamily("fleet_model_state", "1 for a model's state.", labels=["model", "state"])
    workers = GaugeMetricFamily("fleet_model_healthy_workers", "Healthy workers of a model.", labels=["model"])
    for model in snapshot.model_states:
        states.add_metric([model["name"], model["state"]], 1)
        workers.add_metric([model["name"]], model["healthy_workers"])
    yield from (states, workers)


def _processes(
    snapshot: Snapshot, usages: Sequence[ResourceUsage | None], cpu_seconds: Mapping[str, float]
) -> Iterator[Metric]:
    names = ["role", "slot", "name"]
    ready = GaugeMetricFamily("fleet_process_ready", "1 when a slot has a ready process.", labels=names)
    backoff = GaugeMetricFamily("fleet_process_backoff", "1 while a slot waits to be restarted.", labels=names)
    restarts = CounterMetricFamily("fleet_process_restarts", "Failures of a slot's processes.", labels=names)
    cpu = CounterMetricFamily("fleet_process_cpu_seconds", "CPU time of a slot's processes.", labels=names)
    memory = GaugeMetricFamily("fleet_process_resident_memory_bytes", "Their resident memory.", labels=names)
    # During a reload a slot has both its old process and its new one.
    slots: dict[tuple[str, ...], list[int]] = {}
    processes = snapshot.process_table.processes
    for index, process in enumerate(processes):
        slots.setdefault((process.role, str(process.slot), process.name), []).append(index)
    for labels, indexes in slots.items():
        states = [processes[index].state for index in indexes]
        ready.add_metric(labels, "ready" in states)
        backoff.add_metric(labels, "backoff" in states)
        restarts.add_metric(labels, max(processes[index].restarts for index in indexes))
        cpu.add_metric(labels, cpu_seconds.get(labels[2], 0))
        memory.add_metric(labels, sum(usage.memory_bytes for index in indexes if (usage := usages[index])))
    yield from (ready, backoff, restarts, cpu, memory)


def _versions(snapshot: Snapshot) -> Metric:
    table = snapshot.process_table
    running: set[tuple[str, ...]] = {(p.role, p.name, p.version) for p in table.processes if p.pid and p.version}
    if table.supervisor and table.supervisor.version:
        running.add(("supervisor", "supervisor", table.supervisor.version))
    info = GaugeMetricFamily(
        "fleet_process_info", "1 for the version that a process runs.", labels=["role", "name", "version"]
    )
    for labels in sorted(running):
        info.add_metric(labels, 1)
    return info
