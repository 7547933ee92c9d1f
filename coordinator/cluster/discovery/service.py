"""Gives a coordinator the workers that discovery finds, and holds it to the configured minimum of workers."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

from coordinator.cluster.discovery.result import DiscoveryResult, outage_warning
from coordinator.cluster.discovery.sources import DiscoverySources
from coordinator.core.coordinator import Coordinator
from ipc.addresses import Address
from ipc.workers import DECODE, PREFILL, Role

_MAX_ENTRY_WARNINGS = 20


class Discovery:
    """Attaches the discovery sources to a coordinator."""

    def __init__(self, coordinator: Coordinator, sources: DiscoverySources) -> None:
        self._coordinator = coordinator
        self._refresh_scheduled = False
        self._entry_warnings: list[str] = []
        self.sources = sources
        self.registered_by_nodes: dict[int, DiscoveryResult] = {}
        self.on_refresh: Callable[[], None] = lambda: None
        sources.on_change = self._schedule_refresh
        coordinator.on_configure.append(self._refresh)
        coordinator.readiness_checks.append(self._too_few_workers)
        coordinator.warning_sources.append(self._warnings)
        self._refresh()

    def cluster_info(self) -> dict[str, Any]:
        """The `/cluster_info` document, in TensorRT-LLM's shape."""
        registered = self.sources.trtllm_workers()
        cluster = self._coordinator.settings.cluster
        return {
            "is_ready": self._coordinator.topology.ready,
            "server_lists": {role: self._healthy_servers(role) for role in (PREFILL, DECODE)},
            "current_workers": {
                "context_servers": registered.of_role(PREFILL),
                "generation_servers": registered.of_role(DECODE),
            },
            "minimal_instances": {"context_servers": cluster.min_prefill, "generation_servers": cluster.min_decode},
        }

    def _schedule_refresh(self) -> None:
        if not self._refresh_scheduled:
            self._refresh_scheduled = True
            asyncio.get_running_loop().call_soon(self._refresh)

    def _refresh(self) -> None:
        self._refresh_scheduled = False
        if self._coordinator.shut_down:
            return
        by_source, self.registered_by_nodes = self.sources.results(self._coordinator.settings)
        for name, result in by_source.items():
            self._coordinator.declare_workers(name, result.workers, result.states)
        self._entry_warnings = [text for result in by_source.values() for text in result.warnings]
        self.on_refresh()

    def _warnings(self) -> Iterator[str]:
        for system, cause in self.sources.outages().items():
            yield outage_warning(system, cause)
        yield from self._entry_warnings[:_MAX_ENTRY_WARNINGS]

    def _healthy_servers(self, role: Role) -> list[str]:
        """The DP ranks of one server count once."""
        names = (
            Address(record.worker.spec.url).name if record.host else name
            for name, record in self._coordinator.registry.records.items()
            if record.worker.state == "healthy" and record.worker.spec.role == role
        )
        return list(dict.fromkeys(names))

    def _too_few_workers(self) -> str:
        cluster = self._coordinator.settings.cluster
        minimums: dict[str, tuple[Role, int]] = {
            "prefill": (PREFILL, cluster.min_prefill),
            "decode": (DECODE, cluster.min_decode),
        }
        for word, (role, minimum) in minimums.items():
            if minimum and (healthy := len(self._healthy_servers(role))) < minimum:
                return f"only {healthy} of the {minimum} {word} workers that it needs are healthy"
        return ""
