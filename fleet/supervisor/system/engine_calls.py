"""Tells a supervised engine to sleep or wake, or to load or unload an adapter."""

import asyncio
import http.client
import json

from fleet.supervisor.core.slots import CallEngine
from fleet.supervisor.core.specs import Command
from fleet.supervisor.system import shortage

_MAX_ERROR_BYTES = 400


async def call_engine(call: CallEngine) -> str:
    """Returns what went wrong, or nothing."""
    spec = call.process.spec
    assert spec.command
    body = {key: value for key, value in (("lora_name", call.adapter), ("lora_path", call.source)) if value}
    return await asyncio.to_thread(_post, spec.command, call.route, json.dumps(body), spec.start_timeout)


def _post(command: Command, route: str, body: str, timeout: float) -> str:
    headers = {"content-type": "application/json"}
    if command.admin_key:
        headers["authorization"] = f"Bearer {command.admin_key}"
    connection = http.client.HTTPConnection(command.probe.host, command.probe.port, timeout=timeout)
    try:
        connection.request("POST", route, body, headers)
        response = connection.getresponse()
        text = response.read(_MAX_ERROR_BYTES).decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        cause = shortage.explain(error) if isinstance(error, OSError) else error
        return f"POST {route} failed: {cause}"
    finally:
        connection.close()
    return "" if response.status < 300 else f"POST {route} answered {response.status}: {text}"
