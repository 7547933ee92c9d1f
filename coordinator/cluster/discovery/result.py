"""What a way of discovery gives the coordinator."""

import asyncio
from dataclasses import dataclass, field
from typing import Protocol

from ipc.child import ProcessState
from ipc.workers import WorkerSpec


@dataclass
class DiscoveryResult:
    """The workers that one source has found."""

    workers: list[WorkerSpec] = field(default_factory=list)
    states: dict[str, ProcessState] = field(default_factory=dict)  # "ready" where a worker has none
    warnings: list[str] = field(default_factory=list)  # about the entries that were passed over


class Feed(Protocol):
    """Watches an outside system, and keeps what it last saw while that system is away."""

    problem: str  # empty while it is up to date
    tried: asyncio.Event  # set once the first attempt has ended, either way

    async def run(self) -> None: ...


def outage_warning(system: str, cause: str) -> str:
    return f"{system} is unavailable ({cause}); serving on what was last known"
