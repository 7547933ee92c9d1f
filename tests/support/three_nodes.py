"""Three nodes on a bridge, each in its own network namespace, under load. `test_three_nodes.py` runs it.

etcd and the clients sit on the bridge itself. A node that is cut off loses every packet but its clients'.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
from tokenizers import Tokenizer

from fleet.generator.engines.sim import continuation
from ipc.snowflake import Snowflake
from tests.support.cluster import cluster_of, streamed_text, workers_of
from tests.support.engine import MODEL, expected_text
from tests.support.etcd_server import EtcdServer
from tests.support.fleet import Fleet, wait_until
from tests.support.tiny_model import write_tiny_model

BRIDGE = "10.77.0.1"
TOKENS, TOKEN_SECONDS = 30, 0.02


def run(command, text=None):
    subprocess.run(command.split(), input=text, text=True, check=True)


class Node(Fleet):
    def __init__(self, number, directory, model, etcd):
        self.number, self.name, self.address = number, f"n{number}", f"10.77.0.{10 + number}"
        engine = [sys.executable, "-m", "tests.support.engine", "--host", "0.0.0.0", "--port", "{port}"]
        config = {
            "host": "0.0.0.0",
            "model": str(model),
            "engine": "sim",
            "engine_options": {"decode_tokens_per_second": 1 / TOKEN_SECONDS},
            "engines": [
                {"name": "words", "command": [*engine, "--gap", str(TOKEN_SECONDS)], "host": "0.0.0.0", "api_key": "k"}
            ],
            "limits": {"max_in_flight": 64},
        }
        env = {"FLEET_CLUSTER_SECRET": "the same on every node"}
        super().__init__(directory / self.name, "--etcd", etcd.url, config=config, env=env, wait=False)
        self.prefix = ["ip", "netns", "exec", self.name]
        self.http = httpx.Client(base_url=f"http://{self.address}:{self.port}", timeout=60, trust_env=False)
        transport = httpx.HTTPTransport(uds=str(self.run_dir / "coordinator.sock"))
        self.admin = httpx.Client(base_url="http://fleet", transport=transport, timeout=10)
        self.dead_since = None
        run(f"ip netns add {self.name}")
        run(f"ip link add {self.name} type veth peer name eth0 netns {self.name}")
        run(f"ip link set {self.name} master bridge0 up")
        for command in (f"addr add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            run(f"ip -n {self.name} {command}")

    def cut_off(self):
        rules = f"""table inet cut {{
            chain inward {{ type filter hook input priority 0; iif eth0 tcp dport != {self.port} drop; }}
            chain outward {{ type filter hook output priority 0; oif eth0 tcp sport != {self.port} drop; }}
        }}\n"""
        run(f"ip netns exec {self.name} nft -f -", rules)

    def lose_etcd(self, etcd):
        port = etcd.url.rpartition(":")[2]
        rules = f"""table inet cut {{
            chain inward {{ type filter hook input priority 0; ip saddr {BRIDGE} tcp sport {port} drop; }}
            chain outward {{ type filter hook output priority 0; ip daddr {BRIDGE} tcp dport {port} drop; }}
        }}\n"""
        run(f"ip netns exec {self.name} nft -f -", rules)

    def reconnect(self):
        run(f"ip netns exec {self.name} nft delete table inet cut")

    def lose_power(self):
        """No other node sees a connection close."""
        self.dead_since = time.monotonic()
        self.cut_off()
        for process in self.tree():
            with contextlib.suppress(Exception):
                process.kill()
        self.process.wait()

    def power_on(self):
        self.reconnect()
        self.__enter__()
        self.wait_ready()
        self.dead_since = None


@dataclass
class Result:
    node: Node
    began: float
    seconds: float
    request_id: int | None = None
    worker: str = ""
    error: str = ""


class Load:
    """One stream per model and node, and one plain request per node, at all times. No client retries."""

    def __init__(self, nodes, model):
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.expected = {
            MODEL: expected_text,
            str(model): lambda text, count: tokenizer.decode(continuation(model, tokenizer.encode(text).ids, count)),
        }
        self.results, self.wrong, self._stop, self._serials = [], [], threading.Event(), itertools.count()
        self._last_began = {}
        kinds = self._kinds = [(MODEL, True), (str(model), True), (MODEL, False)]
        self._threads = [
            threading.Thread(target=self._repeat, args=(node, *kind), daemon=True) for node in nodes for kind in kinds
        ]
        for thread in self._threads:
            thread.start()

    def stop(self):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def wait_for_replies(self, nodes):
        """Until every client of those nodes has sent a request from now on, and had its reply."""
        now = time.monotonic()
        wait_until(
            lambda: all(self._last_began.get((n, *kind), 0) > now for n in nodes for kind in self._kinds), timeout=60
        )

    def _repeat(self, node, model, stream):
        while not self._stop.wait(0.01):
            if node.dead_since is None:
                self.results.append(result := self._request(node, model, stream))
                self._last_began[node, model, stream] = result.began

    def _request(self, node, model, stream):
        prompt, result = f"request {next(self._serials)}", Result(node, time.monotonic(), 0)
        body = {"model": model, "prompt": prompt, "max_tokens": TOKENS, "stream": stream}
        try:
            reply = node.http.post("/v1/completions", json=body)
            result.request_id, result.worker = (
                int(reply.headers["x-fleet-request-id"]),
                reply.headers.get("x-fleet-worker"),
            )
            assert reply.status_code == 200, reply.text
            text = streamed_text(reply.text.splitlines()) if stream else reply.json()["choices"][0]["text"]
            if text != self.expected[model](prompt, TOKENS):
                self.wrong.append((prompt, text))
        except httpx.TransportError as error:
            result.error = "" if node.dead_since else repr(error)
        except (AssertionError, KeyError) as error:
            result.error = f"{model}: {error!r}"
        result.seconds = time.monotonic() - result.began
        return result


def decided_by(leader, nodes):
    """Whether `leader` decides for exactly those nodes."""
    views = [cluster_of(node) for node in nodes]
    linked = {entry["id"] for entry in views[nodes.index(leader)]["nodes"] if entry["linked"]}
    return all(view["deciding"] == leader.id for view in views) and linked == {node.id for node in nodes}


def whole(leader, nodes):
    healthy = all(list(workers_of(node).values()) == ["healthy"] * 2 * len(nodes) for node in nodes)
    return decided_by(leader, nodes) and healthy and not any(cluster_of(node)["degraded"] for node in nodes)


def check_load_is_exact(nodes, models):
    def loads():
        return [sum(worker["in_flight"] for worker in node.status()["workers"]) for node in nodes]

    wait_until(lambda: loads() == [0] * len(nodes), "no load")
    with contextlib.ExitStack() as streams:
        for node, model in itertools.product(nodes, models):
            body = {"model": model, "prompt": "held", "max_tokens": 5000, "stream": True}
            assert streams.enter_context(node.http.stream("POST", "/v1/completions", json=body)).status_code == 200
        assert loads() == [len(nodes) * len(models)] * len(nodes)
    wait_until(lambda: loads() == [0] * len(nodes), "no load")


def storm(nodes, etcd, load):
    first, second, third = nodes

    @contextlib.contextmanager
    def phase(name, serving):
        began = time.monotonic()

        def until(what, condition):
            wait_until(condition, what, timeout=60)
            print(f"  {time.monotonic() - began:5.1f} s  {what}", flush=True)

        print(name, flush=True)
        yield until
        load.wait_for_replies(serving)
        results = [result for result in load.results if result.began + result.seconds > began]
        print(f"  {max(result.seconds for result in results):5.1f} s  the slowest of {len(results)} requests")

    with phase("Undisturbed", nodes):
        load.wait_for_replies(nodes)
    with phase("The leader's machine dies", [second, third]) as until:
        first.lose_power()
        until("one coordinator decides again", lambda: decided_by(second, [second, third]))
        until("etcd names it the leader", lambda: cluster_of(second)["role"] == "leader")
    with phase("It starts again", nodes) as until:
        first.power_on()
        until("it is a standby, and all workers are healthy", lambda: whole(second, nodes))
    with phase("The leader is cut off", nodes) as until:
        second.cut_off()
        until("one coordinator decides for the others", lambda: decided_by(third, [first, third]))
        until("it decides for itself alone, and says so", lambda: decided_by(second, [second]) and degraded(second))
        until("etcd names the new leader", lambda: cluster_of(third)["role"] == "leader")
    with phase("It is reconnected", nodes) as until:
        second.reconnect()
        until("it is a standby, and all workers are healthy", lambda: whole(third, nodes))
    with phase("The leader loses only etcd", nodes) as until:
        third.lose_etcd(etcd)
        until("it follows the new leader, and says why", lambda: decided_by(first, nodes) and degraded(third))
        third.reconnect()
        until("it has etcd again", lambda: whole(first, nodes))
    with phase("etcd dies", nodes) as until:
        etcd.kill()
        until("every node says so", lambda: all(map(degraded, nodes)))
        load.wait_for_replies(nodes)
        assert decided_by(first, nodes)
    with phase("The leader's machine dies too", [second, third]) as until:
        first.lose_power()
        until("one coordinator decides again", lambda: decided_by(second, [second, third]))
    with phase("It starts again, with etcd still dead", nodes) as until:
        first.power_on()
        until("one coordinator decides for all", lambda: any(decided_by(node, nodes) for node in nodes))
    with phase("etcd starts again", nodes) as until:
        etcd.start()
        until("the cluster is whole", lambda: whole(second, nodes))


def degraded(node):
    status = node.status()
    return status["cluster"]["degraded"] and any("etcd is unavailable" in text for text in status["warnings"])


def main(directory):
    assert os.getpid() == 1, "this changes mounts and networks, so it runs only in namespaces of its own"
    run("mount -t tmpfs tmpfs /run")
    for command in ("link set lo up", "link add bridge0 type bridge", f"addr add {BRIDGE}/24 dev bridge0"):
        run(f"ip {command}")
    run("ip link set bridge0 up")
    model = write_tiny_model(directory / "model")
    etcd = EtcdServer(directory / "etcd", BRIDGE).start()
    nodes = [Node(number, directory, model, etcd).__enter__() for number in range(3)]
    for node in nodes:
        node.wait_ready()
        node.id = cluster_of(node)["node"]
    # They started at once, so their order is whichever etcd saw.
    line = etcd.ctl("get", "--prefix", "/fleet/default/coordinators/", "--keys-only", "--sort-by=CREATE").split()
    nodes.sort(key=lambda node: line.index(f"/fleet/default/coordinators/{node.id}"))
    assert sorted(node.id for node in nodes) == [0, 1, 2]
    wait_until(lambda: whole(nodes[0], nodes), "the cluster to form")

    load = Load(nodes, model)
    storm(nodes, etcd, load)
    load.stop()
    check_load_is_exact(nodes, load.expected)

    answered = [result for result in load.results if result.request_id]
    failed = [f"{result.node.name}: {result.error}" for result in load.results if result.error]
    lost = sum(not result.request_id and not result.error for result in load.results)
    print(f"{len(answered)} replies, {len(load.wrong)} wrong, {len(failed)} failed, {lost} lost with their own node")
    assert not load.wrong, load.wrong
    assert not failed, failed
    assert len({result.request_id for result in answered}) == len(answered)
    assert all(Snowflake.parse(result.request_id).node == result.node.id for result in answered)
    assert [cluster_of(node)["node"] for node in nodes] == [node.id for node in nodes]
    for node in nodes:
        used = {result.worker for result in answered if result.node is node and result.worker}
        assert {name.partition("/")[2] for name in used if not name.startswith(f"node-{node.id}/")} == {
            "generator-0",
            "words-0",
        }


if __name__ == "__main__":
    main(Path(sys.argv[1]))
