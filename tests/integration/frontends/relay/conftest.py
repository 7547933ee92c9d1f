import pytest

from tests.support.engine import Engine
from tests.support.fleet import Fleet, wait_until
from tests.support.http import CHAT, chat


class Pair:
    """A fleet before two stand-in engines that take their scripts from one queue, whichever is chosen."""

    def __init__(self, fleet, engines):
        self.fleet, self.engines = fleet, engines

    def reset(self):
        first, second = self.engines
        for engine in self.engines:
            engine.reset()
            engine.gap = 0
        # A success on each worker, so that the failures of several tests do not add up to its ejection.
        wait_until(lambda: self.fleet.http.post(CHAT, json=chat()) and first.seen and second.seen, "both to answer")
        self.fleet.wait_idle()
        first.seen.clear()
        self.scripts = second.scripts = first.scripts
        self.seen = second.seen = first.seen

    @property
    def running(self):
        return sum(engine.running for engine in self.engines)


@pytest.fixture(scope="module")
def running_pair(tmp_path_factory, request):
    with Engine() as first, Engine() as second:
        config = {
            "upstreams": [first.url, second.url],
            "policy": "round_robin",
            **getattr(request.module, "CONFIG", {}),
        }
        with Fleet(tmp_path_factory.mktemp("fleet"), config=config) as fleet:
            yield Pair(fleet, [first, second])


@pytest.fixture
def pair(running_pair):
    """Shared by a module, whose `CONFIG` adds to its settings. Every test must leave the load at zero."""
    running_pair.reset()
    yield running_pair
    running_pair.fleet.wait_idle()
    assert "Traceback" not in running_pair.fleet.log()
