"""`fleetctl restart NAME`, and the lookup for `fleetctl logs NAME`. No I/O."""

from collections import deque
from collections.abc import Callable, Collection, Mapping

from fleet.schema.tree import nearest
from fleet.supervisor.core.reconcile import Reconciler
from fleet.supervisor.core.scaler import Scaler
from fleet.supervisor.core.slots import Process, Slot
from fleet.supervisor.model_commands import CommandError, Outcome
from fleet.supervisor.system.log_files import LogFiles
from ipc.child import EngineReport
from ipc.control import ControlResult, FoundLogs
from ipc.logs import SUPERVISOR


class ProcessCommands:
    """Finds processes by name, and has the reconciler replace them as it would for a reload."""

    def __init__(self, scaler: Scaler, core: Reconciler, on_restart: Callable[[Process], None]) -> None:
        self._scaler = scaler
        self._core = core
        self._on_restart = on_restart
        self.listed_models: dict[str, tuple[str, ...]] = {}  # by entry, for one whose settings name no model

    def on_engine_reports(self, reports: Mapping[int, EngineReport]) -> None:
        for process in self._core.processes("engine"):
            if report := reports.get(process.spawn_serial):
                process.version = report.version or None
                self.listed_models[process.spec.group] = report.models

    def find(self, name: str) -> list[str]:
        """The process names that `name` stands for, whether they are running or not."""
        return self._names().get(name, [])

    def find_logs(self, name: str, files: LogFiles) -> ControlResult:
        """Also finds the log of a process that the settings no longer have."""
        known = {former: [former] for former in files.names} | self._names()
        if name not in known:
            return ControlResult(_not_found(name, known), is_unknown_name=True)
        if files.directory is None:
            return ControlResult(files.problem or "the disk has not taken any line of the logs yet")
        return ControlResult(logs=FoundLogs(str(files.directory), known[name], files.problem))

    def restart(self, name: str, *, wait: bool = True) -> Outcome:
        """Without `wait`, only the first of the name's processes restarts."""
        names = self.find(name)
        if not names:
            raise CommandError(_not_found(name, self._names()))
        if names == [SUPERVISOR]:
            raise CommandError("the supervisor restarts only with the rest of Fleet's processes: `fleetctl upgrade`")
        slots = [self._core.slots[each] for each in names if each in self._core.slots]
        running = [slot for slot in slots if slot.wanted or slot.may_sleep]
        if not running:
            raise CommandError(f"{name} is not running; `fleetctl models load` and `fleetctl scale` start replicas")
        restart = _RollingRestart(running, self._on_restart)
        return restart.advance if wait else lambda: True

    def _names(self) -> dict[str, list[str]]:
        """Of a name's meanings, a process wins over a model, a model over an entry, and an entry over a role."""
        groups = [replicas.group for replicas in self._scaler.sets.values()]
        specs = {spec.name: spec for group in groups for spec in group.replicas}
        specs |= {name: slot.spec for name, slot in self._core.slots.items()}
        roles: dict[str, list[str]] = {}
        for spec in specs.values():
            roles.setdefault(spec.role, []).append(spec.name)
        entries = {group.name: [spec.name for spec in group.replicas] for group in groups}
        models: dict[str, list[str]] = {}
        for group in groups:
            for model in (*(group.models or self.listed_models.get(group.name, ())), *group.adapters):
                models.setdefault(model, []).extend(entries[group.name])
        processes = {name: [name] for name in (SUPERVISOR, *specs)}
        return roles | entries | models | processes


def _not_found(name: str, known: Collection[str]) -> str:
    match = nearest(name, list(known))
    hint = f"did you mean {match}?" if match else "`fleetctl status` lists them"
    return f"this node runs no process, model or entry called {name[:200]!r}; {hint}"


class _RollingRestart:
    """Restarts slots one at a time. It ends at the first that cannot start, so that the others go on serving."""

    def __init__(self, slots: list[Slot], on_restart: Callable[[Process], None]) -> None:
        # Slots that serve nothing go first, which costs no capacity.
        self._slots = deque(sorted(slots, key=lambda slot: slot.ready_process is not None))
        self._on_restart = on_restart
        self._begin(self._slots[0])

    def advance(self) -> bool:
        """Returns whether all slots have been restarted."""
        while self._slots and self._has_restarted(self._slots[0]):
            self._slots.popleft()
            if self._slots:
                self._begin(self._slots[0])
        return not self._slots

    def _begin(self, slot: Slot) -> None:
        for process in slot.restart():
            self._on_restart(process)

    def _has_restarted(self, slot: Slot) -> bool:
        if failure := slot.boot_failure:
            _keep_old_frontend(slot)
            raise CommandError(failure)
        if not slot.wanted:
            return not any(process.is_outdated for process in slot.processes)
        return slot.up_to_date and not any(process.is_outdated and process.active for process in slot.processes)


def _keep_old_frontend(slot: Slot) -> None:
    """Gives up on a successor. Only a frontend is still serving when its successor fails."""
    if old := slot.ready_process:
        for process in slot.processes:
            process.is_outdated = process is not old
        slot.forget_failures()
