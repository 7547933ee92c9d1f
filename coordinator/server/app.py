"""All the coordinator's routes."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.core.coordinator import Coordinator
from coordinator.monitoring.routes import ClusterStatus, MonitoringRoutes
from coordinator.net.server import json_reply
from coordinator.server.admin import AdminRoutes
from coordinator.server.keys import KeyRoutes
from coordinator.server.processes import ProcessRoutes
from coordinator.server.reservations import ReservationRoutes


def create_app(
    coordinator: Coordinator, cluster_routes: Sequence[Route] = (), cluster_status: ClusterStatus = lambda: None
) -> Starlette:
    routes = [
        *ReservationRoutes(coordinator).routes(),
        *MonitoringRoutes(coordinator, cluster_status).routes(),
        *AdminRoutes(coordinator).routes(),
        *KeyRoutes(coordinator).routes(),
        *ProcessRoutes(coordinator).routes(),
        *cluster_routes,
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
    app.router.redirect_slashes = False
    return app


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return json_reply({"error": error.detail}, error.status_code, error.headers)
