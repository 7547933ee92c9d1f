"""What a way of discovery gives the coordinator."""

import asyncio
from dataclasses import dataclass, field
from typing import Protocol

from ipc.child import ProcessState
from ipc.workers import WorkerSpec


@dataclass
class DiscoveryResult:
    workers: list[WorkerSpec] = field(default_factory=list)
    states: dict[str, ProcessState] = field(default_factory=dict)  # "ready" where a worker has none
    warnings: list[str] = field(default_factory=list)  # about the entries that were passed over


class Feed(Protocol):
    """Follows something outside, and keeps what it last saw while that is away."""

    problem: str  # empty while it is up to date
    tried: asyncio.Event  # set once the first attempt has ended, either way

    async def run(self) -> None: ...
