"""Asks a supervised engine whether it is ready, and from then on whether it is alive."""

import asyncio
import re
from collections.abc import Callable

from fleet.supervisor.core.slots import Phase, Process
from fleet.supervisor.core.specs import Probe
from fleet.supervisor.system import shortage
from ipc.addresses import host_port
from ipc.engines import PROFILES

_READY_TIMEOUT = 30
_READY_INTERVAL = 0.05  # short, because requests may be waiting for the engine
_LIVENESS_INTERVAL = 5
_LOAD_POLL_PATHS = ("/metrics", "/v1/loads?include=core", "/props", "/slots")


async def watch(process: Process, on_ready: Callable[[], None], on_alive: Callable[[], None]) -> None:
    """Runs until it is cancelled. A reload may change the probe under it."""
    is_starting = process.phase is Phase.STARTING
    while True:
        try:
            if not is_starting:
                await _check_liveness(process, on_alive)
            elif await _is_ready(process):
                is_starting = False
                on_ready()
            else:
                await asyncio.sleep(_READY_INTERVAL)
        except OSError as error:
            # The probe was never sent, so its failure says nothing of the engine.
            shortage.report(error)
            on_alive()
            if process.phase is Phase.STARTING:
                process.deadline += shortage.RETRY_SECONDS
            await asyncio.sleep(shortage.RETRY_SECONDS)


async def _check_liveness(process: Process, on_alive: Callable[[], None]) -> None:
    timeout = process.spec.silence_timeout
    await asyncio.sleep(min(_LIVENESS_INTERVAL, timeout / 4))
    status = await _ask(_probe(process), _probe(process).live_path, timeout)
    # A 503 may mean busy. The coordinator knows the engines for which it means dead, and overrules this probe.
    if 0 < status < 500 or status in (501, 503):
        on_alive()


def access_line_pattern(probe: Probe) -> re.Pattern[str]:
    """Matches the line that an engine logs for each of our probes, or for the coordinator's probes and polls."""
    paths = {probe.ready_path, probe.live_path, *_LOAD_POLL_PATHS}
    for profile in PROFILES.values():
        paths.update(profile.probe_paths, profile.deep_check_paths, profile.idle_check_paths or ())
    any_path = "|".join(map(re.escape, paths))
    request_line = rf'\bGET +"?({any_path})([ "]|$)'
    path_field = rf'\bGET\b.*\bpath"?[=:] ?"?({any_path})([ ",]|$)'
    cache_poll = r"\bPOST /kv_cache_events "
    return re.compile(f"{request_line}|{path_field}|{cache_poll}")


async def _is_ready(process: Process) -> bool:
    """Shows an answer other than 2xx as the process's progress."""
    probe = _probe(process)
    path = probe.ready_path
    status = await _ask(probe, path, _READY_TIMEOUT)
    default_path, fallback_path = PROFILES["other"].probe_paths
    if path == default_path and (300 <= status < 500 or status == 501) and status not in (408, 429):
        path = fallback_path
        status = await _ask(probe, path, _READY_TIMEOUT)
    if status >= 300:
        process.progress = f"GET {path} answered {status}"
    return 200 <= status < 300


def _probe(process: Process) -> Probe:
    assert process.spec.command
    return process.spec.command.probe


async def _ask(probe: Probe, path: str, timeout: float) -> int:
    """The HTTP status, or 0 for no answer. Only the status line matters, so no HTTP client is loaded for it.

    Raises `OSError` if the supervisor lacks what it takes to ask.
    """
    if probe.kind == "none":
        return 200
    try:
        async with asyncio.timeout(timeout):
            reader, writer = await asyncio.open_connection(probe.host, probe.port)
            try:
                if probe.kind == "tcp":
                    return 200
                key = f"authorization: Bearer {probe.api_key}\r\n" if probe.api_key else ""
                host = host_port(probe.host, probe.port)
                writer.write(f"GET {path} HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\n{key}\r\n".encode())
                head = await reader.readuntil(b"\r\n\r\n")
            finally:
                writer.close()
    except OSError as error:
        if shortage.is_shortage(error):
            raise
        return 0
    except (ValueError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        return 0
    status = re.match(rb"HTTP/1\.[01] ([0-9]{3})", head)
    return int(status[1]) if status else 0
