"""Serves `supervisor.sock`. Only the run directory's mode keeps other users out."""

import asyncio
import socket
from collections.abc import Callable

from msgspec import Struct

from fleet.supervisor.system import shortage
from fleet.supervisor.system.channel import Channel, ChannelState
from ipc.control import ControlProgress, ControlRequest, ControlResult

_MAX_CALLERS = 256

Respond = Callable[[ControlResult], None]


class CallerState(Struct):
    channel: ChannelState
    is_waiting: bool  # It has made its call, and has had no result.


class _Caller:
    def __init__(self, source: socket.socket | CallerState, on_call: Callable[[ControlRequest, Respond], None]) -> None:
        self._on_call = on_call
        if isinstance(source, CallerState):
            self.channel = Channel[ControlRequest].restore(source.channel, ControlRequest, self._called)
            self.is_waiting = source.is_waiting
        else:
            self.channel = Channel[ControlRequest](source, ControlRequest, self._called)
            self.is_waiting = False

    def respond(self, result: ControlResult) -> None:
        self.is_waiting = False
        self.channel.send(result)

    def _called(self, call: ControlRequest) -> None:
        self.is_waiting = True
        self._on_call(call, self.respond)


class ControlServer:
    """Accepts `fleetctl`'s connections, and passes each request on with a function that answers it."""

    def __init__(self, on_call: Callable[[ControlRequest, Respond], None]) -> None:
        self._on_call = on_call
        self._listener: socket.socket | None = None
        self._callers: list[_Caller] = []
        self._loop = asyncio.get_running_loop()

    def listen(self, listener: socket.socket) -> None:
        """Serves a copy of the listener, in place of any earlier one."""
        copy = listener.dup()
        copy.setblocking(False)
        self._stop_listening()
        self._listener = copy
        self._resume()

    def snapshot(self) -> list[CallerState]:
        return [CallerState(caller.channel.snapshot(), caller.is_waiting) for caller in self._connected()]

    def restore(self, states: list[CallerState]) -> list[Respond]:
        """Returns a function for each caller that is waiting for its result."""
        self._callers = [_Caller(state, self._on_call) for state in states]
        return [caller.respond for caller in self._callers if caller.is_waiting]

    def report_progress(self, text: str) -> None:
        """Sends the text to every caller that is still waiting."""
        for caller in self._connected():
            caller.channel.send(ControlProgress(text))

    def close(self) -> None:
        self._stop_listening()
        for caller in self._callers:
            caller.channel.close()

    def _connected(self) -> list[_Caller]:
        self._callers = [caller for caller in self._callers if not caller.channel.closed]
        return self._callers

    def _resume(self) -> None:
        if self._listener:
            self._loop.add_reader(self._listener, self._accept, self._listener)

    def _stop_listening(self) -> None:
        if self._listener:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            shortage.report(error)
            self._loop.remove_reader(listener)  # The listener stays readable, so the loop would spin.
            self._loop.call_later(shortage.RETRY_SECONDS, self._resume)
            return
        self._connected().append(_Caller(connection, self._on_call))
        if len(self._callers) > _MAX_CALLERS:
            self._callers.pop(0).channel.close()
