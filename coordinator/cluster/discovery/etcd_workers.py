"""The values of `/fleet/<cluster>/workers/<id>`, which nodes and outside programs write. No I/O."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import asdict, replace

from coordinator.cluster.discovery.result import DiscoveryResult
from coordinator.cluster.etcd.client import KeyValue
from coordinator.workers.declaration import ROLE_ALIASES, WorkerDeclaration
from ipc.addresses import Address, parse_addresses
from ipc.child import ProcessState
from ipc.workers import Role, WorkerKind, WorkerSpec

_ID = re.compile(r"[!-~]{1,200}")  # It goes into a header.
_MAX_VALUE_BYTES = 2**16


class Registration(WorkerDeclaration, kw_only=True, omit_defaults=True):
    """One value. It names no API key, since etcd is not private, and no file, since its writers are not trusted."""

    state: ProcessState = "ready"
    # Only nodes write these.
    node: int | None = None
    kind: WorkerKind = "http"
    spawn_serial: Annotated[int, Meta(ge=0, le=2**63 - 1)] = msgspec.field(default=0, name="generation")
    kv_endpoint: str = ""


def encode(worker: WorkerSpec, state: ProcessState, node: int) -> bytes:
    fields = {name: value for name, value in asdict(worker).items() if name in Registration.__struct_fields__}
    return msgspec.json.encode(Registration(**fields, state=state, node=node))


def read_workers(entries: Mapping[str, KeyValue], template: WorkerSpec) -> dict[int | None, DiscoveryResult]:
    """By the node that runs them; under None, those that others registered."""
    by_node: dict[int | None, DiscoveryResult] = {None: DiscoveryResult()}
    addresses: set[tuple[Address, Role]] = set()
    # The newest key of an address wins. An older one is a predecessor's, whose lease has yet to run out.
    for name, entry in sorted(entries.items(), key=lambda item: -item[1].create_revision):
        try:
            value, workers = _read(name, entry.value, template)
        except (ValueError, RecursionError) as error:
            by_node[None].warnings.append(f"the worker {name[:200]!r} in etcd is ignored: {str(error)[:200]}")
            continue
        found = by_node.setdefault(value.node, DiscoveryResult())
        for worker in workers:
            address = Address(worker.url, worker.dp_rank).identity, worker.role
            if value.node is not None or address not in addresses:
                addresses.add(address)
                found.workers.append(worker)
                found.states[worker.id] = value.state
    for found in by_node.values():
        found.workers.sort(key=lambda worker: worker.id)
    return by_node


def _read(name: str, text: bytes, template: WorkerSpec) -> tuple[Registration, list[WorkerSpec]]:
    if not _ID.fullmatch(name):
        raise ValueError("an id is up to 200 printable ASCII characters, with no space")
    if len(text) > _MAX_VALUE_BYTES:
        raise ValueError(f"its value is over {_MAX_VALUE_BYTES} bytes")
    plain = msgspec.json.decode(text, type=dict[str, Any])
    if not name.startswith(f"node-{plain.get('node')}/"):  # Another writer's `node` or `kind` means something else.
        plain = {key: item for key, item in plain.items() if key not in ("node", "kind", "generation", "kv_endpoint")}
    value = msgspec.convert(plain, Registration)
    fields = {key: item for key, item in asdict(value).items() if item is not None and key not in ("node", "state")}
    fields |= {"id": name, "role": ROLE_ALIASES.get(value.role, value.role), "supervised": value.node is not None}
    worker = replace(template, **fields)
    if value.kind == "generator":
        return value, [worker]
    addresses = parse_addresses(value.url)
    return value, [
        replace(worker, id=name if len(addresses) == 1 else f"{name}/{one.name}", url=one.url, dp_rank=one.dp_rank)
        for one in addresses
    ]
