"""Events that strain a fleet without ending any process, each with its own check."""

import contextlib
import json
import resource
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.chaos.clients import KEY_HEADER
from tests.support.engine import expected_text
from tests.support.fleet import wait_until
from tests.support.http import CHAT, COMPLETIONS, RawClient, post_bytes

BULK = "bulk"  # the model of the engine that these events script
LIMITED_KEY, KEY_LIMIT = "key-with-a-limit", 3
BODY_BUDGET = 48 * 2**20
CLIENT_TIMEOUT = 3
LIVENESS_TIMEOUT = 5
_PATIENCE = 120


class Faults:
    """A base of `Events`."""

    def __init__(self, fleet, bulk_engine, on_demand):
        self._fleet = fleet
        self._bulk = bulk_engine
        self._on_demand = on_demand
        self._shortages = []  # (start, end, whether connections may break, the words of an excused refusal)

    def excuses_refusal(self, loss):
        """Whether the fleet was short of something then, and said so."""
        return not loss.silent and any(
            start <= loss.at and loss.began <= end and (words in loss.cause or (loss.connection and breaks))
            for start, end, breaks, words in self._shortages
        )

    def delete_run_dir(self):
        coordinator = self._fleet.pids("coordinator")
        shutil.rmtree(self._fleet.run_dir, ignore_errors=True)  # The fleet may be making it again already.
        wait_until(lambda: self._fleet.ctl("status").returncode == 0, "fleetctl to find the fleet", _PATIENCE)
        result = self._fleet.ctl("reload")
        assert result.returncode == 0, result.stderr
        wait_until(lambda: self._fleet.pids("coordinator") not in ([], coordinator), "a new coordinator", _PATIENCE)

    def stop_supervisor(self):
        """One frontend's access log fills its pipe many times over, and every request is still answered."""
        request = post_bytes(f"/no/such/route/{'x' * 150}", {}, KEY_HEADER)
        refused = _bulk_request(COMPLETIONS, model="unknown")
        with _frozen(psutil.Process(self._fleet.process.pid)), RawClient(self._fleet.port, _PATIENCE) as client:
            for _ in range(60):
                client.send((request + refused) * 8)
                assert [client.read_reply()[0] for _ in range(16)] == [404] * 16

    def strain_key_limit(self, trouble):
        """Before, during and after the coordinator's `freeze` or `kill`, the excess gets 429 and no more run."""
        request = _bulk_request(COMPLETIONS, b"x-api-key: %b\r\n" % LIMITED_KEY.encode())
        with self._holding_requests(), contextlib.ExitStack() as clients:

            def send(count):
                return [
                    clients.enter_context(RawClient(self._fleet.port, _PATIENCE)).send(request) for _ in range(count)
                ]

            send(KEY_LIMIT - 1)
            wait_until(lambda: self._bulk.running == KEY_LIMIT - 1, "the key's first requests to run", _PATIENCE)
            coordinator = psutil.Process(*self._fleet.pids("coordinator"))
            with _frozen(coordinator):
                if trouble == "kill":
                    coordinator.kill()
                excess = send(7)
                wait_until(lambda: sum(each.has_reply() for each in excess) >= 6, "the excess to be refused", _PATIENCE)
            self._fleet.wait_ready()
            refused = [*(each for each in excess if each.has_reply()), *send(6)]
            assert [each.read_reply()[0] for each in refused] == [429] * 12
            wait_until(lambda: self._bulk.running == KEY_LIMIT, "the key to use all of its limit", _PATIENCE)
            assert self._bulk.most_running == KEY_LIMIT

    def send_large_bodies(self):
        """Three times the budget at once: each gets its answer or a 503, and no frontend passes its bound."""
        padding = "a" * (BODY_BUDGET // 8)
        chat = _bulk_request(CHAT, messages=[{"role": "user", "content": "Hi"}], max_tokens=2, padding=padding)
        response = _bulk_request("/v1/responses", input="Hi", max_output_tokens=2, store=False, padding=padding)
        frontends = [psutil.Process(pid) for pid in self._fleet.pids("frontend")]
        bounds = [frontend.memory_info().rss + 1.5 * BODY_BUDGET for frontend in frontends]

        def send(request):
            with RawClient(self._fleet.port, _PATIENCE) as client:
                status, _, body = client.send(request).read_reply()
            is_answered = status == 200 and expected_text("Hi", 2).encode() in body
            assert is_answered or (status == 503 and b"body_budget_bytes" in body), (status, body[:300])

        def has_ended(replies):
            for frontend, bound in zip(frontends, bounds, strict=True):
                assert frontend.memory_info().rss < bound, f"{frontend} passed {bound / 2**20:.0f} MB"
            return all(reply.done() for reply in replies)

        with self._shortage("body_budget_bytes"), ThreadPoolExecutor(24) as pool:
            replies = [pool.submit(send, request) for request in (chat, response) * 12]
            wait_until(lambda: has_ended(replies), "the large bodies' replies", _PATIENCE, interval=0.01)
        self._bulk.reset()
        for reply in replies:
            reply.result()

    def hang_up_behind_a_pipeline(self):
        with self._holding_requests():
            with RawClient(self._fleet.port, _PATIENCE) as client:
                client.send(_bulk_request(COMPLETIONS) * 40)
                wait_until(lambda: self._bulk.running, "the first request to run", _PATIENCE)
            wait_until(lambda: not self._bulk.running, "the engine to see the hang-up")
            assert len(self._bulk.seen) == 1

    def read_slowly(self):
        """A client that reads a little at a time gets all of its reply, while one that stops is reset."""
        reply = json.dumps({"text": "a" * 6 * 2**20}).encode()
        self._bulk.default_script = lambda visit: visit.send_json(reply)
        with self._narrow_client() as stalled, self._narrow_client() as steady:
            received = steady.recv(4096)
            until = time.monotonic() + CLIENT_TIMEOUT + 1
            while time.monotonic() < until:
                time.sleep(0.05)
                received += steady.recv(4096)
            with steady.makefile("rb") as rest:
                assert (received + rest.read()).endswith(reply)
            wait_until(lambda: stalled.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), "a reset", _PATIENCE)
        self._bulk.reset()

    def starve_of_descriptors(self, role):
        """The process can open nothing for longer than an engine may fail its probes, and no engine is blamed."""
        process = psutil.Process(self._fleet.process.pid if role == "supervisor" else self._fleet.pids(role)[0])
        limits = process.rlimit(resource.RLIMIT_NOFILE)
        engines = self._steady_engines()
        with self._shortage("out of file descriptors", breaks_connections=role == "frontend"):
            process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                time.sleep(LIVENESS_TIMEOUT + 1)
            finally:
                process.rlimit(resource.RLIMIT_NOFILE, limits)
        workers = wait_until(self._fleet.status, "the status", _PATIENCE)["workers"]
        steady = (worker for worker in workers if not worker["id"].startswith(self._on_demand))
        assert {worker["state"] for worker in steady} <= {"healthy", "draining"}, workers
        assert self._steady_engines() == engines

    def _steady_engines(self):
        """The pids of those that are not loaded on demand."""
        rows = (row for row in self._fleet.status()["processes"] if row["role"] == "engine" and row["state"] == "ready")
        return {row["pid"] for row in rows if not row["name"].startswith(self._on_demand)}

    @contextlib.contextmanager
    def _shortage(self, words, breaks_connections=False):
        start = time.monotonic()
        try:
            yield
        finally:
            self._shortages.append((start, time.monotonic(), breaks_connections, words))

    @contextlib.contextmanager
    def _holding_requests(self):
        self._bulk.reset()
        self._bulk.default_script = lambda visit: visit.wait_for_hang_up(10 * _PATIENCE)
        yield

        def is_idle():
            workers = self._fleet.status()["workers"]
            return not (self._bulk.running or any(each["in_flight"] for each in workers if BULK in each["models"]))

        wait_until(is_idle, "the held requests to end", _PATIENCE)
        self._bulk.reset()

    @contextlib.contextmanager
    def _narrow_client(self):
        """Has asked for a reply, of which its kernel takes in only a little."""
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.settimeout(_PATIENCE)
            client.connect(("127.0.0.1", self._fleet.port))
            client.sendall(_bulk_request(COMPLETIONS, KEY_HEADER + b"connection: close\r\n"))
            yield client


def _bulk_request(path, headers=KEY_HEADER, **fields):
    return post_bytes(path, {"model": BULK, **({"prompt": "Hi"} if path == COMPLETIONS else {}), **fields}, headers)


@contextlib.contextmanager
def _frozen(process):
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
