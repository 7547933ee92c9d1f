"""systemd's notification protocol. Without `$NOTIFY_SOCKET` it does nothing."""

import contextlib
import os
import socket
import time

from ipc.logs import printable

# systemd's time-out is extended throughout a start, reload or stop, since each wait there has a deadline of our own.
_EXTENSION_SECONDS = 60
_EXTEND_EVERY = 5
_EXEC_SECONDS = 120  # what the watchdog allows for new code to load


class Notifier:
    """Sends systemd the fleet's state, its status line, watchdog pings and time-out extensions."""

    def __init__(self, state: str | None = None) -> None:
        """`state` is the one that systemd was last told, by the supervisor that this one replaces."""
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        period = os.environ.get("WATCHDOG_USEC", "")
        ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._watchdog_usec = int(period) if period.isdigit() and ours else 0
        self._ping_every = self._watchdog_usec / 4e6
        self._is_watchdog_extended = state is not None
        self._ping_due = self._extension_due = 0.0
        self.state = state or ""
        self._status = ""

    def extend_watchdog(self) -> None:
        """Call this before an exec. The next `update`, by either supervisor, restores the unit's own period."""
        if self._address and self._watchdog_usec:
            self._is_watchdog_extended = True
            self._ping_due = 0
            period = max(self._watchdog_usec, _EXEC_SECONDS * 10**6)
            with contextlib.suppress(OSError):
                self._socket.sendto(f"WATCHDOG_USEC={period}\nWATCHDOG=1".encode(), self._address)

    def update(self, *, ready: bool, reloading: bool, stopping: bool, status: str) -> None:
        """Call it often, from the main loop. What systemd could not take is sent again by the next call."""
        if not self._address:
            return
        now = time.monotonic()
        lines = []
        state = self.state
        if stopping:
            state = "STOPPING=1"
        elif state or (ready and not reloading):
            state = "RELOADING=1" if reloading else "READY=1"
        if state != self.state:
            lines += [state, f"MONOTONIC_USEC={int(now * 1e6)}"] if state == "RELOADING=1" else [state]
        if status != self._status:
            lines.append(f"STATUS={printable(status)[:500]}")
        extend = state != "READY=1" and now >= self._extension_due
        ping = self._ping_every and now >= self._ping_due
        if extend:
            lines.append(f"EXTEND_TIMEOUT_USEC={_EXTENSION_SECONDS * 10**6}")
        if ping and self._is_watchdog_extended:
            lines.append(f"WATCHDOG_USEC={self._watchdog_usec}")
        if ping:
            lines.append("WATCHDOG=1")
        if lines:
            with contextlib.suppress(OSError):
                self._socket.sendto("\n".join(lines).encode(errors="replace"), self._address)
                self.state = state
                self._status = status
                self._is_watchdog_extended = False
                self._extension_due = now + _EXTEND_EVERY if extend else self._extension_due
                self._ping_due = now + self._ping_every if ping else self._ping_due
