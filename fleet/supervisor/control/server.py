"""Serves `supervisor.sock`. Only the run directory's mode keeps other users out."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from fleet.supervisor.system.channel import Channel
from ipc.control import ControlProgress, ControlRequest, ControlResult

_MAX_CALLERS = 256

Respond = Callable[[ControlResult], None]


class ControlServer:
    """Accepts `fleetctl`'s connections, and passes each request on with a function that answers it."""

    def __init__(self, listener: socket.socket, on_call: Callable[[ControlRequest, Respond], None]) -> None:
        self._listener = listener
        self._on_call = on_call
        self._callers: list[Channel[ControlRequest]] = []
        listener.setblocking(False)
        asyncio.get_running_loop().add_reader(listener, self._accept)

    def report_progress(self, text: str) -> None:
        """Sends the text to every caller that is still waiting."""
        self._callers = [caller for caller in self._callers if not caller.closed]
        for caller in self._callers:
            caller.send(ControlProgress(text))

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        for caller in self._callers:
            caller.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            caller: Channel[ControlRequest] = Channel(
                connection, ControlRequest, lambda call: self._on_call(call, caller.send)
            )
            self._callers = [*(other for other in self._callers if not other.closed), caller]
            if len(self._callers) > _MAX_CALLERS:
                self._callers.pop(0).close()
