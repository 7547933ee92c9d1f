"""A reconciler among pretend processes, on a fake clock."""

from fleet.supervisor.core.process_table import build_process_table
from fleet.supervisor.core.reconcile import Reconciler
from fleet.supervisor.core.slots import Exit, Kill, Phase, Send, Spawn, Terminate
from fleet.supervisor.core.specs import Command, Plan, Probe, ProcessSpec
from ipc.child import Drain
from ipc.logs import LogSettings
from ipc.workers import WorkerSpec

DRAIN_TIMEOUT, HANG_TIMEOUT = 60, 10
KILLED = Exit("was killed by SIGKILL", False)
CRASHED = Exit("exited with code 1", True, ("Traceback", "ValueError: no"))
FINISHED = Exit("exited with code 0", False)


def engine(index, version="a", devices=()):
    probe = Probe(kind="http", host="127.0.0.1", port=1, ready_path="/", live_path="/")
    return ProcessSpec(
        role="engine",
        slot=index,
        name=f"engine-{index}",
        digest=version,
        command=Command(argv=("engine",), env={}, files={}, working_dir=None, probe=probe),
        worker=WorkerSpec(id=f"engine-{index}"),
        resources=frozenset(map(str, devices)),
        silence_timeout=60,
    )


def plan(frontends=2, generators=0, engines=(), reload=0, code="a", model="a", policy=b""):
    specs = [ProcessSpec(role="coordinator", slot=0, name="coordinator", digest=code, settings=policy), *engines]
    if generators:
        specs.append(ProcessSpec(role="proxy", slot=0, name="proxy", digest=code))
    for slot in range(generators):
        name = f"generator-{slot}"
        specs.append(ProcessSpec(role="generator", slot=slot, name=name, digest=model, worker=WorkerSpec(id=name)))
    for slot in range(frontends):
        specs.append(ProcessSpec(role="frontend", slot=slot, name=f"frontend-{slot}", digest=f"{code}{reload}"))
    return Plan(processes=tuple(specs), drain_timeout=DRAIN_TIMEOUT, hang_timeout=HANG_TIMEOUT, log=LogSettings())


class World:
    def __init__(self, **first):
        self.core, self.now, self.listeners = Reconciler(), 0.0, []
        self.told_to_exit = []
        self.want(**first)

    @classmethod
    def running(cls, **first):
        world = cls(**first)
        world.settle()
        return world

    def want(self, rollback_on_failure=True, **wanted):
        made = plan(**wanted)
        self.listeners += range(len(self.listeners), sum(spec.role == "frontend" for spec in made.processes))
        self.core.set_plan(made, self.listeners, rollback_on_failure=rollback_on_failure)
        return self.step()

    def step(self, seconds=0):
        self.now += seconds
        self.actions = self.core.step(self.now)
        for action in self.actions:
            if isinstance(action, Kill | Terminate) or (isinstance(action, Send) and isinstance(action.message, Drain)):
                self.told_to_exit.append(action.process)
        return self.actions

    def did(self, kind):
        return [action.process.spec.name for action in self.actions if isinstance(action, kind)]

    def spawned(self):
        return self.did(Spawn)

    def __getitem__(self, name):
        """The newest process of that name."""
        return self.core.slots[name].processes[-1]

    def ready(self, *names):
        for name in names:
            self.core.on_ready(self[name], self.now)
        return self.step()

    def exit(self, process, end=FINISHED):
        self.core.on_exit(self[process] if isinstance(process, str) else process, end, self.now)
        return self.step()

    def in_phase(self, phase, *roles):
        return [process for process in self.core.processes(*roles) if process.phase is phase]

    def settle(self):
        """Lets every process do as it is told, until nothing is left to do."""
        for _ in range(200):
            for process in self.core.processes():
                if process in self.told_to_exit:
                    self.core.on_exit(process, FINISHED, self.now)
                else:
                    self.core.on_ready(process, self.now)
            self.core.on_drained([process.spec.name for process in self.in_phase(Phase.DRAINING)])
            self.step(1)
            self.core.on_drained([])
            steady = all(slot.up_to_date and len(slot.processes) == 1 for slot in self.core.slots.values())
            if steady and not self.core.pending_slots and not any(p.killed for p in self.core.processes()):
                return
        raise AssertionError(f"it never settles: {self.states()}")

    def states(self):
        return [(info.name, info.state) for info in build_process_table(self.core, ()).processes]
