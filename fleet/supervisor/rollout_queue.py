"""The start, reloads and scalings: each gets a plan, tries it, and ends in success or back on the plan before."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

from fleet.schema.tree import SettingsError
from fleet.settings.sources import Sources
from fleet.supervisor.core.specs import Plan
from fleet.supervisor.errors import StartError
from fleet.supervisor.planner.messages import Held, Order

Reply = Callable[[str | None], None]  # with the error, if any
_MAX_QUEUED = 64
_OVERTAKE_SECONDS = 10

log = logging.getLogger(__name__)


@dataclass
class _Request:
    sources: Sources | None  # None: those in force
    counts: dict[str, int] | None
    replies: list[Reply] = field(default_factory=list)


@dataclass
class _Attempt:
    sources: Sources
    plan: Plan
    replies: list[Reply]


class Changes:
    def __init__(
        self,
        sources: Sources,
        held: Held,
        place_order: Callable[[Order], Awaitable[Plan]],
        apply: Callable[[Plan, bool], None],
    ) -> None:
        """`apply(plan, trial)` hands a plan to the reconciler."""
        self.last_error = ""
        self._asked = False
        self._sources, self._held, self._place_order, self._apply = sources, held, place_order, apply
        self._models: set[str] = set()
        self._queue: list[_Request] = []
        self._wake = asyncio.Event()
        self._planning = False
        self._settled: _Attempt | None = None
        # A change does not wait for the one before it, which may be a slow roll that it is meant to correct.
        self._trials: list[_Attempt] = []

    @property
    def busy(self) -> bool:
        """With anything but the start."""
        return self._asked and bool(self._queue or self._planning or self._trials)

    def reload(self, reply: Reply) -> None:
        """The file is read now, so that a later, broken version of it cannot hide this one."""
        try:
            self._enqueue(_Request(self._sources.read_again(), None, [reply]))
        except SettingsError as error:
            self._refuse([reply], str(error))

    def scale(self, counts: dict[str, int], reply: Reply) -> None:
        self._enqueue(_Request(None, counts, [reply]))

    def add_models(self, models: Collection[str]) -> None:
        """Each is tried once by itself, and again with every later change."""
        if not self._models.issuperset(models):
            log.info("other nodes run %s; loading what it takes to tokenize for them", ", ".join(models))
            self._models.update(models)
            self._enqueue(_Request(None, {}))

    async def run(self) -> None:
        """Raises `SettingsError` or `StartError` when there is no first plan."""
        await self._try(_Request(self._sources, None), [])
        while True:
            self._planning = False
            await self._wake.wait()
            self._wake.clear()
            self._planning = True
            while self._queue:
                await self._serve(self._next_batch())

    def succeeded(self) -> None:
        """The reconciler has caught up with the latest plan."""
        if self._trials:
            trials, self._trials = self._trials, []
            if self._settled:
                log.info("the change is complete")
            self._settled = trials[-1]
            for reply in (reply for trial in trials for reply in trial.replies):
                reply(None)

    def failed(self, cause: str) -> bool:
        """Goes back one plan. False when there is none: the fleet cannot start."""
        failure = self._trials.pop()
        before = self._in_force()
        if before:
            self._refuse(failure.replies, cause)
            self._apply(before.plan, bool(self._trials))
        return before is not None

    def abandon(self) -> None:
        for replies in [request.replies for request in self._queue] + [trial.replies for trial in self._trials]:
            for reply in replies:
                reply("the fleet is stopping")
        self._queue, self._trials = [], []

    def _in_force(self) -> _Attempt | None:
        return self._trials[-1] if self._trials else self._settled

    def _enqueue(self, request: _Request) -> None:
        self._asked = True
        last = self._queue[-1] if self._queue else None
        if last and (last.sources, last.counts) == (request.sources, request.counts):
            last.replies += request.replies
        else:
            self._queue.append(request)
        if len(self._queue) > _MAX_QUEUED:
            self._refuse(self._queue.pop(0).replies, f"{_MAX_QUEUED} later changes are waiting")
        self._wake.set()

    def _next_batch(self) -> list[_Request]:
        """One scaling, or a run of reloads."""
        batch = [self._queue.pop(0)]
        while self._queue and batch[0].counts is None and self._queue[0].counts is None:
            batch.append(self._queue.pop(0))
        return batch

    async def _serve(self, batch: list[_Request]) -> None:
        """Only the last valid request of a batch is carried out. It answers for those before it."""
        while batch:
            request = batch.pop()
            try:
                if not await self._try_unless_overtaken(request, batch):
                    self._queue[:0] = [*batch, request]
                return
            except (SettingsError, StartError) as error:
                self._refuse(request.replies, str(error))

    async def _try_unless_overtaken(self, request: _Request, earlier: list[_Request]) -> bool:
        """A reload that is busy with a long download gives way to one with other settings."""
        trying = asyncio.create_task(self._try(request, earlier))
        try:
            while not (await asyncio.wait([trying], timeout=_OVERTAKE_SECONDS))[0]:
                later = self._queue[0].sources if self._queue else None
                if request.sources and later and later != request.sources:
                    return False
            trying.result()
            return True
        finally:
            trying.cancel()

    async def _try(self, request: _Request, earlier: list[_Request]) -> None:
        while True:
            base = self._in_force()
            sources = request.sources or (base.sources if base else self._sources)
            memory = base.plan.memory if base else {}
            order = Order(sources=sources, held=self._held, memory=memory, counts=request.counts, models=self._models)
            plan = await self._place_order(order)
            if self._in_force() is base:  # Otherwise what it builds on has failed meanwhile.
                break
        self._apply(plan, True)
        self.last_error = ""
        self._trials.append(_Attempt(sources, plan, [reply for each in (*earlier, request) for reply in each.replies]))
        if len(self._trials) > _MAX_QUEUED:
            oldest = self._trials.pop(0)
            self._trials[0].replies += oldest.replies

    def _refuse(self, replies: list[Reply], cause: str) -> None:
        self.last_error = cause.partition("\n")[0]
        log.error("the change is refused, and the fleet goes on as before: %s", self.last_error)
        for reply in replies:
            reply(cause)
