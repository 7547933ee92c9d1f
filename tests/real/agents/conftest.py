"""Two frontends before two scripted engine processes, in a network namespace that has only loopback."""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess

import pytest

from tests.support.agent_engine import MODEL, AgentEngine, Script
from tests.support.fleet import Fleet, wait_until

_CLONE_NEWNET = 0x40000000
_COUNTERS = ("fleet_requests_total", "fleet_resumptions_total", "fleet_cut_streams_total")


class AgentFleet(Fleet):
    def __init__(self, directory, kind):
        (directory / "script").mkdir()
        self.script = Script(directory / "script")
        self.engines = [AgentEngine(self.script, kind) for _ in range(2)]
        flags = [flag for engine in self.engines for flag in ("--upstream", engine.url)]
        # Codex offers other tools to the models that it knows.
        aliases = {"gpt-5.5": MODEL, "gpt-6.1-sol": MODEL}
        super().__init__(directory, *flags, config={"aliases": aliases, "timeouts": {"heartbeat": 0.5}})

    def begin(self, answers, troubles=None):
        """Gives the model a new script, once both engines run."""
        self.script.write(answers, troubles)
        for engine in self.engines:
            engine.start()
        wait_until(lambda: self._healthy() == 2, "two healthy engines", 90)
        self._before = [self.metric(name) for name in _COUNTERS]

    def assert_served(self, requests, kills):
        """The client sent that many requests, so it repeated none, and each kill was met by a resumption."""
        wait_until(lambda: self._healthy() == 2 - kills, "the killed engine to leave")
        self.wait_idle()
        counts = [self.metric(name) - before for name, before in zip(_COUNTERS, self._before, strict=True)]
        assert counts == [requests, kills, 0]
        assert [engine.process.poll() for engine in self.engines].count(-signal.SIGKILL) == kills

    def _healthy(self):
        return sum(worker["state"] == "healthy" for worker in self.status()["workers"])


@pytest.fixture(scope="module")
def only_loopback():
    """Moves the test's thread, and so all that it starts, to a new namespace. It needs root."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as original:
        assert libc.unshare(_CLONE_NEWNET) == 0, f"no network namespace: {os.strerror(ctypes.get_errno())}"
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(original.fileno(), _CLONE_NEWNET) == 0


@pytest.fixture(scope="module")
def fleet_of(only_loopback, tmp_path_factory):
    """One fleet for each kind of engine, started when a test first needs it."""

    def start(kind):
        fleet = AgentFleet(tmp_path_factory.mktemp("fleet"), kind)
        for engine in fleet.engines:
            stack.enter_context(engine)
        return stack.enter_context(fleet)

    with contextlib.ExitStack() as stack:
        yield functools.cache(start)


@pytest.fixture
def fleet(request, fleet_of):
    return fleet_of(getattr(request, "param", "vllm"))
