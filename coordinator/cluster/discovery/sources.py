"""The ways of discovery that the settings ask for, and all that they have found."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace as replace_access

from msgspec.structs import replace

from coordinator.cluster.discovery import trtllm
from coordinator.cluster.discovery.endpoint_slices import read_slices
from coordinator.cluster.discovery.etcd_workers import read_workers
from coordinator.cluster.discovery.kubeconfig import find_access
from coordinator.cluster.discovery.kubernetes import SliceWatch
from coordinator.cluster.discovery.result import DiscoveryResult, Feed
from coordinator.cluster.discovery.trtllm_store import TrtllmStore
from coordinator.cluster.etcd.client import Etcd
from coordinator.cluster.etcd.mirror import Mirror
from coordinator.cluster.last_known import LastKnown
from coordinator.net.client import open_session
from ipc.settings.cluster import ClusterSettings
from ipc.settings.coordinator import CoordinatorSettings
from ipc.workers import DECODE, PREFILL, Role, WorkerSpec


class DiscoverySources:
    """etcd's worker keys, TensorRT-LLM's registrations and Kubernetes' EndpointSlices."""

    def __init__(
        self, settings: ClusterSettings, etcd: Etcd | None, known: LastKnown, cleanup: contextlib.AsyncExitStack
    ) -> None:
        """Raises `KubeconfigError`. The caller runs the `feeds`."""
        self.on_change: Callable[[], None] = lambda: None
        self.feeds: list[Feed] = []
        self._settings = settings
        self._required: list[tuple[str, Feed]] = []
        self._registered: Mirror | None = None
        self._trtllm: Mirror | None = None
        self.trtllm_store: TrtllmStore | None = None
        self._slices: dict[Role, SliceWatch] = {}
        if etcd:
            self._registered = Mirror(etcd, f"/fleet/{settings.name}/workers/", known, self._changed)
            self._require("etcd", self._registered)
        if settings.takes_registrations:
            self.trtllm_store = TrtllmStore(known, self._changed)
            self.feeds.append(self.trtllm_store)
        elif settings.trtllm_uri:
            scheme = "https" if settings.etcd_ca_file or settings.etcd_cert_file else "http"
            trtllm_etcd = Etcd([settings.trtllm_uri.replace("etcd", scheme, 1)], settings)
            cleanup.push_async_callback(trtllm_etcd.aclose)
            self._trtllm = Mirror(trtllm_etcd, trtllm.prefix(settings), known, self._changed)
            self._require("etcd", self._trtllm)
        elif etcd:  # Watched without being asked for, so it is no outage if etcd denies access to these keys.
            self._trtllm = Mirror(etcd, trtllm.prefix(settings), known, self._changed)
            self.feeds.append(self._trtllm)
        if settings.on_kubernetes:
            self._watch_kubernetes(known, cleanup)

    def results(self, settings: CoordinatorSettings) -> tuple[dict[str, DiscoveryResult], dict[int, DiscoveryResult]]:
        """Returns the engines by source, and the workers that nodes have registered, by node."""
        key = self._settings.engine_api_key
        template = WorkerSpec(id="", dialect=settings.dialect, dp_aware=settings.dp_aware, api_key=key)
        by_node = read_workers(self._registered.entries() if self._registered else {}, template)
        by_source = {"etcd": by_node[None], "trtllm": self.trtllm_workers().result(template, self._settings)}
        pods = by_source["kubernetes"] = DiscoveryResult()
        port_name = self._settings.kubernetes_port_name
        for role, watch in self._slices.items():
            part = read_slices(watch.slices.values(), port_name, replace(template, role=role), taken=pods.states)
            pods.workers += part.workers
            pods.states |= part.states
            pods.warnings += part.warnings
        return by_source, {node: found for node, found in by_node.items() if node is not None}

    def trtllm_workers(self) -> trtllm.TrtllmWorkers:
        if self.trtllm_store:
            values = self.trtllm_store.under(trtllm.prefix(self._settings))
            return trtllm.TrtllmWorkers((key, value.encode()) for key, value in values.items())
        entries = self._trtllm.entries() if self._trtllm else {}
        return trtllm.TrtllmWorkers((key, entry.value) for key, entry in entries.items())

    def outages(self) -> dict[str, str]:
        """The systems that cannot be reached, by name, each with the cause."""
        return {name: feed.problem for name, feed in self._required if feed.problem}

    def _watch_kubernetes(self, known: LastKnown, cleanup: contextlib.AsyncExitStack) -> None:
        settings = self._settings
        access = find_access(settings.kubeconfig_file, os.environ)
        access = replace_access(access, namespace=settings.kubernetes_namespace or access.namespace)
        session = open_session(access.tls)
        cleanup.push_async_callback(session.close)
        selectors: dict[Role, str | None] = {
            "any": settings.kubernetes_selector,
            PREFILL: settings.kubernetes_prefill_selector,
            DECODE: settings.kubernetes_decode_selector,
        }
        for role, selector in selectors.items():
            if selector:
                self._slices[role] = SliceWatch(session, access, selector, known, self._changed)
                self._require("Kubernetes", self._slices[role])

    def _require(self, system: str, feed: Feed) -> None:
        self.feeds.append(feed)
        self._required.append((system, feed))

    def _changed(self) -> None:
        self.on_change()
