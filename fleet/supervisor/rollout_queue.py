"""The start, reloads and scalings: each gets a plan, tries it, and ends in success or back on the plan before."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

from fleet.schema.tree import SettingsError
from fleet.settings.sources import Sources
from fleet.supervisor.core.specs import Plan
from fleet.supervisor.errors import StartError
from fleet.supervisor.planner.messages import BoundAddresses, PlanRequest

Reply = Callable[[str | None], None]  # with the error, if any
_MAX_QUEUED = 64
_SUPERSEDE_SECONDS = 10

log = logging.getLogger(__name__)


@dataclass
class _Change:
    sources: Sources | None  # None: those in force
    counts: dict[str, int] | None
    replies: list[Reply] = field(default_factory=list)


@dataclass
class _Rollout:
    sources: Sources
    plan: Plan
    replies: list[Reply]


class RolloutQueue:
    def __init__(
        self,
        sources: Sources,
        bound: BoundAddresses,
        run_planner: Callable[[PlanRequest], Awaitable[Plan]],
        apply: Callable[[Plan, bool], None],
    ) -> None:
        """`apply(plan, rollback_on_failure)` hands a plan to the reconciler."""
        self.last_error = ""
        self._has_had_change = False
        self._sources, self._bound, self._run_planner, self._apply = sources, bound, run_planner, apply
        self._models: set[str] = set()
        self._queue: list[_Change] = []
        self._wake = asyncio.Event()
        self._planning = False
        self._completed: _Rollout | None = None
        # A change does not wait for the one before it, which may be a slow roll that it is meant to correct.
        self._unfinished: list[_Rollout] = []

    @property
    def busy(self) -> bool:
        """With anything but the start."""
        return self._has_had_change and bool(self._queue or self._planning or self._unfinished)

    def reload(self, reply: Reply) -> None:
        """The file is read now, so that a later, broken version of it cannot hide this one."""
        try:
            self._enqueue(_Change(self._sources.read_again(), None, [reply]))
        except SettingsError as error:
            self._refuse([reply], str(error))

    def scale(self, counts: dict[str, int], reply: Reply) -> None:
        self._enqueue(_Change(None, counts, [reply]))

    def add_models(self, models: Collection[str]) -> None:
        """Each is tried once by itself, and again with every later change."""
        if not self._models.issuperset(models):
            log.info("other nodes run %s; loading what it takes to tokenize for them", ", ".join(models))
            self._models.update(models)
            self._enqueue(_Change(None, {}))

    async def run(self) -> None:
        """Raises `SettingsError` or `StartError` when there is no first plan."""
        await self._start(_Change(self._sources, None), [])
        while True:
            self._planning = False
            await self._wake.wait()
            self._wake.clear()
            self._planning = True
            while self._queue:
                await self._serve(self._next_batch())

    def succeeded(self) -> None:
        """The reconciler has caught up with the latest plan."""
        if self._unfinished:
            finished, self._unfinished = self._unfinished, []
            if self._completed:
                log.info("the change is complete")
            self._completed = finished[-1]
            for reply in (reply for trial in finished for reply in trial.replies):
                reply(None)

    def failed(self, cause: str) -> bool:
        """Goes back one plan. False when there is none: the fleet cannot start."""
        failure = self._unfinished.pop()
        before = self._current()
        if before:
            self._refuse(failure.replies, cause)
            self._apply(before.plan, bool(self._unfinished))
        return before is not None

    def abandon(self) -> None:
        for replies in [request.replies for request in self._queue] + [trial.replies for trial in self._unfinished]:
            for reply in replies:
                reply("the fleet is stopping")
        self._queue, self._unfinished = [], []

    def _current(self) -> _Rollout | None:
        return self._unfinished[-1] if self._unfinished else self._completed

    def _enqueue(self, request: _Change) -> None:
        self._has_had_change = True
        last = self._queue[-1] if self._queue else None
        if last and (last.sources, last.counts) == (request.sources, request.counts):
            last.replies += request.replies
        else:
            self._queue.append(request)
        if len(self._queue) > _MAX_QUEUED:
            self._refuse(self._queue.pop(0).replies, f"{_MAX_QUEUED} later changes are waiting")
        self._wake.set()

    def _next_batch(self) -> list[_Change]:
        """One scaling, or a run of reloads."""
        batch = [self._queue.pop(0)]
        while self._queue and batch[0].counts is None and self._queue[0].counts is None:
            batch.append(self._queue.pop(0))
        return batch

    async def _serve(self, batch: list[_Change]) -> None:
        """Only the last valid request of a batch is carried out. It answers for those before it."""
        while batch:
            request = batch.pop()
            try:
                if not await self._start_unless_superseded(request, batch):
                    self._queue[:0] = [*batch, request]
                return
            except (SettingsError, StartError) as error:
                self._refuse(request.replies, str(error))

    async def _start_unless_superseded(self, request: _Change, earlier: list[_Change]) -> bool:
        """A reload that is busy with a long download gives way to one with other settings."""
        starting = asyncio.create_task(self._start(request, earlier))
        try:
            while not (await asyncio.wait([starting], timeout=_SUPERSEDE_SECONDS))[0]:
                later = self._queue[0].sources if self._queue else None
                if request.sources and later and later != request.sources:
                    return False
            starting.result()
            return True
        finally:
            starting.cancel()

    async def _start(self, request: _Change, earlier: list[_Change]) -> None:
        while True:
            base = self._current()
            sources = request.sources or (base.sources if base else self._sources)
            memory = base.plan.planner_state if base else {}
            plan_request = PlanRequest(
                sources=sources, bound=self._bound, planner_state=memory, counts=request.counts, models=self._models
            )
            plan = await self._run_planner(plan_request)
            if self._current() is base:  # Otherwise what it builds on has failed meanwhile.
                break
        self._apply(plan, True)
        self.last_error = ""
        self._unfinished.append(
            _Rollout(sources, plan, [reply for each in (*earlier, request) for reply in each.replies])
        )
        if len(self._unfinished) > _MAX_QUEUED:
            oldest = self._unfinished.pop(0)
            self._unfinished[0].replies += oldest.replies

    def _refuse(self, replies: list[Reply], cause: str) -> None:
        self.last_error = cause.partition("\n")[0]
        log.error("the change is refused, and the fleet goes on as before: %s", self.last_error)
        for reply in replies:
            reply(cause)
