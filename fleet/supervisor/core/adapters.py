"""Keeps the LoRA adapters that are in use loaded on every ready replica of their model."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from math import inf

from fleet.supervisor.core.backoff import Backoff
from fleet.supervisor.core.slots import AdapterPhase, CallEngine, LoadedAdapter, Process
from fleet.supervisor.core.specs import Group
from ipc.workers import ModelStatus

# The time that the coordinator gets to stop routing to a withdrawn adapter, and to report its last requests.
_WITHDRAWAL_SECONDS = 1.0


@dataclass
class Adapters:
    """The adapters of one group."""

    _wanted_until: dict[str, float] = field(default_factory=dict)
    _backoffs: dict[str, Backoff] = field(default_factory=dict)

    def used(self, name: str, now: float, idle_timeout: float) -> None:
        self._wanted_until[name] = now + idle_timeout

    def release(self, name: str) -> None:
        self._wanted_until.pop(name, None)

    def forget_failures(self) -> None:
        self._backoffs.clear()

    def step(self, group: Group, ready: list[Process], in_use: Collection[str], now: float) -> Iterator[CallEngine]:
        wanted = {name: source for name, source in group.adapters.items() if self._is_wanted(name, now)}
        for process in ready:
            routes = process.spec.command.adapter_routes if process.spec.command else None
            if routes is None:
                continue
            load_route, unload_route = routes
            for name, adapter in process.adapters.items():
                is_wanted = wanted.get(name) == adapter.source
                is_unused = name not in in_use and now - adapter.withdrawn_at >= _WITHDRAWAL_SECONDS
                if adapter.phase is AdapterPhase.LOADED and not is_wanted:
                    adapter.phase = AdapterPhase.WITHDRAWN
                    adapter.withdrawn_at = now
                elif adapter.phase is AdapterPhase.WITHDRAWN and is_wanted:
                    adapter.phase = AdapterPhase.LOADED
                elif adapter.phase is AdapterPhase.WITHDRAWN and is_unused:
                    adapter.phase = AdapterPhase.UNLOADING
                    yield CallEngine(process, unload_route, name)
            for name in wanted.keys() - process.adapters.keys():
                process.adapters[name] = LoadedAdapter(wanted[name])
                yield CallEngine(process, load_route, name, wanted[name])

    def on_answer(self, call: CallEngine, error: str, now: float) -> None:
        adapters = call.process.adapters
        if call.source and not error:
            adapters[call.adapter].phase = AdapterPhase.LOADED
            self._backoffs.pop(call.adapter, None)
            return
        del adapters[call.adapter]
        if call.source:
            backoff = self._backoffs.setdefault(call.adapter, Backoff())
            backoff.failed(f"{call.process.spec.name} could not load it: {error}", now)
            self.release(call.adapter)

    def statuses(self, group: Group, base: ModelStatus, ready: list[Process], now: float) -> dict[str, ModelStatus]:
        """`base` is the state of the group itself."""
        loaded = {name for process in ready for name in process.serving_adapters}
        statuses = {}
        for name in group.adapters:
            backoff = self._backoffs.get(name) or Backoff()
            state = "loading" if self._is_wanted(name, now) else "unloaded"
            detail = backoff.cause
            if name in loaded:
                state = "ready"
            elif now < backoff.until:
                state = "failed"
            elif not (base.is_coming or base.state == "ready"):
                state = base.state
                detail = base.detail
            statuses[name] = ModelStatus(state=state, detail=detail, on_demand=True, base=group.models[0])
        return statuses

    def _is_wanted(self, name: str, now: float) -> bool:
        backoff = self._backoffs.get(name)
        return now < self._wanted_until.get(name, -inf) and not (backoff and now < backoff.until)
