"""The engines that EndpointSlices name. No I/O."""

import zlib
from collections.abc import Collection, Iterable

from msgspec import Struct, field
from msgspec.structs import replace

from coordinator.cluster.discovery.result import DiscoveryResult
from ipc.addresses import Address, host_port
from ipc.child import ProcessState
from ipc.workers import WorkerSpec


class Metadata(Struct, rename="camel"):
    name: str = ""
    uid: str = ""
    resource_version: str = ""


class _Conditions(Struct):
    ready: bool | None = None  # Unknown counts as ready.
    terminating: bool | None = None


class _Endpoint(Struct, rename="camel"):
    addresses: list[str] = []
    conditions: _Conditions = field(default_factory=_Conditions)
    target_ref: Metadata | None = None


class _Port(Struct, rename="camel"):
    name: str | None = None
    port: int | None = None
    app_protocol: str | None = None


class EndpointSlice(Struct, rename="camel"):
    metadata: Metadata = field(default_factory=Metadata)
    address_type: str = ""
    endpoints: list[_Endpoint] | None = None
    ports: list[_Port] | None = None


def read_slices(
    slices: Iterable[EndpointSlice], port_name: str, template: WorkerSpec, taken: Collection[str] = ()
) -> DiscoveryResult:
    """One worker for each pod and port. The first has the pod's name, unless it is `taken`; others add their port."""
    found = DiscoveryResult()
    workers: dict[tuple[str, int], WorkerSpec] = {}
    # A pod can be in two slices: those of a dual-stack Service, or while it moves. Prefer its IPv4 address.
    for one in sorted(slices, key=lambda one: (one.address_type != "IPv4", one.metadata.name)):
        ports = one.ports or []
        port = ports[0] if len(ports) == 1 else next((port for port in ports if port.name == port_name), None)
        if port is None or port.port is None:
            if one.endpoints:
                found.warnings.append(
                    f"the EndpointSlice {one.metadata.name} has no port named {port_name}; "
                    "set cluster.kubernetes_port_name"
                )
            continue
        scheme = "https" if port.app_protocol == "https" else "http"
        for endpoint in (endpoint for endpoint in one.endpoints or () if endpoint.addresses):
            url = f"{scheme}://{host_port(endpoint.addresses[0], port.port)}"
            pod = endpoint.target_ref or Metadata()
            name = pod.name or Address(url).name
            state = _state(endpoint.conditions)
            if known := workers.get((name, port.port)):
                if state == "draining" and known.url == url:
                    found.states[known.id] = state
                continue
            worker_id = f"{name}:{port.port}" if name in found.states or name in taken else name
            workers[name, port.port] = replace(
                template, id=worker_id, url=url, spawn_serial=zlib.crc32(pod.uid.encode())
            )
            found.states[worker_id] = state
    found.workers = list(workers.values())
    return found


def _state(conditions: _Conditions) -> ProcessState:
    return "draining" if conditions.terminating else "starting" if conditions.ready is False else "ready"
