"""What `fleetctl` and a supervisor say on `supervisor.sock`: one call, any notes, then one outcome.

After an upgrade a new `fleetctl` talks to an old supervisor, so these messages only ever gain optional fields.
"""

from typing import Any

from msgspec import Struct, field


class Status(Struct, tag=True):
    pass


class Reload(Struct, tag=True):
    pass


class Scale(Struct, tag=True):
    counts: dict[str, int]  # by setting, such as `http_workers`


class Stop(Struct, tag=True):
    """Has no outcome: the connection ends when the fleet has stopped."""


class ControlProgress(Struct, tag="Note"):
    """Progress. It comes every second, so a caller can tell a long change from a stuck supervisor."""

    text: str


class ControlResult(Struct, tag="Outcome"):
    error: str | None = None
    status: dict[str, Any] = {}
    # The error is no mistake in the settings, so a later try may succeed.
    retryable: bool = field(default=False, name="passing")


ControlRequest = Status | Reload | Scale | Stop
ControlReply = ControlProgress | ControlResult
