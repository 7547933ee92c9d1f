"""What tests of several fleets share."""

import contextlib
import json
import os
import signal
import socket
import threading

from tests.support.engine import MODEL, expected_text
from tests.support.fleet import free_port, wait_until


def free_cluster_port():
    """A port whose next two are free as well."""
    while True:
        port = free_port()
        with contextlib.suppress(OSError), contextlib.ExitStack() as probes:
            for offset in 1, 2:
                probes.enter_context(socket.create_server(("127.0.0.1", port + offset)))
            return port


def cluster_of(fleet):
    return fleet.status()["cluster"]


def workers_of(fleet):
    return {worker["id"]: worker["state"] for worker in fleet.status()["workers"]}


def wait_for_workers(fleet, expected):
    seen = []
    try:
        wait_until(lambda: seen.append(workers_of(fleet)) or seen[-1] == expected)
    except AssertionError:
        assert seen[-1:] == [expected]


def wait_for_role(fleet, role, **facts):
    wanted = {"role": role, **facts}
    wait_until(lambda: wanted.items() <= cluster_of(fleet).items(), f"a node to be {wanted}")


def complete(fleet, prompt="hello", tokens=4, model=MODEL):
    """Checks the stand-in engine's text, and returns the reply."""
    reply = fleet.http.post("/v1/completions", json={"model": model, "prompt": prompt, "max_tokens": tokens})
    assert reply.status_code == 200, reply.text
    assert reply.json()["choices"][0]["text"] == expected_text(prompt, tokens)
    return reply


def streamed_text(lines):
    events = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    assert events.pop() == "[DONE]", events[-1:]
    return "".join(choice["text"] for event in events for choice in json.loads(event)["choices"])


def kill_coordinator(fleet):
    (pid,) = fleet.pids("coordinator")
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: fleet.pids("coordinator") not in ([], [pid]), "a new coordinator")


@contextlib.contextmanager
def steady_load(*requests):
    """Repeats each of those functions meanwhile. None may ever fail."""
    stop, failures, counts = threading.Event(), [], [0] * len(requests)

    def repeat(index):
        while not stop.wait(0.02):
            try:
                requests[index]()
                counts[index] += 1
            except Exception as error:
                failures.append(error)

    threads = [threading.Thread(target=repeat, args=(index,)) for index in range(len(requests))]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: all(counts) or failures, "the first replies")
        yield
        before = list(counts)
        wait_until(lambda: all(map(int.__gt__, counts, before)) or failures, "further replies")
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert not failures
