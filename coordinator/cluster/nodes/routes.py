"""The coordinator's routes on a node: `/nodes`, and the forwarding of a standby's calls to the leader."""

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
from coordinator.cluster.nodes.claims import Claim, ClaimError, Claims, node_name
from coordinator.cluster.nodes.leader_connection import LeaderConnection
from coordinator.cluster.nodes.node import Node
from coordinator.monitoring.request_routes import ASK_LEADER
from coordinator.net.server import json_reply, read_body

# What only the leader knows or does. Health, metrics and processes are each node's own.
_LEADER_PATHS = re.compile(r"/(workers|nodes|perf_metrics|select|first_token|finish|renew)(/|$)")
_STATUS_SECONDS = 1


class ForwardToLeader:
    """ASGI middleware that has the leader answer what this node cannot."""

    def __init__(self, node: Node, app: ASGIApp) -> None:
        self._node = node
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        leader = self._node.leader
        path = scope["path"]
        if leader and _LEADER_PATHS.match(path):
            app = await _forward(leader, Request(scope, receive))
        elif leader and path.startswith("/explain/"):  # This node has the request's record, and the leader its routing.
            scope[ASK_LEADER] = leader.forward
        elif leader and path == "/status":
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_STATUS_SECONDS):
                    if (answer := await leader.forward("GET", path)).status == 200:
                        leader.status = msgspec.json.decode(answer.body)
        elif path.startswith("/workers") and scope["method"] != "GET" and self._node.role == "acting":
            app = json_reply({"error": "the leader cannot be reached, and would undo this change on its return"}, 503)
        await app(scope, receive, send)


async def _forward(leader: LeaderConnection, request: Request) -> Response:
    try:
        body = await read_body(request)
    except HTTPException as error:
        return json_reply({"error": error.detail}, error.status_code)
    asking = asyncio.create_task(
        leader.forward(request.method, request.scope["path"], request.scope["query_string"], body)
    )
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
    """Lists the claimed node ids, and releases that of a retired node."""

    def __init__(self, node: Node) -> None:
        self._node = node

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
        if self._node.election.claims is None:
            raise HTTPException(503, "the fleet that keeps the node ids cannot be reached")
        return self._node.election.claims

    async def _read(self) -> dict[int, Claim]:
        try:
            return await self._claims().all()
        except (EtcdError, ClaimError) as error:
            raise HTTPException(503, f"the node ids cannot be read: {error}") from None

    def _entry(self, node: int, claim: Claim) -> dict[str, object]:
        state = "unlinked" if any(peer.node == node for peer in self._node.election.order) else "away"
        if node == self._node.id:
            state = self._node.role
        elif node in self._node.followers:
            state = "standby"
        return {"id": node, "name": node_name(node), "host": claim.host, "state": state}
