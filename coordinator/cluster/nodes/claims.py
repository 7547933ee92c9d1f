"""Claims on node ids. A claim has no lease: it lasts until an operator releases it."""

from pathlib import Path
from typing import Protocol

import msgspec
from msgspec import Struct

from coordinator.cluster.etcd.client import Etcd, absent, delete, put
from ipc.snowflake import NODE_IDS
from ipc.state_file import StateFile, StateFileError

_VERSION = 1


class ClaimError(Exception):
    """The message is for the operator."""


class Claim(Struct, frozen=True):
    token: str = ""
    host: str = ""  # for people to tell the nodes apart


class Claims(Protocol):
    """Where a cluster keeps its claims."""

    async def all(self) -> dict[int, Claim]: ...

    async def take(self, node: int, claim: Claim) -> bool:
        """False when the id is claimed already."""

    async def release(self, node: int) -> None: ...


def node_name(node: int) -> str:
    return f"node-{node}"


async def acquire(claims: Claims, claim: Claim, wanted: int | None) -> int:
    """The id that the claim's token holds; else `wanted`, if it is free; else the lowest free one."""
    for _ in range(NODE_IDS + 1):
        taken = await claims.all()
        for node, other in taken.items():
            if other.token == claim.token:
                return node
        free = [node for node in range(NODE_IDS) if node not in taken]
        if not free:
            break
        node = wanted if wanted in free else free[0]
        if await claims.take(node, claim):
            return node
    raise ClaimError(f"all {NODE_IDS} node ids are claimed; free those of retired nodes with `fleetctl nodes release`")


async def holds(claims: Claims, node: int, claim: Claim) -> bool:
    """Whether the claim holds the id. It is made again if its record has been lost."""
    return await claims.take(node, claim) or (await claims.all()).get(node, Claim()).token == claim.token


class EtcdClaims:
    """Claims as the keys `/fleet/<cluster>/nodes/<id>`."""

    def __init__(self, etcd: Etcd, cluster: str) -> None:
        self._etcd = etcd
        self._folder = f"/fleet/{cluster}/nodes/"

    async def all(self) -> dict[int, Claim]:
        found = {}
        for entry in (await self._etcd.list(self._folder))[1]:
            name = entry.key[len(self._folder) :]
            if name.isdigit() and len(name) <= 3:
                try:
                    found[int(name)] = msgspec.json.decode(entry.value, type=Claim)
                except (ValueError, RecursionError):
                    found[int(name)] = Claim()  # An unreadable claim still takes its id.
        return found

    async def take(self, node: int, claim: Claim) -> bool:
        key = f"{self._folder}{node}"
        return await self._etcd.transact([put(key, msgspec.json.encode(claim))], only_if=[absent(key)])

    async def release(self, node: int) -> None:
        await self._etcd.transact([delete(f"{self._folder}{node}")])


class _File(Struct):
    version: int
    claims: dict[int, Claim]


class FileClaims:
    """With no etcd, the fleet that the others join keeps the claims. It is node 0 itself."""

    def __init__(self, state_dir: str, own: Claim) -> None:
        self._file = StateFile(Path(state_dir, "claims.json"), _File, version=_VERSION, durable=True)
        self._own = own

    async def all(self) -> dict[int, Claim]:
        return self._read()

    async def take(self, node: int, claim: Claim) -> bool:
        claims = self._read()
        if node in claims:
            return False
        self._write(claims | {node: claim})
        return True

    async def release(self, node: int) -> None:
        self._write({other: claim for other, claim in self._read().items() if other != node})

    def _read(self) -> dict[int, Claim]:
        try:
            saved = self._file.read()
        except StateFileError as error:
            raise ClaimError(f"cannot read the node ids in {self._file.path}: {error}") from None
        return (saved.claims if saved else {}) | {0: self._own}

    def _write(self, claims: dict[int, Claim]) -> None:
        try:
            self._file.write(_File(_VERSION, claims))
        except OSError as error:
            raise ClaimError(f"cannot write {self._file.path}: {error.strerror}") from None
