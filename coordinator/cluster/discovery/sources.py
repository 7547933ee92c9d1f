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
from coordinator.cluster.http import open_session
from coordinator.cluster.last_known import LastKnown
from ipc.settings.cluster import ClusterSettings
from ipc.settings.coordinator import CoordinatorSettings
from ipc.workers import Role, WorkerSpec


class DiscoverySources:
    def __init__(
        self, settings: ClusterSettings, etcd: Etcd | None, known: LastKnown, cleanup: contextlib.AsyncExitStack
    ) -> None:
        """Raises `KubeconfigError`. The caller runs the `feeds`."""
        self.on_change: Callable[[], None] = lambda: None
        self.feeds: list[Feed] = []
        self._settings = settings
        self._required: list[tuple[str, Feed]] = []
        self._registered = self._trtllm = self.registrations = None
        self._slices: dict[Role, SliceWatch] = {}
        if etcd:
            self._registered = Mirror(etcd, f"/fleet/{settings.name}/workers/", known, self._changed)
            self._add("etcd", self._registered)
        if settings.takes_registrations:
            self.registrations = TrtllmStore(known, self._changed)
            self.feeds.append(self.registrations)
        elif settings.trtllm_uri:
            scheme = "https" if settings.etcd_ca_file or settings.etcd_cert_file else "http"
            theirs = Etcd([settings.trtllm_uri.replace("etcd", scheme, 1)], settings)
            cleanup.push_async_callback(theirs.aclose)
            self._trtllm = Mirror(theirs, trtllm.prefix(settings), known, self._changed)
            self._add("etcd", self._trtllm)
        elif etcd:  # Nobody asked for these, so it is no fault if etcd's roles keep us from them.
            self._trtllm = Mirror(etcd, trtllm.prefix(settings), known, self._changed)
            self.feeds.append(self._trtllm)
        if settings.on_kubernetes:
            self._watch_kubernetes(known, cleanup)

    def found(self, settings: CoordinatorSettings) -> tuple[dict[str, DiscoveryResult], dict[int, DiscoveryResult]]:
        """By source; and, by node, the workers that nodes have registered."""
        key = self._settings.engine_api_key
        template = WorkerSpec(id="", dialect=settings.dialect, dp_aware=settings.dp_aware, api_key=key)
        by_node = read_workers(self._registered.entries() if self._registered else {}, template)
        by_source = {"etcd": by_node[None], "trtllm": self.trtllm_records().found(template, self._settings)}
        pods = by_source["kubernetes"] = DiscoveryResult()
        for role, watch in self._slices.items():
            part = read_slices(watch.slices.values(), self._settings.kubernetes_port_name, replace(template, role=role))
            pods.workers += part.workers
            pods.states |= part.states
            pods.warnings += part.warnings
        return by_source, {node: found for node, found in by_node.items() if node is not None}

    def trtllm_records(self) -> trtllm.TrtllmWorkers:
        if self.registrations:
            values = self.registrations.under(trtllm.prefix(self._settings))
            return trtllm.TrtllmWorkers((key, value.encode()) for key, value in values.items())
        entries = self._trtllm.entries() if self._trtllm else {}
        return trtllm.TrtllmWorkers((key, entry.value) for key, entry in entries.items())

    def problems(self) -> dict[str, str]:
        """Why a system's word may be out of date, by its name."""
        return {name: feed.problem for name, feed in self._required if feed.problem}

    def _watch_kubernetes(self, known: LastKnown, cleanup: contextlib.AsyncExitStack) -> None:
        settings = self._settings
        access = find_access(settings.kubeconfig_file, os.environ)
        access = replace_access(access, namespace=settings.kubernetes_namespace or access.namespace)
        session = open_session(access.tls)
        cleanup.push_async_callback(session.close)
        selectors: dict[Role, str | None] = {
            "any": settings.kubernetes_selector,
            "context": settings.kubernetes_prefill_selector,
            "generation": settings.kubernetes_decode_selector,
        }
        for role, selector in selectors.items():
            if selector:
                self._slices[role] = SliceWatch(session, access, selector, known, self._changed)
                self._add("Kubernetes", self._slices[role])

    def _add(self, system: str, feed: Feed) -> None:
        self.feeds.append(feed)
        self._required.append((system, feed))

    def _changed(self) -> None:
        self.on_change()
