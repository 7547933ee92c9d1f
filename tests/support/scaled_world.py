"""The scaler and the reconciler among pretend engines, on a fake clock, with plans made from real settings."""

from collections import Counter
from math import inf

from fleet.settings.sources import Sources
from fleet.supervisor.core.reconcile import Reconciler
from fleet.supervisor.core.scaler import Scaler
from fleet.supervisor.core.slots import CallEngine, Kill, Phase, Send, Spawn, Terminate
from fleet.supervisor.model_commands import ModelCommands
from fleet.supervisor.planner.messages import BoundAddresses, PlanRequest
from fleet.supervisor.planner.plan import build_plan
from ipc.child import Drain
from ipc.replicas import Demand, PoolLoad, Usage
from tests.support.fake_processes import CRASHED, FINISHED
from tests.support.launcher_layouts import config

STEP = 0.25
_BOUND = BoundAddresses(port=9000, coordinator_port=9001, run_dir="/run/x", state_dir="/var/x")


def entry(name, **keys):
    return {"name": name, "command": ["sh", "{port}"], "models": [name], "min_replicas": 0, **keys}


class ScaledWorld:
    """A model in `busy` has requests all the time. They wait for a load, and run on a ready replica."""

    def __init__(self, *entries, start_seconds=2, **settings):
        self.core = Reconciler()
        self.scaler = Scaler(self.core)
        self.now = 0.0
        self.start_seconds = start_seconds
        self.busy = set()
        self.overloaded = set()
        self.cache_worth = {}
        self.peers = ()
        self.fails = lambda process: False
        self.call_error = lambda call: ""
        self.holds_requests = set()  # replicas that never drain
        self.starts = Counter()
        self.calls = []
        self.served_seconds = Counter()
        self.longest_wait = Counter()
        self._waits = Counter()
        self._exiting = []
        self.commands = ModelCommands(self.scaler, self.core)
        self.unfinished = []  # the plans of reloads that are under way
        self._completed = None
        self._plan = None
        self.reload(*entries, **settings)
        self.run(1)

    def reload(self, *entries, **settings):
        text = config(*entries, http_workers=1, **settings).replace("model: m, ", "")
        state = self._plan.planner_state if self._plan else {}
        request = PlanRequest(
            sources=Sources(config="f.yaml", text=text), bound=_BOUND, planner_state=state, has_scaler=True
        )
        self._plan = build_plan(request, print)
        self.scaler.set_plan(self._plan, [0], self.now)
        self.unfinished.append(self._plan)

    def _roll_back(self):
        self.unfinished.pop()
        self._plan = self.unfinished[-1] if self.unfinished else self._completed
        self.scaler.set_plan(self._plan, [0], self.now, rollback_on_failure=bool(self.unfinished))

    def state(self, name):
        return self.scaler.sets[name].status.state

    def ready(self):
        return sorted(p.spec.name for p in self.core.processes("engine") if p.phase is Phase.READY)

    def use(self, name):
        """One short request."""
        self.busy.add(name)
        self.run_until(lambda: self.state(name) == "ready")
        self.run(STEP)
        self.busy.remove(name)
        self.run(STEP)

    def run_until(self, condition, limit=2000):
        began = self.now
        while not condition():
            assert self.now - began < limit
            self.run(STEP)
        return self.now - began

    def run(self, seconds):
        for _ in range(round(seconds / STEP)):
            self.now += STEP
            self._advance_processes()
            self.scaler.on_demand(self._demand())
            if self.core.failure:
                self._roll_back()
            for action in (*self.scaler.step(self.now), *self.core.step(self.now)):
                self._perform(action)
            self.commands.answer_finished()
            if self.unfinished and not self.core.pending_slots:
                self._completed = self.unfinished[-1]
                self.unfinished = []

    def _advance_processes(self):
        for process in self.core.processes():
            seconds = self.start_seconds if process.spec.role == "engine" else 0
            if process in self._exiting:
                self.core.on_exit(process, FINISHED, self.now)
            elif process.phase is Phase.STARTING and self.now - process.starting_since >= seconds:
                if self.fails(process):
                    self.core.on_exit(process, CRASHED, self.now)
                else:
                    self.core.on_ready(process, self.now)
        draining = {p.spec.name for p in self.core.processes("engine") if p.phase is Phase.DRAINING}
        self.core.on_drained(draining - self.holds_requests)

    def _demand(self):
        pools = []
        served = set()
        for name, replicas in self.scaler.sets.items():
            ready = replicas.ready_processes(self.core.slots)
            adapters = {adapter for process in ready for adapter in process.serving_adapters} & self.busy
            if ready:
                served |= {name, *adapters}
                usage = Usage(len(ready), 100) if name in self.overloaded else Usage()
                load = {"in_use": bool(name in self.busy or adapters), "batch": usage, "cache_worth": self.cache_worth}
                pools.append(PoolLoad(model=name, servers=len(ready), adapters_in_use=tuple(adapters), **load))
        for name in self.busy:
            self.served_seconds[name] += STEP * (name in served)
            self._waits[name] = 0 if name in served else self._waits[name] + STEP
            self.longest_wait[name] = max(self.longest_wait[name], self._waits[name])
        return Demand(awaited=tuple(self.busy - served), pools=tuple(pools), peers=self.peers)

    def _perform(self, action):
        process = action.process
        if isinstance(action, Spawn):
            self.starts[process.spec.group] += 1
            self._check_limits(process)
        elif isinstance(action, Kill | Terminate) or (isinstance(action, Send) and isinstance(action.message, Drain)):
            assert process.spec.name not in self.holds_requests, "a running request was cut"
            self._exiting.append(process)
        elif isinstance(action, CallEngine):
            self._check_limits(process)
            self.calls.append((action.route, action.adapter) if action.adapter else action.route)
            if action.adapter:
                self.scaler.on_adapter_answer(action, self.call_error(action), self.now)
            else:
                self.core.on_sleep_answer(process, self.call_error(action), self.now)

    def _check_limits(self, process):
        if process.phase is not Phase.STARTING or not process.spec.group:
            return
        awake = [other.spec for other in self.core.processes("engine") if other.phase is not Phase.ASLEEP]
        assert not process.spec.memory or sum(spec.memory for spec in awake) <= (self._plan.memory_budget or inf)
        resources = [resource for spec in awake for resource in spec.resources]
        assert len(resources) == len(set(resources))
