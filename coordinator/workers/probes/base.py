"""The probe of an unknown engine, which the others refine, and the questions that all probes ask."""

import time
from typing import Any, TypeVar

import msgspec

from coordinator.workers.client import EngineClient, ProbeError, is_final
from coordinator.workers.probes.load import LOAD_TIMEOUT, EngineLoad
from coordinator.workers.upstream_host import EngineDescription
from ipc.addresses import Endpoint, host_port
from ipc.engines import PROFILES
from ipc.workers import EngineFacts

# Each rank becomes a worker, so their number is bounded.
MAX_RANKS = 1024
INSPECTION_TIMEOUT = 5.0

T = TypeVar("T")


class Inspection:
    """One round of questions to an engine. Each route is asked at most once."""

    def __init__(self, client: EngineClient, with_events: bool) -> None:
        self.client = client
        self.spec = client.spec
        self.with_events = with_events  # Its cache events are wanted.
        self.host = Endpoint.of(client.spec.url).host
        self.complete = True  # False once a route has given no clear answer.
        self._answers: dict[str, dict[str, Any]] = {}

    async def ask(self, path: str) -> dict[str, Any]:
        """The JSON object at `path`; empty if there is none."""
        if path not in self._answers:
            try:
                # After one unclear answer, skip the other questions until the next round, so that the worker can serve.
                self._answers[path] = await self.client.get_map(path, INSPECTION_TIMEOUT) if self.complete else {}
            except ProbeError:
                # A worker with a role or with ranks cannot be used until its engine is known.
                if self.spec.role != "any" or self.spec.dp_aware or self.spec.dp_rank is not None:
                    raise
                self._answers[path] = {}
                self.complete = False
        return self._answers[path]

    async def server_info(self) -> dict[str, Any]:
        return await self.ask("/server_info") or await self.ask("/get_server_info")

    def tcp_endpoint(self, bound_host: str, port: int) -> str:
        """The address that we dial for one that the engine binds."""
        bound_host = bound_host.strip("[]")
        return f"tcp://{host_port(self.host if bound_host in ('*', '0.0.0.0', '::') else bound_host, port)}"


class EngineProbe:
    """What the coordinator knows of one engine's routes."""

    name = "other"  # a key of `ipc.engines.PROFILES`
    server_info_keys: frozenset[str] = frozenset()  # Any of them in `/server_info` identifies the engine.
    owned_by = ""  # in its `/v1/models` entries

    async def recognizes(self, inspection: Inspection) -> bool:
        """Asked only when neither sign above has identified any engine."""
        return False

    async def describe(self, inspection: Inspection) -> EngineDescription:
        return EngineDescription(facts=EngineFacts())

    async def probe(self, client: EngineClient, timeout: float) -> None:
        """Raises `ProbeError` unless the server answers with a status below 500."""
        configured = client.spec.health_path
        path, status, _ = await client.get_first(
            [configured] if configured else PROFILES[self.name].probe_paths, timeout
        )
        if status >= 500:
            raise self.probe_error(path, status)

    def probe_error(self, path: str, status: int) -> ProbeError:
        return ProbeError(f"GET {path} answered {status}")

    async def check_deeply(self, client: EngineClient, timeout: float, suspect: bool) -> None:
        """Raises `ProbeError` if the engine's scheduler does not run. An engine with no such route passes."""
        profile = PROFILES[self.name]
        paths = profile.deep_check_paths if suspect or profile.idle_check_paths is None else profile.idle_check_paths
        if paths:
            started = time.monotonic()
            path, status, body = await client.get_first(paths, timeout)
            self.read_deep_check(path, status, body, time.monotonic() - started)

    def read_deep_check(self, path: str, status: int, body: bytes, seconds: float) -> None:
        if status >= 500 and not is_final(status):
            raise ProbeError(f"GET {path} answered {status}")

    async def read_load(self, client: EngineClient) -> list[EngineLoad]:
        """In the order of the engine's DP ranks; empty if it reports no load. Raises `ProbeError`."""
        return []


async def get_load_report(client: EngineClient, path: str) -> bytes:
    """Empty if the engine has no such route."""
    status, body = await client.get(path, LOAD_TIMEOUT)
    if not is_final(status):
        raise ProbeError(f"GET {path} answered {status}")
    return body if status == 200 else b""


def decode_or(body: bytes, value_type: type[T], default: T) -> T:
    try:
        return msgspec.json.decode(body, type=value_type)
    except (ValueError, RecursionError):
        return default


def as_text(value: object) -> str:
    """An engine's value if it is short printable text, else empty."""
    return value[:200] if isinstance(value, str) and value.isprintable() else ""


def as_count(value: object) -> int:
    """An engine's value if it is a positive integer of a sane size, else 0."""
    return value if type(value) is int and 0 < value < 2**31 else 0
