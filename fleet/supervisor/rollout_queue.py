"""Runs the start, reloads and scalings. Each gets a plan, and either completes or is rolled back to the plan before."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

from msgspec import Struct

from fleet.schema.tree import SettingsError
from fleet.settings.sources import Sources
from fleet.supervisor.core.backoff import Backoff
from fleet.supervisor.core.specs import Plan
from fleet.supervisor.errors import StartError
from fleet.supervisor.planner.messages import BoundAddresses, PlanRequest
from ipc.child import ReloadResult

Reply = Callable[[str | None], None]  # with the error, if any
_MAX_QUEUED = 64
_RECENT_RELOADS = 20

log = logging.getLogger(__name__)


@dataclass
class _Change:
    sources: Sources | None  # None: keep the current ones
    counts: dict[str, int] | None
    replies: list[Reply] = field(default_factory=list)


@dataclass
class _Rollout:
    sources: Sources
    plan: Plan
    replies: list[Reply]


class RolloutState(Struct):
    """A queue with no change under way."""

    sources: Sources
    plan: Plan
    models: set[str]
    last_error: str
    recent_reloads: list[ReloadResult]


class RolloutQueue:
    """Plans changes one at a time, hands each plan to the reconciler, and answers the callers."""

    def __init__(
        self,
        sources: Sources,
        bound: BoundAddresses,
        run_planner: Callable[[PlanRequest], Awaitable[Plan]],
        apply: Callable[[Plan, bool], None],
        supersede_after: float = 10,
    ) -> None:
        """`apply(plan, rollback_on_failure)` hands a plan to the reconciler.

        A reload that is still being planned after `supersede_after` seconds gives way to a later one.
        """
        self._supersede_after = supersede_after
        self.last_error = ""
        self.recent_reloads: deque[ReloadResult] = deque(maxlen=_RECENT_RELOADS)
        self._has_had_change = False
        self._sources = sources
        self._bound = bound
        self._run_planner = run_planner
        self._apply = apply
        self._models: set[str] = set()
        self._queue: list[_Change] = []
        self._wake = asyncio.Event()
        self._planning = False
        self._replanning = Backoff()
        self._completed: _Rollout | None = None
        # Several rollouts can be under way, because a change may be meant to correct a slow rollout before it.
        self._unfinished: list[_Rollout] = []

    @property
    def busy(self) -> bool:
        """Whether a reload or a scaling is under way. The start does not count."""
        return self._has_had_change and bool(self._queue or self._planning or self._unfinished)

    @property
    def is_idle(self) -> bool:
        """Whether the start and every later change have ended."""
        return self._completed is not None and not self.busy

    def snapshot(self) -> RolloutState:
        assert self._completed and self.is_idle
        sources = self._completed.sources
        return RolloutState(sources, self._completed.plan, self._models, self.last_error, list(self.recent_reloads))

    def restore(self, state: RolloutState) -> None:
        """Takes the place of the start."""
        self._completed = _Rollout(state.sources, state.plan, [])
        self._models = state.models
        self.last_error = state.last_error
        self.recent_reloads.extend(state.recent_reloads)
        self._apply(state.plan, False)

    def reload(self, reply: Reply, *, only_changes: bool = False) -> None:
        """Queues a reload. The file is read now, so that a later, broken version cannot hide this one."""
        replies = [self._record_reload, reply]
        try:
            self._enqueue(_Change(self._sources.read_again(), {} if only_changes else None, replies))
        except SettingsError as error:
            self._refuse(replies, str(error))

    def scale(self, counts: dict[str, int], reply: Reply) -> None:
        """Queues a change that keeps the present settings, but for these counts."""
        self._enqueue(_Change(None, counts, [reply]))

    def add_models(self, models: Collection[str]) -> None:
        """Queues a change that loads these models' tokenizers. One that fails is tried again with each later change."""
        if not self._models.issuperset(models):
            log.info("other nodes run %s; loading what it takes to tokenize for them", ", ".join(models))
            self._models.update(models)
            self._enqueue(_Change(None, {}))

    def retry_problems(self, now: float) -> None:
        """Plans again, with back-off, while a model's files cannot be had."""
        current = self._current()
        if current and not self.busy and now >= self._replanning.until and any(g.problem for g in current.plan.groups):
            if self._replanning.cause:
                self._enqueue(_Change(None, {}))
            self._replanning.failed("a model's files are missing", now)

    async def run(self) -> None:
        """Raises `SettingsError` or `StartError` when there is no first plan."""
        if not self._completed:
            await self._start(_Change(self._sources, None), [])
        while True:
            self._planning = False
            await self._wake.wait()
            self._wake.clear()
            self._planning = True
            while self._queue:
                await self._start_last_valid(self._next_batch())

    def succeeded(self) -> None:
        """Completes all rollouts. Call it when the reconciler has caught up with the latest plan."""
        if self._unfinished:
            finished = self._unfinished
            self._unfinished = []
            if self._completed:
                log.info("the change is complete")
            self._completed = finished[-1]
            for reply in (reply for rollout in finished for reply in rollout.replies):
                reply(None)

    def failed(self, cause: str) -> bool:
        """Rolls back to the previous plan. Returns False if there is none, which means that the fleet cannot start."""
        failure = self._unfinished.pop()
        before = self._current()
        if before:
            self._refuse(failure.replies, cause)
            self._apply(before.plan, bool(self._unfinished))
        return before is not None

    def abandon(self) -> None:
        for replies in [change.replies for change in self._queue] + [rollout.replies for rollout in self._unfinished]:
            for reply in replies:
                reply("the fleet is stopping")
        self._queue = []
        self._unfinished = []

    def _record_reload(self, error: str | None) -> None:
        self.recent_reloads.append(ReloadResult(at=time.time(), error=(error or "").partition("\n")[0]))

    def _current(self) -> _Rollout | None:
        return self._unfinished[-1] if self._unfinished else self._completed

    def _enqueue(self, change: _Change) -> None:
        self._has_had_change = True
        last = self._queue[-1] if self._queue else None
        if last and (last.sources, last.counts) == (change.sources, change.counts):
            last.replies += change.replies
        else:
            self._queue.append(change)
        if len(self._queue) > _MAX_QUEUED:
            self._refuse(self._queue.pop(0).replies, f"{_MAX_QUEUED} later changes are waiting")
        self._wake.set()

    def _next_batch(self) -> list[_Change]:
        """Takes one scaling, or all consecutive reloads, from the head of the queue."""
        batch = [self._queue.pop(0)]
        while self._queue and batch[0].counts is None and self._queue[0].counts is None:
            batch.append(self._queue.pop(0))
        return batch

    async def _start_last_valid(self, batch: list[_Change]) -> None:
        """Starts the last valid change of a batch. The callers of earlier changes get that change's result."""
        while batch:
            change = batch.pop()
            try:
                if not await self._start_unless_superseded(change, batch):
                    self._queue[:0] = [*batch, change]
                return
            except (SettingsError, StartError) as error:
                self._refuse(change.replies, str(error))

    async def _start_unless_superseded(self, change: _Change, earlier: list[_Change]) -> bool:
        """Returns False if planning is slow, as in a long download, and a reload with other settings is waiting."""
        starting = asyncio.create_task(self._start(change, earlier))
        try:
            while not (await asyncio.wait([starting], timeout=self._supersede_after))[0]:
                later = self._queue[0].sources if self._queue else None
                if change.sources and later and later != change.sources:
                    return False
            starting.result()
            return True
        finally:
            starting.cancel()

    async def _start(self, change: _Change, earlier: list[_Change]) -> None:
        while True:
            current = self._current()
            sources = change.sources or (current.sources if current else self._sources)
            state = current.plan.planner_state if current else {}
            request = PlanRequest(
                sources=sources,
                bound=self._bound,
                planner_state=state,
                counts=change.counts,
                models=self._models,
                has_scaler=True,
            )
            plan = await self._run_planner(request)
            # Plan again if the rollout that this plan builds on has failed meanwhile.
            if self._current() is current:
                break
        self._apply(plan, True)
        self.last_error = ""
        self._unfinished.append(
            _Rollout(sources, plan, [reply for each in (*earlier, change) for reply in each.replies])
        )
        if len(self._unfinished) > _MAX_QUEUED:
            oldest = self._unfinished.pop(0)
            self._unfinished[0].replies += oldest.replies

    def _refuse(self, replies: list[Reply], cause: str) -> None:
        self.last_error = cause.partition("\n")[0]
        log.error("the change is refused, and the fleet goes on as before: %s", self.last_error)
        for reply in replies:
            reply(cause)
