"""Finds a running fleet, and calls its supervisor or its coordinator."""

import functools
import http.client
import json
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fleet.settings import directories
from ipc.control import EARLIER_RELEASE, SILENCE_SECONDS, ControlReply, ControlRequest, ControlResult, Status, Stop
from ipc.rundir import COORDINATOR_SOCKET, LOCK_FILE, SUPERVISOR_SOCKET, RunDir
from ipc.wire import FrameReader, frame

_REPAIR_SECONDS = 1.5  # A running supervisor makes a vanished run directory again within this time.


def fleet_target(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options that name a running fleet, and passes the command its `run_dir`."""

    @click.option("--run-dir", metavar="DIR", help="The fleet's run directory.")
    @click.option(
        "--port", type=click.IntRange(1, 65535), help="The fleet's public port, if its run directory is the default."
    )
    @click.option("-c", "--config", metavar="FILE", envvar="FLEET_CONFIG", help="The fleet's config file.")
    @functools.wraps(command)
    def targeted(*args: Any, run_dir: str | None, port: int | None, config: str | None, **kwargs: Any) -> Any:
        return command(*args, run_dir=_locate(run_dir, port, config), **kwargs)

    return targeted


def _locate(run_dir: str | None, port: int | None, config: str | None) -> RunDir:
    if run_dir:
        return _once_repaired(RunDir(os.path.expanduser(run_dir)))
    from fleet.cli.options import settings_errors_as_exit
    from fleet.settings.load import load_address
    from fleet.settings.sources import Sources

    with settings_errors_as_exit():
        run_dir, port = load_address(Sources.gather({"port": str(port)} if port else {}, config))
    if run_dir:
        return _once_repaired(RunDir(run_dir))
    _wait_for_repair(lambda: any(_is_whole(root / str(port)) for root in directories.run_roots()))
    found = [path.parent for root in directories.run_roots() for path in _supervisor_sockets(root)]
    # A killed fleet leaves its socket behind, so the newest is the one to ask.
    if matching := [directory for directory in found if directory.name == str(port)]:
        return RunDir(max(matching, key=lambda directory: directory.stat().st_mtime))
    others = ", ".join(sorted({directory.name for directory in found}))
    hint = f"There is one on port {others}: add --port." if others else "Name another with --port, --run-dir or -c."
    raise click.ClickException(f"no fleet of this user is running on port {port}. {hint}")


def _once_repaired(run_dir: RunDir) -> RunDir:
    _wait_for_repair(lambda: _is_whole(run_dir.path))
    return run_dir


def _wait_for_repair(is_repaired: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _REPAIR_SECONDS
    while not is_repaired() and time.monotonic() < deadline:
        time.sleep(0.05)


def _is_whole(directory: Path) -> bool:
    """Whether the directory is that of a running fleet, or as a stopped one leaves it."""
    try:
        pid = int((directory / LOCK_FILE).read_text())
    except (FileNotFoundError, ValueError):
        return False
    except OSError:
        return True  # Waiting would not help.
    has_sockets = all((directory / name).exists() for name in (SUPERVISOR_SOCKET, COORDINATOR_SOCKET))
    return has_sockets or not os.path.exists(f"/proc/{pid}")


def _supervisor_sockets(root: Path) -> list[Path]:
    try:
        # Skip another user's directory in /tmp, where anyone could pose as a fleet.
        if root.parent == Path("/tmp") and root.stat().st_uid != os.getuid():
            return []
        return list(root.glob(f"*/{SUPERVISOR_SOCKET}"))
    except OSError:
        return []


def _connect(run_dir: RunDir, name: str, timeout: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    try:
        connection.connect(run_dir.socket_path(name))
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            raise click.ClickException(f"no fleet is running in {run_dir.path}") from None
        hint = "; run this as the fleet's user" if isinstance(error, PermissionError) else ""
        raise click.ClickException(
            f"cannot reach the fleet in {run_dir.path}: {error.strerror or error}{hint}"
        ) from None
    return connection


def coordinator_call(run_dir: RunDir, method: str, path: str, body: Any = None, timeout: float = 10) -> Any:
    """Sends and returns JSON, over the private socket. Any failure is a click error that names the cause."""
    connection = http.client.HTTPConnection("localhost")
    connection.sock = _connect(run_dir, COORDINATOR_SOCKET, timeout)
    headers = {"accept": "application/json", "content-type": "application/json"}
    try:
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        content = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise click.ClickException(f"the coordinator did not answer ({error}); see `fleetctl status`") from None
    finally:
        connection.close()
    try:
        reply = json.loads(content) if content else None
    except ValueError:
        reply = content.decode(errors="replace")
    if response.status >= 400:
        cause = reply.get("error", reply) if isinstance(reply, dict) else reply
        cause = cause.get("message", cause) if isinstance(cause, dict) else cause
        raise click.ClickException(str(cause or f"the coordinator answered {response.status}"))
    return reply


def supervisor_call(run_dir: RunDir, call: ControlRequest, timeout: float = SILENCE_SECONDS) -> ControlResult:
    """Waits for the outcome, and shows the progress of a long change on the way. `timeout` limits silence."""
    reader = FrameReader[ControlReply](ControlReply)
    shown = ""
    with _connect(run_dir, SUPERVISOR_SOCKET, timeout) as connection:
        try:
            connection.sendall(frame(call))
            while data := connection.recv(2**16):
                for answer in reader.feed(data):
                    if isinstance(answer, ControlResult):
                        if answer.error:
                            raise click.ClickException(answer.error)
                        return answer
                    if answer.text and answer.text != shown:
                        click.echo(shown := answer.text, err=True)
        except TimeoutError:
            raise click.ClickException(f"the supervisor in {run_dir.path} does not answer") from None
        except ConnectionError:
            pass
    if isinstance(call, Stop):
        return ControlResult()
    raise click.ClickException("the supervisor exited before it answered")


def require_feature(run_dir: RunDir, feature: str) -> None:
    """A supervisor of an earlier release would only hang up on a call that it does not know."""
    if not supervisor_call(run_dir, Status()).status["supervisor"].get(feature):
        raise click.ClickException(EARLIER_RELEASE)
