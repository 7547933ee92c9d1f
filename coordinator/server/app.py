"""All the coordinator's routes."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from coordinator.core import Coordinator
from coordinator.monitoring.views import Views
from coordinator.server.admin import Admin
from coordinator.server.replies import json_reply
from coordinator.server.reservations import Reservations


def create_app(coordinator: Coordinator) -> Starlette:
    routes = [*Reservations(coordinator).routes(), *Views(coordinator).routes(), *Admin(coordinator).routes()]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
    app.router.redirect_slashes = False
    return app


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return json_reply({"error": error.detail}, error.status_code, error.headers)
