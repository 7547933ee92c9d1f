"""What is said on `supervisor.sock`: one request from `fleetctl` or the coordinator, any progress, then one result.

After an upgrade a new caller talks to an old supervisor, so these messages only ever gain optional fields. That
supervisor hangs up on a request that it does not know, so a caller first checks that it has the feature.
"""

from typing import Any

from msgspec import Struct, field

EARLIER_RELEASE = "the running supervisor is of an earlier release; restart the fleet to use this"
# A supervisor that sends neither progress nor a result for this long is stuck.
SILENCE_SECONDS = 15
# The counts of a `Scale` that moves all of Fleet's children to the installed code. A supervisor of any release passes
# counts on to the installed planner unread, so this also works with one that does not know `Upgrade`.
UPGRADE_COUNTS = {"upgrade": 1}


class Status(Struct, tag=True):
    """Asks for the process table."""


class Reload(Struct, tag=True):
    """Asks for the settings to be read again and applied."""

    # Replace only the processes whose own settings have changed, and move none to newly installed code.
    only_changes: bool = False


class Upgrade(Struct, tag=True):
    """Asks for all of Fleet's processes, and the supervisor last, to move to the installed code."""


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


class RestartProcess(Struct, tag=True):
    """Asks for a process, or all those of a model, an entry or a role, to be drained and started again."""

    name: str
    wait: bool = True  # False: the result comes once the restart has begun


class FindLogs(Struct, tag=True):
    """Asks where the logs of a process, a model, an entry or a role are."""

    name: str


class Stop(Struct, tag=True):
    """Asks the fleet to stop. There is no result: the connection ends when the fleet has stopped."""


class ControlProgress(Struct, tag="Note"):
    """Sent every second, so a caller can tell a long change from a stuck supervisor."""

    text: str


class FoundLogs(Struct):
    """The answer to `FindLogs`, for `ipc.log_files.LogReader`."""

    directory: str
    names: list[str]
    problem: str = ""  # why lines may be missing


class ControlResult(Struct, tag="Outcome"):
    """The last reply to a request."""

    error: str | None = None
    status: dict[str, Any] = {}
    # The error is no mistake in the settings, so a later try may succeed.
    retryable: bool = field(default=False, name="passing")
    is_unknown_name: bool = False
    logs: FoundLogs | None = None


NamedRequest = LoadModel | UnloadModel | RestartProcess | FindLogs
ControlRequest = Status | Reload | Upgrade | Scale | ScaleModels | Stop | NamedRequest
ControlReply = ControlProgress | ControlResult
