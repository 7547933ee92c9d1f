"""What `fleetctl` and a supervisor say on `supervisor.sock`: one request, any progress, then one result.

After an upgrade a new `fleetctl` talks to an old supervisor, so these messages only ever gain optional fields.
"""

from typing import Any

from msgspec import Struct, field


class Status(Struct, tag=True):
    """Asks for the process table."""


class Reload(Struct, tag=True):
    """Asks for the settings to be read again and applied."""

    # Replace only the processes whose own settings have changed, and move none to newly installed code.
    only_changes: bool = False


class Scale(Struct, tag=True):
    """Asks for new process counts."""

    counts: dict[str, int]  # by setting, such as `http_workers`


class ScaleModels(Struct, tag=True):
    """Asks for new counts of replicas."""

    counts: dict[str, int | None]  # by a model's or an entry's name; None: as the settings say


class LoadModel(Struct, tag=True):
    """Asks for a model or an adapter to be loaded now."""

    name: str


class UnloadModel(Struct, tag=True):
    """Asks for a model or an adapter to be unloaded until its next request."""

    name: str


class Stop(Struct, tag=True):
    """Asks the fleet to stop. There is no result: the connection ends when the fleet has stopped."""


class ControlProgress(Struct, tag="Note"):
    """Sent every second, so a caller can tell a long change from a stuck supervisor."""

    text: str


class ControlResult(Struct, tag="Outcome"):
    """The last reply to a request."""

    error: str | None = None
    status: dict[str, Any] = {}
    # The error is no mistake in the settings, so a later try may succeed.
    retryable: bool = field(default=False, name="passing")


ControlRequest = Status | Reload | Scale | ScaleModels | LoadModel | UnloadModel | Stop
ControlReply = ControlProgress | ControlResult
