"""All the coordinator's routes."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from coordinator.core import Coordinator
from coordinator.monitoring.routes import MonitoringRoutes
from coordinator.server.admin import AdminRoutes
from coordinator.server.replies import json_reply
from coordinator.server.reservations import ReservationRoutes


def create_app(coordinator: Coordinator) -> Starlette:
    routes = [
        *ReservationRoutes(coordinator).routes(),
        *MonitoringRoutes(coordinator).routes(),
        *AdminRoutes(coordinator).routes(),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
    app.router.redirect_slashes = False
    return app


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return json_reply({"error": error.detail}, error.status_code, error.headers)
