"""Builds the coordinator of a fleet that has cluster settings."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import aiohttp
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from coordinator.cluster.discovery.kubeconfig import KubeconfigError
from coordinator.cluster.discovery.result import Feed
from coordinator.cluster.discovery.service import Discovery
from coordinator.cluster.discovery.sources import DiscoverySources
from coordinator.cluster.etcd.client import Etcd
from coordinator.cluster.last_known import LastKnown
from coordinator.core.coordinator import Coordinator, WorkerNaming
from coordinator.net.server import json_reply
from coordinator.server.app import create_app
from ipc.addresses import host_port
from ipc.child import Child, ProcessTable
from ipc.child_output import finish_output
from ipc.rundir import DISCOVERY_FILE
from ipc.settings.coordinator import CoordinatorSettings

# How long to wait for etcd, Kubernetes or the leader. It is short, since frontends route alone until we serve.
_FIRST_ANSWER_SECONDS = 0.75

log = logging.getLogger(__name__)


async def start(
    child: Child[CoordinatorSettings],
    table: ProcessTable,
    session: aiohttp.ClientSession,
    cleanup: contextlib.AsyncExitStack,
) -> tuple[Coordinator, ASGIApp]:
    settings = child.settings.cluster
    node_settings = child.settings.node
    if node_settings:  # A node keeps this file through a restart, so that it can start while etcd is down.
        known = LastKnown(Path(node_settings.state_dir, f"known-{node_settings.id}.msgpack"))
    else:
        known = LastKnown(child.run_dir.path / DISCOVERY_FILE)
    cleanup.callback(known.flush)
    try:
        etcd = Etcd(settings.etcd, settings) if settings.etcd else None
        if etcd:
            cleanup.push_async_callback(etcd.aclose)
        sources = DiscoverySources(settings, etcd, known, cleanup)
    except (KubeconfigError, OSError) as error:
        child.cannot_boot(str(error))
    if not node_settings:
        await _run_feeds(sources.feeds, cleanup)
        coordinator = Coordinator(child, table, session, WorkerNaming())
        discovery = Discovery(coordinator, sources)
        await coordinator.start()
        return coordinator, create_app(coordinator, _discovery_routes(discovery))

    # Imported late: discovery alone needs none of these, nor cryptography.
    from coordinator.cluster.nodes.election import Election
    from coordinator.cluster.nodes.naming import ClusterNaming
    from coordinator.cluster.nodes.node import Node
    from coordinator.cluster.nodes.peer_server import PeerServer
    from coordinator.cluster.nodes.routes import ForwardToLeader, NodeRoutes
    from coordinator.cluster.nodes.status import cluster_status
    from coordinator.cluster.nodes.tls import contexts

    client_tls, server_tls = contexts(settings.name, settings.secret or "")
    election = Election(settings, node_settings, etcd, known)
    if election.membership:
        cleanup.push_async_callback(election.membership.close)  # It runs after the feeds are cancelled.
    await _run_feeds([*sources.feeds, *election.feeds], cleanup)
    naming = ClusterNaming(node_settings, child.run_dir)
    coordinator = Coordinator(child, table, session, naming)
    discovery = Discovery(coordinator, sources)
    node = Node(coordinator, discovery, election, naming, client_tls)
    routes = [*_discovery_routes(discovery), *NodeRoutes(node).routes()]
    node.app = create_app(coordinator, routes, lambda: cluster_status(node))
    await coordinator.start()
    if not settings.coordinator_url:
        try:
            server = await PeerServer(node, settings).listen(server_tls)
        except OSError as error:
            address = host_port(node_settings.address, node_settings.link_port)
            cause = os.strerror(error.errno) if error.errno else error
            child.cannot_boot(f"cannot listen for other nodes on {address}: {cause}")
        cleanup.callback(server.close)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_FIRST_ANSWER_SECONDS):
            while node.dialer.first_calls_pending:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
    return coordinator, ForwardToLeader(node, node.app)


async def _run_feeds(feeds: Sequence[Feed], cleanup: contextlib.AsyncExitStack) -> None:
    """Starts the feeds, and waits briefly for their first answers."""
    for feed in feeds:
        task = asyncio.create_task(feed.run())
        task.add_done_callback(_exit_on_bug)
        cleanup.callback(task.cancel)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_FIRST_ANSWER_SECONDS):
            for feed in feeds:
                await feed.tried.wait()


def _exit_on_bug(task: asyncio.Task[None]) -> None:
    """Exits when a feed crashes, so that the supervisor replaces a coordinator that would miss all changes."""
    if not task.cancelled() and task.exception():
        log.error("following the cluster failed", exc_info=task.exception())
        finish_output()
        os._exit(1)


def _discovery_routes(discovery: Discovery) -> list[Route]:
    async def cluster_info(request: Request) -> Response:
        return json_reply(discovery.cluster_info())

    store = discovery.sources.trtllm_store
    return [Route("/cluster_info", cluster_info), *(store.routes() if store else ())]
