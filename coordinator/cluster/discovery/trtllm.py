"""The records that TensorRT-LLM's workers write about themselves, in etcd or over HTTP. No I/O."""

import zlib
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from coordinator.cluster.discovery.result import DiscoveryResult
from ipc.addresses import Address, host_port, parse_addresses
from ipc.settings.cluster import ClusterSettings
from ipc.workers import DECODE, PREFILL, Role, WorkerSpec

_ROLES: dict[int, Role] = {0: PREFILL, 1: DECODE}  # Its other roles take no completions.


class TrtllmWorker(Struct, frozen=True):
    worker_id: str
    host: str
    port: int
    role: int


def prefix(settings: ClusterSettings) -> str:
    return f"/trtllm-disagg/{settings.name if settings.trtllm_name is None else settings.trtllm_name}/workers/"


class TrtllmWorkers:
    """The registered workers, one for each address."""

    def __init__(self, values: Iterable[tuple[str, bytes]]) -> None:
        """`values` are the keys and their values, the oldest first."""
        self._records: dict[Address, TrtllmWorker] = {}
        self._entry_warnings: list[str] = []
        for key, value in values:
            try:
                record = msgspec.json.decode(value, type=TrtllmWorker)
                (address,) = parse_addresses(host_port(record.host.strip("[]"), record.port))
            except (ValueError, RecursionError) as error:
                self._entry_warnings.append(f"the TensorRT-LLM worker {key[:200]!r} is ignored: {str(error)[:200]}")
            else:
                # The newest key of an address wins: a restarted worker has a new key before its old one expires.
                self._records[address] = record

    def result(self, template: WorkerSpec, settings: ClusterSettings) -> DiscoveryResult:
        template = replace(
            template,
            engine="trtllm",
            dialect="trtllm",
            schedule_style=settings.trtllm_schedule_style,
            internal_auth_key=settings.trtllm_auth_key,
        )
        workers = [
            replace(template, id=at.name, url=at.url, role=role, spawn_serial=zlib.crc32(record.worker_id.encode()))
            for at, record in self._records.items()
            if (role := _ROLES.get(record.role))
        ]
        return DiscoveryResult(workers, warnings=self._entry_warnings)

    def of_role(self, role: Role) -> list[dict[str, Any]]:
        return [asdict(record) for record in self._records.values() if _ROLES.get(record.role) == role]
