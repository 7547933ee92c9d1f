"""Builds the coordinator of a fleet that has cluster settings."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Sequence

import aiohttp
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from coordinator.cluster.discovery.coordinator import DiscoveringCoordinator
from coordinator.cluster.discovery.kubeconfig import KubeconfigError
from coordinator.cluster.discovery.result import Feed
from coordinator.cluster.discovery.sources import DiscoverySources
from coordinator.cluster.etcd.client import Etcd
from coordinator.cluster.last_known import LastKnown
from coordinator.core import Coordinator
from coordinator.server.app import create_app
from coordinator.server.replies import json_reply
from ipc.addresses import host_port
from ipc.child import Child, ProcessTable
from ipc.rundir import RunDir
from ipc.settings.coordinator import CoordinatorSettings

# For first answers. It is short, since frontends route by themselves until we serve.
_FIRST_ANSWER_SECONDS = 0.75

log = logging.getLogger(__name__)


async def start(
    child: Child[CoordinatorSettings], process_table: ProcessTable, session: aiohttp.ClientSession
) -> tuple[Coordinator, ASGIApp]:
    settings, node, cleanup = child.settings.cluster, child.settings.node, contextlib.AsyncExitStack()
    # A node keeps it through a restart, as it has to be able to start while etcd is down.
    known = (
        LastKnown(RunDir(node.state_dir), f"known-{node.id}.msgpack")
        if node
        else LastKnown(child.run_dir, "discovered.msgpack")
    )
    cleanup.callback(known.flush)
    try:
        etcd = Etcd(settings.etcd, settings) if settings.etcd else None
        if etcd:
            cleanup.push_async_callback(etcd.aclose)
        sources = DiscoverySources(settings, etcd, known, cleanup)
    except (KubeconfigError, OSError) as error:
        child.cannot_boot(str(error))
    if node:
        return await _start_node(child, process_table, session, sources, etcd, known, cleanup)
    await _run(sources.feeds, cleanup)
    coordinator = DiscoveringCoordinator(child, process_table, session, sources)
    coordinator.cleanup = cleanup
    return coordinator, _create_app(coordinator)


async def _start_node(
    child: Child[CoordinatorSettings],
    process_table: ProcessTable,
    session: aiohttp.ClientSession,
    sources: DiscoverySources,
    etcd: Etcd | None,
    known: LastKnown,
    cleanup: contextlib.AsyncExitStack,
) -> tuple[Coordinator, ASGIApp]:
    # Discovery alone needs none of these, nor cryptography.
    from coordinator.cluster.nodes.coordinator import NodeCoordinator
    from coordinator.cluster.nodes.election import Election
    from coordinator.cluster.nodes.peer_server import PeerServer
    from coordinator.cluster.nodes.routes import ForwardToLeader, NodeRoutes
    from coordinator.cluster.nodes.tls import contexts

    settings, node = child.settings.cluster, child.settings.node
    assert node
    client_tls, server_tls = contexts(settings.name, settings.secret or "")
    election = Election(settings, node, etcd, known)

    async def leave() -> None:
        if election.membership and coordinator.stopping:  # A successor would keep our keys and our place.
            await election.membership.leave()

    cleanup.push_async_callback(leave)
    await _run([*sources.feeds, *election.feeds], cleanup)
    coordinator = NodeCoordinator(child, process_table, session, sources, election, client_tls)
    coordinator.cleanup, coordinator.app = cleanup, (app := _create_app(coordinator))
    app.router.routes += NodeRoutes(coordinator).routes()
    if not settings.coordinator_url:
        try:
            cleanup.callback((await PeerServer(coordinator).open(server_tls)).close)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            child.cannot_boot(f"cannot listen for other nodes on {host_port(node.address, node.link_port)}: {cause}")
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_FIRST_ANSWER_SECONDS):
            while coordinator.dialer.undecided:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
    return coordinator, ForwardToLeader(coordinator, app)


async def _run(feeds: Sequence[Feed], cleanup: contextlib.AsyncExitStack) -> None:
    for feed in feeds:
        task = asyncio.create_task(feed.run())
        task.add_done_callback(_exit_on_bug)
        cleanup.callback(task.cancel)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_FIRST_ANSWER_SECONDS):
            for feed in feeds:
                await feed.tried.wait()


def _exit_on_bug(task: asyncio.Task[None]) -> None:
    """A coordinator that has gone deaf to changes must be replaced, not trusted."""
    if not task.cancelled() and task.exception():
        log.error("following the cluster failed", exc_info=task.exception())
        os._exit(1)


def _create_app(coordinator: DiscoveringCoordinator) -> Starlette:
    async def cluster_info(request: Request) -> Response:
        return json_reply(coordinator.cluster_info())

    app, registrations = create_app(coordinator), coordinator.sources.registrations
    app.router.routes += [Route("/cluster_info", cluster_info), *(registrations.routes() if registrations else ())]
    return app
