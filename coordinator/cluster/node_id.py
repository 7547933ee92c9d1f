"""Gets a node its id, and saves it so that the node can start while etcd or the fleet that it joined is away.

The supervisor calls this before it starts any child. It imports nothing else of `coordinator.cluster`.
"""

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
from coordinator.cluster.nodes.channel import JoinError, dial
from coordinator.cluster.nodes.claims import Claim, ClaimError, EtcdClaims, acquire
from coordinator.cluster.nodes.election_order import read_order
from coordinator.cluster.nodes.messages import IdRequest
from coordinator.cluster.nodes.tls import contexts
from ipc.addresses import Endpoint
from ipc.settings.cluster import ClusterSettings
from ipc.state_file import StateFile, StateFileError

_VERSION = 1
_FIRST_JOIN_SECONDS = 20
_RETRY_SECONDS = 0.5


class NodeIdError(Exception):
    """No id could be claimed. `permanent`: trying again will not help until the operator changes something."""

    def __init__(self, message: str, permanent: bool) -> None:
        super().__init__(message)
        self.permanent = permanent


class _SavedClaim(Struct, frozen=True):
    version: int
    owner: str  # a fingerprint, so that another machine, directory or cluster ignores a copy of the file
    token: str
    node: int | None = None


def claim_node_id(
    cluster: ClusterSettings, address: str, path: Path, progress: Callable[[str], None]
) -> tuple[int, str]:
    """Returns the id and the token that holds it. Raises `NodeIdError`, or `OSError` if `path` cannot be written."""
    if not (cluster.etcd or cluster.coordinator_url):
        return 0, "host"
    try:
        saved = asyncio.run(_claim(cluster, address, path, progress))
    except StateFileError as error:
        raise NodeIdError(f"cannot use {path}: {error}; remove it to take a new node id", True) from None
    except ClaimError as error:
        raise NodeIdError(f"cannot claim a node id: {error}", True) from None
    except (EtcdError, JoinError) as error:
        source = "etcd at" if cluster.etcd else f"{Endpoint.of(str(cluster.coordinator_url)).authority}:"
        raise NodeIdError(f"cannot claim a node id from {source} {error}", _is_permanent(error)) from None
    assert saved.node is not None
    return saved.node, saved.token


async def _claim(cluster: ClusterSettings, address: str, path: Path, progress: Callable[[str], None]) -> _SavedClaim:
    file = StateFile(path, _SavedClaim, version=_VERSION, durable=True)
    owner = _fingerprint(cluster, path)

    def new_claim() -> _SavedClaim:
        claim = _SavedClaim(_VERSION, owner, secrets.token_hex(16))
        file.write(claim)
        return claim

    saved = file.read() or new_claim()
    if saved.owner != owner:
        progress(f"{path} was made for another machine, directory or cluster, so this node takes a new id")
        saved = new_claim()
    deadline = time.monotonic() + _FIRST_JOIN_SECONDS
    waiting = False
    while True:
        try:
            if cluster.etcd and saved.node is not None and await _clone_is_running(cluster, saved.node, address):
                progress(f"a clone of this machine is running as node {saved.node}, so this one takes a new id")
                saved = new_claim()
            node = await _request_id(cluster, Claim(saved.token, socket.gethostname()), saved.node)
            if node != saved.node:
                saved = replace(saved, node=node)
                file.write(saved)
            return saved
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


def _is_permanent(error: EtcdError | JoinError) -> bool:
    return error.permanent if isinstance(error, JoinError) else isinstance(error, DeniedError)


async def _request_id(cluster: ClusterSettings, claim: Claim, wanted: int | None) -> int:
    if cluster.coordinator_url:
        tls, _ = contexts(cluster.name, cluster.secret or "")
        channel, welcome = await dial(cluster.coordinator_url, tls, IdRequest(claim, wanted))
        channel.disconnect()
        return welcome.node
    async with contextlib.aclosing(Etcd(cluster.etcd, cluster)) as etcd:
        return await acquire(EtcdClaims(etcd, cluster.name), claim, wanted)


async def _clone_is_running(cluster: ClusterSettings, node: int, address: str) -> bool:
    """Whether our id stays in use at another address for longer than our own last lease can have lasted."""
    deadline = time.monotonic() + cluster.lease_seconds + 2
    async with contextlib.aclosing(Etcd(cluster.etcd, cluster)) as etcd:
        while time.monotonic() < deadline:
            _, entries = await etcd.list(f"/fleet/{cluster.name}/coordinators/")
            if all(peer.node != node or Endpoint.of(peer.url).host == address for peer in read_order(entries)):
                return False
            await asyncio.sleep(_RETRY_SECONDS)
    return True


def _fingerprint(cluster: ClusterSettings, path: Path) -> str:
    machine = Path("/etc/machine-id")
    facts = (
        (cluster.name, bool(cluster.etcd)),
        (socket.gethostname(), machine.read_text() if machine.exists() else ""),
        # The lock's inode tells a copy from the original even where both are mounted at one path.
        (str(path.resolve()), path.with_suffix(".lock").stat().st_ino),
    )
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:32]
