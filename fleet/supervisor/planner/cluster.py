"""What a fleet decides before it starts as a node of a cluster: its id, address, ports and tokenizers."""

import contextlib
import hashlib
import os
import secrets
import socket
from collections.abc import Callable, Collection
from dataclasses import replace as replace_loaded
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fleet.generator.errors import ModelError
from fleet.generator.fetch import fetch_model
from fleet.schema.settings import Settings
from fleet.schema.tree import ConfigNode
from fleet.settings.cluster import contacts
from fleet.settings.engines import fixed_ports, free_ports
from fleet.settings.load import LoadedSettings
from fleet.supervisor.errors import StartError
from ipc.addresses import host_port, is_loopback
from ipc.settings.cluster import ClusterSettings, NodeSettings
from ipc.settings.generation import LocalModel


def join_cluster(
    loaded: LoadedSettings,
    node_file: str,
    node_state: dict[str, Any],
    ports: dict[str, int],
    progress: Callable[[str], None],
) -> tuple[LoadedSettings, NodeSettings]:
    """Runs in the planner. `node_state` and `ports` gain what must stay the same through reloads."""
    settings = loaded.settings
    section = loaded.tree.find("cluster")
    cluster = settings.cluster
    membership = [cluster.is_node, cluster.name, bool(cluster.etcd), bool(cluster.coordinator_url)]
    if not node_file or node_state.setdefault("membership", membership) != membership:
        raise section.error("a running fleet cannot join, leave or change its cluster; restart it")
    if cluster.advertise or "address" not in node_state:
        node_state["address"] = _address(cluster, section)
    address = node_state["address"]
    if not (cluster.secret or is_loopback(address)):
        raise section.error(f"this node's address, {address}, is beyond loopback, so the cluster needs a secret")
    if "id" not in node_state:
        node_state["id"], node_state["token"] = _claim_id(cluster, address, Path(node_file), section, progress)
        node_state["life"] = secrets.token_hex(8)
    link_port, proxy_port = (cluster.port, cluster.port + 1) if cluster.port else _pick_ports(settings, ports)
    # Derive the KV secret with a slow hash: KV peers use a fast one, which must not expose the cluster's secret.
    kv_secret = settings.kv_transfer.secret or _derived_kv_secret(cluster)
    kv_port = settings.kv_transfer.port or (cluster.port and cluster.port + 2)
    kv_transfer = replace(settings.kv_transfer, host=address, port=kv_port, secret=kv_secret)
    node = NodeSettings(
        id=node_state["id"],
        token=node_state["token"],
        boot_id=node_state["life"],
        address=address,
        link_port=link_port,
        proxy_url=f"tcp://{host_port(address, proxy_port)}",
        state_dir=os.path.dirname(node_file),
    )
    return replace_loaded(loaded, settings=replace(settings, kv_transfer=kv_transfer)), node


def with_foreign_models(
    loaded: LoadedSettings, own: tuple[LocalModel, ...], names: Collection[str], progress: Callable[[str], None]
) -> tuple[LocalModel, ...]:
    """Adds what frontends need to reach other nodes' generators. A model that cannot be had is only a warning."""
    models = {model.name: model for model in own}
    for name in sorted(names):
        if model := models.get(name):
            models[name] = replace(model, generated=True)
            continue
        try:
            models[name] = LocalModel(name=name, directory=str(fetch_model(name, weights=False, progress=progress)))
        except ModelError as error:
            loaded.warnings.append(f"this node cannot serve another's model: {error}; name a copy in `tokenizers`")
    return tuple(models.values())


def _derived_kv_secret(cluster: ClusterSettings) -> str:
    return hashlib.scrypt((cluster.secret or "").encode(), salt=b"fleet kv transfer", n=2**14, r=8, p=1).hex()


def _pick_ports(settings: Settings, ports: dict[str, int]) -> tuple[int, int]:
    taken = {settings.port, settings.coordinator_port, *ports.values()}
    free = free_ports(taken.union(*map(fixed_ports, settings.engines)))
    for name in ("/link", "/proxy"):
        ports[name] = ports.get(name) or next(free)
    return ports["/link"], ports["/proxy"]


def _claim_id(
    cluster: ClusterSettings, address: str, path: Path, section: ConfigNode, progress: Callable[[str], None]
) -> tuple[int, str]:
    """Raises `SettingsError`, or `StartError` while nobody answers."""
    # Imported late, so that one machine loads neither aiohttp nor cryptography.
    from coordinator.cluster.node_id import NodeIdError, claim_node_id

    try:
        return claim_node_id(cluster, address, path, progress)
    except NodeIdError as error:
        if not error.permanent:
            raise StartError(str(error)) from None
        raise section.find("etcd" if cluster.etcd else "coordinator_url").error(str(error)) from None
    except OSError as error:
        raise section.error(f"cannot keep this node's id in {path}: {error.strerror}") from None


def _address(cluster: ClusterSettings, section: ConfigNode) -> str:
    if cluster.advertise:
        try:
            family, address = _resolve(cluster.advertise, 0)
            with socket.socket(family) as probe:
                probe.bind(address)
        except (OSError, UnicodeError):
            raise section.find("advertise").error(f"{cluster.advertise} is not an address of this machine") from None
        return str(address[0])
    remote = [contact for contact in contacts(cluster) if not is_loopback(contact.host)]
    for contact in remote:
        # Connecting a datagram socket sends nothing; it only asks the kernel for the route.
        with contextlib.suppress(OSError):
            family, address = _resolve(contact.host, contact.port)
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    if remote:
        raise StartError(f"{remote[0].host} does not resolve or has no route; check it, or set --advertise")
    return "127.0.0.1"


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
    return family, address
