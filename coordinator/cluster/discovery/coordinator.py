"""A coordinator whose workers include those that discovery finds."""

import contextlib
import logging
from typing import Any

import aiohttp

from coordinator.cluster.discovery.result import DiscoveryResult
from coordinator.cluster.discovery.sources import DiscoverySources
from coordinator.core import Coordinator
from ipc.addresses import Address
from ipc.child import Child, ProcessTable
from ipc.settings.coordinator import CoordinatorSettings
from ipc.workers import Role

_MAX_WARNINGS = 20

log = logging.getLogger(__name__)


class DiscoveringCoordinator(Coordinator):
    def __init__(
        self,
        child: Child[CoordinatorSettings],
        process_table: ProcessTable,
        session: aiohttp.ClientSession,
        sources: DiscoverySources,
    ) -> None:
        self.sources = sources
        self.cleanup = contextlib.AsyncExitStack()
        self._found_anew = True
        self._entry_warnings: list[str] = []
        self._logged: list[str] = []
        self._registered_by_nodes: dict[int, DiscoveryResult] = {}
        super().__init__(child, process_table, session)
        sources.on_change = self.rediscover

    def rediscover(self) -> None:
        self._found_anew = True
        self.changed()

    def configure(self, settings: CoordinatorSettings) -> None:
        super().configure(settings)
        self.rediscover()

    def publish(self) -> None:
        if self._found_anew and not self._shut_down:
            self._found_anew = False
            self._declare_found()
        super().publish()
        warnings = self._cluster_warnings()
        for warning in warnings:
            # A fault's cause, in brackets, may change from try to try.
            if warning.partition(" (")[0] not in self._logged:
                log.warning("%s", warning)
        self._logged = [warning.partition(" (")[0] for warning in warnings]

    async def close(self) -> None:
        await self.cleanup.aclose()

    def warnings(self) -> list[str]:
        return [*self._cluster_warnings(), *super().warnings()]

    def cluster_info(self) -> dict[str, Any]:
        """In TensorRT-LLM's shape."""
        records, cluster = self.sources.trtllm_records(), self.settings.cluster
        return {
            "is_ready": self.topology.ready,
            "server_lists": {"context": self._healthy("context"), "generation": self._healthy("generation")},
            "current_workers": {
                "context_servers": records.of_role("context"),
                "generation_servers": records.of_role("generation"),
            },
            "minimal_instances": {"context_servers": cluster.min_prefill, "generation_servers": cluster.min_decode},
        }

    def _declare_found(self) -> None:
        by_source, self._registered_by_nodes = self.sources.found(self.settings)
        for name, found in by_source.items():
            self._declare_source(name, found)
        self._entry_warnings = [text for found in by_source.values() for text in found.warnings][:_MAX_WARNINGS]

    def _declare_source(self, name: str, found: DiscoveryResult) -> None:
        self._declare(name, tuple(found.workers), ProcessTable(worker_states=found.states))

    def _cluster_warnings(self) -> list[str]:
        outages = self._outages().items()
        stale = [f"{system} is unavailable ({cause}); serving on what was last known" for system, cause in outages]
        return [*stale, *self._entry_warnings]

    def _outages(self) -> dict[str, str]:
        return self.sources.problems()

    def _healthy(self, role: Role) -> list[str]:
        """Servers, not DP ranks."""
        specs = (record.worker.spec for record in self.registry.records.values() if record.worker.state == "healthy")
        names = (Address(spec.url).name if spec.kind == "http" else spec.id for spec in specs if spec.role == role)
        return list(dict.fromkeys(names))

    def not_ready_reason(self, now: float) -> str:
        if reason := super().not_ready_reason(now):
            return reason
        cluster = self.settings.cluster
        floors: dict[str, tuple[Role, int]] = {
            "prefill": ("context", cluster.min_prefill),
            "decode": ("generation", cluster.min_decode),
        }
        for word, (role, floor) in floors.items():
            if floor and (healthy := len(self._healthy(role))) < floor:
                return f"only {healthy} of the {floor} {word} workers that it needs are healthy"
        return ""
