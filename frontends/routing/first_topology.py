"""A frontend cannot route, or even check an added key, until it has had a topology from the coordinator."""

import asyncio
import contextlib

from frontends.routing.coordinator_client import CoordinatorClient
from ipc.child import Child, Progress
from ipc.link import SILENCE_SECONDS
from ipc.rundir import COORDINATOR_SOCKET, TOPOLOGY_FILE
from ipc.settings.frontend import FrontendSettings
from ipc.state_file import StateFile, StateFileError
from ipc.workers import Topology


async def wait_for_topology(client: CoordinatorClient, child: Child[FrontendSettings]) -> None:
    """Takes the one that the coordinator last saved, if it does not answer. The supervisor bounds the wait."""
    learnt = asyncio.Event()
    client.on_topology.append(learnt.set)
    saved = StateFile(child.run_dir.path / TOPOLOGY_FILE, Topology)
    has_reported = False
    while not await _is_set_soon(learnt):
        with contextlib.suppress(StateFileError):
            if topology := saved.read():
                client.learn(topology)
        if not (learnt.is_set() or has_reported):
            has_reported = True  # Only once, because each report restarts the supervisor's time-out.
            child.send(Progress(f"waiting for the coordinator at {child.run_dir.path / COORDINATOR_SOCKET}"))


async def _is_set_soon(event: asyncio.Event) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), SILENCE_SECONDS)
    return event.is_set()
