"""The coordinator's routes on a node: `/nodes`, and a standby's way of passing calls to the one that decides."""

import asyncio
import contextlib
import re

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from coordinator.cluster.etcd.client import EtcdError
from coordinator.cluster.nodes import status
from coordinator.cluster.nodes.claims import Claim, ClaimError, Claims, node_name
from coordinator.cluster.nodes.coordinator import NodeCoordinator
from coordinator.cluster.nodes.leader_connection import LeaderConnection
from coordinator.server.bodies import read_body
from coordinator.server.replies import json_reply

# What only the coordinator that decides knows or does. Health, metrics and processes are each node's own.
_DECIDERS = re.compile(r"/(workers|nodes|explain|perf_metrics|select|first_token|finish|renew)(/|$)")
_STATUS_SECONDS = 1


class ForwardToLeader:
    def __init__(self, coordinator: NodeCoordinator, app: ASGIApp) -> None:
        self._coordinator, self._app = coordinator, app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        coordinator, app, path = self._coordinator, self._app, scope["path"]
        if (leader := coordinator.leader) and _DECIDERS.match(path):
            app = await _forward(leader, Request(scope, receive))
        elif leader and path == "/status":
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_STATUS_SECONDS):
                    if (answer := await leader.ask("GET", path)).status == 200:
                        coordinator.leaders_status = msgspec.json.decode(answer.body)
        elif path.startswith("/workers") and scope["method"] != "GET" and status.role(coordinator) == "acting":
            app = json_reply({"error": "the leader cannot be reached, and would undo this change on its return"}, 503)
        await app(scope, receive, send)


async def _forward(leader: LeaderConnection, request: Request) -> Response:
    try:
        body = await read_body(request)
    except HTTPException as error:
        return json_reply({"error": error.detail}, error.status_code)
    asking = asyncio.create_task(leader.ask(request.method, request.scope["path"], request.scope["query_string"], body))
    hanging_up = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((asking, hanging_up), return_when=asyncio.FIRST_COMPLETED)
    finally:
        hanging_up.cancel()
        unanswered = asking.cancel()
    if unanswered or asking.exception():
        return json_reply({"error": f"{node_name(leader.peer.node)}, which decides, did not answer"}, 503)
    answer = asking.result()
    response = Response(answer.body, answer.status)
    response.raw_headers = answer.headers
    return response


class NodeRoutes:
    def __init__(self, coordinator: NodeCoordinator) -> None:
        self._coordinator = coordinator

    def routes(self) -> list[Route]:
        return [Route("/nodes", self._list), Route("/nodes/{id:int}", self._release, methods=["DELETE"])]

    async def _list(self, request: Request) -> Response:
        claims = await self._read()
        return json_reply({"nodes": [self._entry(node, claim) for node, claim in sorted(claims.items())]})

    async def _release(self, request: Request) -> Response:
        node = request.path_params["id"]
        if (claim := (await self._read()).get(node)) is None:
            raise HTTPException(404, f"no node has id {node}; `fleetctl nodes list` shows the ids")
        if (entry := self._entry(node, claim))["state"] != "away":
            raise HTTPException(409, f"{node_name(node)} is running, or its lease still is; stop it first")
        try:
            await self._claims().release(node)
        except (EtcdError, ClaimError) as error:
            raise HTTPException(503, f"the id cannot be released: {error}") from None
        return json_reply({"nodes": [entry | {"state": "released"}]})

    def _claims(self) -> Claims:
        if self._coordinator.claims is None:
            raise HTTPException(503, "the fleet that keeps the node ids cannot be reached")
        return self._coordinator.claims

    async def _read(self) -> dict[int, Claim]:
        try:
            return await self._claims().all()
        except (EtcdError, ClaimError) as error:
            raise HTTPException(503, f"the node ids cannot be read: {error}") from None

    def _entry(self, node: int, claim: Claim) -> dict[str, object]:
        coordinator = self._coordinator
        state = "unlinked" if any(peer.node == node for peer in coordinator.election.order) else "away"
        if node == coordinator.node.id:
            state = status.role(coordinator)
        elif node in coordinator.followers:
            state = "standby"
        return {"id": node, "name": node_name(node), "host": claim.host, "state": state}
