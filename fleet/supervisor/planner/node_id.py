"""Gets a node its id, and remembers it so that the node can start while the keeper of the claims is away."""

import asyncio
import contextlib
import hashlib
import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from coordinator.cluster.etcd.client import DeniedError, Etcd, EtcdError
from coordinator.cluster.nodes.channel import JoinError, call
from coordinator.cluster.nodes.claims import Claim, ClaimError, EtcdClaims, acquire, write_durably
from coordinator.cluster.nodes.election_order import read_order
from coordinator.cluster.nodes.messages import IdRequest
from coordinator.cluster.nodes.tls import contexts
from fleet.schema.tree import ConfigNode
from fleet.supervisor.errors import StartError
from ipc.addresses import Endpoint
from ipc.settings.cluster import ClusterSettings

_VERSION = 1
_FIRST_JOIN_SECONDS = 20
_RETRY_SECONDS = 0.5


class _NodeFile(Struct, frozen=True):
    version: int
    owner: str  # A copy of this file is worth nothing to another machine, directory or cluster.
    token: str
    node: int | None = None


def claim_id(
    cluster: ClusterSettings, address: str, path: Path, peer: ConfigNode, progress: Callable[[str], None]
) -> tuple[int, str]:
    """The id and the token that holds it. Raises `SettingsError`, or `StartError` while nobody answers."""
    if not (cluster.etcd or cluster.coordinator_url):
        return 0, "host"
    try:
        saved = asyncio.run(_claim(cluster, address, path, progress))
    except (EtcdError, JoinError, ClaimError) as error:
        where = "etcd at" if cluster.etcd else f"{Endpoint.of(str(cluster.coordinator_url)).authority}:"
        message = f"cannot claim a node id{':' if isinstance(error, ClaimError) else f' from {where}'} {error}"
        if not _is_permanent(error):
            raise StartError(message) from None
        raise peer.find("etcd" if cluster.etcd else "coordinator_url").error(message) from None
    except OSError as error:
        raise peer.error(f"cannot keep this node's id in {path}: {error.strerror}") from None
    assert saved.node is not None
    return saved.node, saved.token


async def _claim(cluster: ClusterSettings, address: str, path: Path, progress: Callable[[str], None]) -> _NodeFile:
    owner, deadline, waiting = _owner(cluster, path), time.monotonic() + _FIRST_JOIN_SECONDS, False
    saved = _recall(path)
    if saved is None or saved.owner != owner:
        if saved:
            progress(f"{path} was made for another machine, directory or cluster, so this node takes a new id")
        saved = _remember(path, _NodeFile(_VERSION, owner, secrets.token_hex(16)))
    while True:
        try:
            if cluster.etcd and saved.node is not None and await _has_clone(cluster, saved.node, address):
                progress(f"a clone of this machine is running as node {saved.node}, so this one takes a new id")
                saved = _remember(path, _NodeFile(_VERSION, owner, secrets.token_hex(16)))
            node = await _ask(cluster, Claim(saved.token, socket.gethostname()), saved.node)
            return _remember(path, replace(saved, node=node)) if node != saved.node else saved
        except (EtcdError, JoinError) as error:
            if _is_permanent(error):
                raise
            if saved.node is not None:
                progress(f"starting as node {saved.node}, as before, though the claim cannot be checked: {error}")
                return saved
            if time.monotonic() > deadline:
                raise
            if not waiting:
                progress(f"waiting up to {_FIRST_JOIN_SECONDS} s to claim a node id: {error}")
            waiting = True
        await asyncio.sleep(_RETRY_SECONDS)


def _is_permanent(error: Exception) -> bool:
    return isinstance(error, DeniedError | ClaimError) or (isinstance(error, JoinError) and error.permanent)


async def _ask(cluster: ClusterSettings, claim: Claim, wanted: int | None) -> int:
    if cluster.coordinator_url:
        tls, _ = contexts(cluster.name, cluster.secret or "")
        channel, welcome = await call(cluster.coordinator_url, tls, IdRequest(claim, wanted))
        channel.close()
        return welcome.node
    async with contextlib.aclosing(Etcd(cluster.etcd, cluster)) as etcd:
        return await acquire(EtcdClaims(etcd, cluster.name), claim, wanted)


async def _has_clone(cluster: ClusterSettings, node: int, address: str) -> bool:
    """Whether our id is in use at another address for longer than our own last lease can have lasted."""
    deadline = time.monotonic() + cluster.lease_seconds + 2
    async with contextlib.aclosing(Etcd(cluster.etcd, cluster)) as etcd:
        while time.monotonic() < deadline:
            plan_request = read_order((await etcd.list(f"/fleet/{cluster.name}/coordinators/"))[1])
            if all(peer.node != node or Endpoint.of(peer.url).host == address for peer in plan_request):
                return False
            await asyncio.sleep(_RETRY_SECONDS)
    return True


def _owner(cluster: ClusterSettings, path: Path) -> str:
    machine = Path("/etc/machine-id")
    facts = (
        (cluster.name, bool(cluster.etcd)),
        (socket.gethostname(), machine.read_text() if machine.exists() else ""),
        # The lock's inode tells a copy from the original even where both are mounted at one path.
        (str(path.resolve()), path.with_suffix(".lock").stat().st_ino),
    )
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:32]


def _recall(path: Path) -> _NodeFile | None:
    try:
        saved = msgspec.json.decode(path.read_bytes(), type=_NodeFile)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ClaimError(f"{path} is damaged ({error}); remove it to take a new id") from None
    if saved.version != _VERSION:
        raise ClaimError(f"{path} has format {saved.version}, and this release reads {_VERSION}")
    return saved


def _remember(path: Path, saved: _NodeFile) -> _NodeFile:
    write_durably(path, msgspec.json.encode(saved))
    return saved
