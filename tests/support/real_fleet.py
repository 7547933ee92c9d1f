"""A fleet in front of real engines, which are slow to start and to answer."""

import functools

import httpx
import psutil

from tests.support.fleet import Fleet, wait_until
from tests.support.real_engines import REPLY_SECONDS, START_SECONDS
from tests.support.real_requests import OpenStream, answer, counting, finish_reasons, text_of

TOKENS = 24  # of a stream that is interrupted after its first few


def worker_id(engine):
    return engine.url.removeprefix("http://")


@functools.cache
def undisturbed(server, path):
    """A server's first reply to the request that `RealFleet.open` sends."""
    return answer(server.http, path, counting(path, TOKENS))


def assert_undisturbed(opened, server):
    """Reads the rest of a stream. It must be one whole reply, with the text and the usage of the server's own."""
    stream = opened.finish()
    expected = undisturbed(server, opened.path)
    assert stream.is_whole, stream.raw[-1000:]
    assert (stream.text, finish_reasons(stream.events)) == (text_of(expected), ["length"])
    for count in ("prompt_tokens", "completion_tokens"):
        assert stream.usage[count] == expected["usage"][count]


def supervising(*entries):
    """The settings for these `engines` entries. Requests wait for as long as an engine may take to start."""
    return {"engines": list(entries), "timeouts": {"worker_wait": START_SECONDS}, "drain_timeout": REPLY_SECONDS}


def sample_sum(metrics, name):
    return sum(float(line.split()[-1]) for line in metrics.text.splitlines() if line.startswith(name))


class RealFleet(Fleet):
    def __init__(self, directory, *upstreams, config=None):
        flags = [flag for engine in upstreams for flag in ("--upstream", engine.url)]
        super().__init__(directory, *flags, config=config)
        self.http.timeout = START_SECONDS  # A request may wait for an engine's restart.

    def wait_ready(self, timeout=START_SECONDS):
        super().wait_ready(timeout)
        self.wait_healthy(timeout)

    def wait_healthy(self, timeout=REPLY_SECONDS):
        wait_until(lambda: {worker["state"] for worker in self.workers()} == {"healthy"}, "healthy workers", timeout)

    def workers(self):
        return self.status()["workers"]

    def worker(self, **fields):
        return next(worker for worker in self.workers() if fields.items() <= worker.items())

    def behind(self, worker, method, path, **options):
        """A request that goes straight to a worker, and must succeed."""
        headers = {} if worker["dp_rank"] is None else {"x-data-parallel-rank": str(worker["dp_rank"])}
        url = worker["url"] + path
        reply = httpx.request(method, url, headers=headers, timeout=REPLY_SECONDS, trust_env=False, **options)
        assert reply.status_code == 200, reply.text
        return reply

    def family_of(self, name):
        """The processes of a supervised engine, with its HTTP server first."""
        (row,) = (row for row in self.status()["processes"] if row["name"] == name)
        server = psutil.Process(row["pid"])
        return [server, *server.children(recursive=True)]

    def open(self, path, on=None):
        """A stream in progress. For one `on` a given engine, the policy must be round robin."""
        for _ in self.workers():
            opened = OpenStream(self.http, path, counting(path, TOKENS))
            if on is None or opened.worker == worker_id(on):
                return opened
            opened.close()
        raise AssertionError(f"no stream went to {on.url}")

    def selections(self, reply):
        """What the coordinator was told of each attempt and leg of a finished request."""
        self.wait_idle()
        return self.admin.get(f"/explain/{reply.headers['x-fleet-request-id']}").json()["selections"]

    def blamed(self, reply):
        """The roles of the attempts that counted against their worker."""
        return [selection["role"] for selection in self.selections(reply) if selection["outcome"] == "failed"]
