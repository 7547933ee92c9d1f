"""`fleetctl upgrade`. The steps are ordered so that the likeliest failures come while nothing has changed.

1. A trial: the installed supervisor, in a process of its own, loads this one's state and exits.
2. A rollout like any other moves the children, frontends first. It is rolled back if one cannot start.
3. The supervisor executes the installed code in place, which keeps its pid, its children and its descriptors.
4. The new supervisor plans once more, since the old one has dropped whatever it did not know of the last plan.

Other commands run as usual meanwhile. The first and third steps wait for a moment when none is under way.
"""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import Coroutine
from typing import NoReturn, Protocol

from msgspec.structs import replace

from fleet.supervisor import handover
from fleet.supervisor.control.server import Respond
from fleet.supervisor.errors import StartError
from fleet.supervisor.handover import Handover
from fleet.supervisor.rollout_queue import Reply, RolloutQueue
from fleet.supervisor.system.children import module_command
from fleet.supervisor.system.notify import Notifier
from fleet.supervisor.system.output import FleetLog, OutputPipe
from fleet.supervisor.system.shortage import explain
from fleet.supervisor.system.signals import Signals
from fleet.supervisor.system.spawner import Spawner, describe_exit
from ipc.control import UPGRADE_COUNTS, ControlResult
from ipc.version import code_fingerprint

# These three are how every later release is started, so they are fixed.
TRIAL = "try"
TAKE_OVER = "take-over"
TRIAL_PASSED = "the state is loaded"

_TRIAL_SECONDS = 120
_BUSY_SECONDS = 600
_POLL_SECONDS = 0.05

log = logging.getLogger(__name__)


class Upgradable(Protocol):
    def settle(self) -> bool:
        """Acts on all that has happened, and returns whether `snapshot` may be called."""

    def snapshot(self) -> Handover: ...


class Upgrader:
    """Runs one upgrade at a time."""

    def __init__(
        self,
        supervisor: Upgradable,
        rollouts: RolloutQueue,
        spawner: Spawner,
        signals: Signals,
        notifier: Notifier,
        output: FleetLog,
    ) -> None:
        self.activity = ""
        self._supervisor = supervisor
        self._rollouts = rollouts
        self._spawner = spawner
        self._signals = signals
        self._notifier = notifier
        self._output = output
        self._task: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return self._task is not None

    def begin(self, reply: Reply) -> None:
        """If it gets as far as the exec, it is the new supervisor that replies."""
        if self.busy:
            reply("another upgrade is under way")
        else:
            log.info("upgrading")
            self._run(self._upgrade(), reply)

    def finish(self, callers: list[Respond]) -> None:
        """The new supervisor's part."""

        def reply(error: str | None) -> None:
            for respond in callers:
                respond(ControlResult(error))

        self._run(self._change({}, "the supervisor runs the installed code, but "), reply)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def _run(self, work: Coroutine[None, None, None], reply: Reply) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._task = None
            self.activity = ""
            if task.cancelled():
                reply("the fleet is stopping")
            elif error := task.exception():
                cause = explain(error) if isinstance(error, OSError) else str(error)
                is_bug = not isinstance(error, OSError | StartError)
                log.error("the upgrade has failed: %s", cause.partition("\n")[0], exc_info=error if is_bug else None)
                reply(cause)
            else:
                log.info("the upgrade is complete")
                reply(None)

        self._task = asyncio.create_task(work)
        self._task.add_done_callback(ended)

    async def _upgrade(self) -> None:
        code = await asyncio.to_thread(code_fingerprint)
        await self._until_settled()
        await self._trial()
        await self._change(UPGRADE_COUNTS)
        while True:
            await self._until_settled()
            if await asyncio.to_thread(code_fingerprint) != code:
                raise StartError("the installed code has changed since it was tried; upgrade again after the install")
            if self._supervisor.settle():
                self._execute()

    async def _until_settled(self) -> None:
        self.activity = "waiting for other changes to end"
        try:
            async with asyncio.timeout(_BUSY_SECONDS):
                while not self._supervisor.settle():  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise StartError(f"other changes have kept the supervisor busy for {_BUSY_SECONDS} s") from None
        self.activity = ""

    async def _change(self, counts: dict[str, int], context: str = "") -> None:
        outcome: asyncio.Queue[str | None] = asyncio.Queue()
        self._rollouts.scale(counts, outcome.put_nowait)
        if error := await outcome.get():
            raise StartError(context + error)

    async def _trial(self) -> None:
        self.activity = "trying the installed code"
        state = self._supervisor.snapshot()
        # The guardian must see its pipe close if this process is killed, whatever the trial does.
        state = replace(state, spawner=replace(state.spawner, guardian=None), log=replace(state.log, unwritten=b""))
        exits: asyncio.Queue[int] = asyncio.Queue()
        output = OutputPipe(lambda record: None, ours=False)
        with contextlib.ExitStack() as cleanup:
            last_lines: list[str] = []
            cleanup.callback(lambda: last_lines.extend(output.finish()))
            cleanup.callback(os.close, output.write_end)
            with handover.write(state) as file:
                command = module_command("fleet.supervisor", TRIAL, file.fileno())
                descriptors = [file.fileno(), *state.descriptors]
                pid = self._spawner.spawn(command, exits.put_nowait, output=output.write_end, descriptors=descriptors)
            cleanup.callback(self._spawner.kill, pid)
            try:
                code = await asyncio.wait_for(exits.get(), _TRIAL_SECONDS)
            except TimeoutError:
                raise StartError(f"the installed supervisor did not start within {_TRIAL_SECONDS} s") from None
        self.activity = ""
        if code or TRIAL_PASSED not in last_lines:
            cause = last_lines[-1] if last_lines else f"it {describe_exit(code)}"
            raise StartError(f"the installed supervisor cannot take over, so nothing has changed: {cause}")

    def _execute(self) -> NoReturn:
        """From here until the new code runs, events wait in the kernel."""
        log.info("executing the installed code")
        self._notifier.extend_watchdog()
        self._signals.hold()
        try:
            self._output.flush()
            state = self._supervisor.snapshot()
            with handover.write(state) as file:
                for descriptor in (file.fileno(), *state.descriptors):
                    os.set_inheritable(descriptor, True)
                command = module_command("fleet.supervisor", TAKE_OVER, file.fileno(), *_first_command())
                os.execv(command[0], command)
        finally:
            self._signals.accept()


def _first_command() -> list[str]:
    """The `fleetctl up` that began this process. It stays in the command line, for `ps` and `pgrep`."""
    return sys.argv[3:] if sys.argv[1:2] == [TAKE_OVER] else sys.argv
