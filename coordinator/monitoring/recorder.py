"""Samples the traffic once a second and logs events, and keeps both in a file for the next coordinator."""

import asyncio
import logging
import time
from collections import Counter
from concurrent.futures import Executor, Future

import psutil
from msgspec import Struct, field

from coordinator.core.coordinator import Coordinator
from coordinator.monitoring.events import Event, EventLog
from coordinator.monitoring.history import RECENT_SECONDS, History, Point
from coordinator.monitoring.problems import Recent, is_stalled
from coordinator.monitoring.traffic import counts_of
from ipc import metrics, shortage
from ipc.counters import CounterReader
from ipc.request_log import RequestLogReader, RequestLogWriter
from ipc.rundir import HISTORY_FILE
from ipc.state_file import StateFile

_SAMPLE_SECONDS = 1.0
_LOST_STATUS = 502  # what a proxy in front of the fleet would report

log = logging.getLogger(__name__)


class _Saved(Struct, tag=1, tag_field="version"):
    history: History = field(default_factory=History)
    events: EventLog = field(default_factory=EventLog)


class Recorder:
    """Events are found on the event loop. The history and the file belong to `thread`."""

    def __init__(
        self, coordinator: Coordinator, counters: CounterReader, requests: RequestLogReader, thread: Executor
    ) -> None:
        child = coordinator.child
        self._coordinator = coordinator
        self._counters = counters
        self._requests = requests
        self._lost = RequestLogWriter(child.boot.counters_fd, child.boot.shard)
        self._thread = thread
        self._file = StateFile(child.run_dir.path / HISTORY_FILE, _Saved)
        saved = self._file.read_or(_Saved())
        self._history = saved.history
        self._events = saved.events
        self._has_new_events = False
        self._can_save = True
        self._recent: Recent | None = None
        self._sampling = self._start_sample()
        coordinator.on_publish.append(self._find_events)
        asyncio.get_running_loop().call_later(_SAMPLE_SECONDS, self._tick)

    @property
    def events(self) -> list[Event]:
        return self._events.events

    @property
    def points(self) -> list[Point]:
        return self._history.points

    def recent(self) -> Recent:
        """For the thread. It is worked out once for each sample, and only if someone asks."""
        if self._recent is None:
            now = time.time()
            window = self._history.window(RECENT_SECONDS)
            stalled = Counter(record.model for record in self._requests.open_records() if is_stalled(record, now))
            self._recent = Recent(self._history.traffic(window), window.failures(), stalled, window.total("hang_ups"))
        return self._recent

    def _tick(self) -> None:
        if self._coordinator.shut_down:
            return
        asyncio.get_running_loop().call_later(_SAMPLE_SECONDS, self._tick)
        self._count_lost_requests()
        self._find_events()
        if self._sampling.done():
            finished = self._sampling
            self._sampling = self._start_sample()
            finished.result()  # Has the loop log a bug.

    def _find_events(self) -> None:
        coordinator = self._coordinator
        details = {name: record.detail for name, record in coordinator.registry.records.items()}
        if self._events.observe(time.time(), coordinator.topology, coordinator.process_table, details):
            self._has_new_events = True

    def _count_lost_requests(self) -> None:
        """Counts the requests of a frontend that died, which could not count them itself."""
        counters = self._coordinator.child.counters
        for record in self._requests.take_lost(psutil.pid_exists):
            if not record.model and (routing := self._coordinator.router.explain(record.id)):
                record.model = routing["timeline"]["model"]  # It was too young to have been described.
            counters.add(metrics.REQUESTS, record.route, record.model, str(_LOST_STATUS))
            counters.add(metrics.FAILURES, record.model, "frontend_lost", str(_LOST_STATUS))
            record.status = _LOST_STATUS
            record.cause = "frontend_lost"
            record.message = "The frontend that held the request died, and the client's connection broke."
            record.seconds = max(0.0, time.time() - record.arrived_at)
            self._lost.add(record)

    def _start_sample(self) -> Future[None]:
        events = self._events.copy()
        must_save = self._has_new_events
        self._has_new_events = False
        return self._thread.submit(self._sample, self._coordinator.authority.queue_length(), events, must_save)

    def _sample(self, queued: int, events: EventLog, must_save: bool) -> None:
        counts = counts_of(self._counters.read(()))
        has_new_point = self._history.sample(time.time(), counts, self._requests.count_open(), queued)
        self._recent = None
        if (has_new_point or must_save) and not self._coordinator.shut_down:
            self._save(_Saved(self._history, events))

    def _save(self, saved: _Saved) -> None:
        try:
            self._file.write(saved)
        except OSError as error:
            if lack := shortage.shown_by(error):
                shortage.report(lack)
            elif self._can_save:
                log.warning("cannot save the page's charts and events for the next coordinator: %s", error)
            self._can_save = False
        else:
            self._can_save = True
