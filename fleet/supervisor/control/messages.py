"""What `fleetctl` and a supervisor say on `supervisor.sock`: one call, any notes, then one outcome.

After an upgrade a new `fleetctl` talks to an old supervisor, so these messages only ever gain optional fields.
"""

from typing import Any

from msgspec import Struct


class Status(Struct, tag=True):
    pass


class Reload(Struct, tag=True):
    pass


class Scale(Struct, tag=True):
    counts: dict[str, int]  # by setting, such as `http_workers`


class Stop(Struct, tag=True):
    """Has no outcome: the connection ends when the fleet has stopped."""


class Note(Struct, tag=True):
    """Progress. It comes every second, so a caller can tell a long change from a stuck supervisor."""

    text: str


class Outcome(Struct, tag=True):
    error: str | None = None
    status: dict[str, Any] = {}
    passing: bool = False  # The error is no mistake in the settings, so a later try may succeed.


Call = Status | Reload | Scale | Stop
Answer = Note | Outcome
