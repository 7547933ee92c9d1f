"""A fleet that runs an earlier release moves to this code by `fleetctl upgrade`, under clients that never retry."""

import contextlib

import pytest
from tokenizers import Tokenizer

from fleet.generator.engines.sim import continuation
from tests.support.cluster import free_cluster_port, streamed_text, wait_for_role, wait_for_workers, workers_of
from tests.support.engine import MODEL, Engine, expected_text
from tests.support.fleet import Fleet, wait_until
from tests.support.releases import Installation
from tests.support.supervised_fleet import Traffic, stand_in, succeeds


@pytest.fixture(scope="module")
def generated_text(model_dir):
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    return lambda prompt, count: tokenizer.decode(continuation(model_dir, tokenizer.encode(prompt).ids, count))


def upgrade(fleet, installation):
    """Installs this code and upgrades. Checks that all of Fleet's processes but the supervisor were replaced."""
    roles = ("frontend", "coordinator", "proxy", "generator")
    before = {role: fleet.pids(role) for role in roles}
    installation.upgrade()
    assert "The supervisor is of an earlier release, which cannot replace itself" in succeeds(fleet.ctl("upgrade"))
    fleet.wait_ready()
    for role in roles:
        after = fleet.pids(role)
        assert len(after) == len(before[role]), role
        assert not set(after) & set(before[role]), role


def test_an_upgrade_moves_all_but_the_supervisor(release, tmp_path, model_dir, generated_text):
    installation = Installation(release, tmp_path)
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(Engine(gap=0.02))
        added = stack.enter_context(Engine("added"))
        config = {
            "upstreams": [upstream.url],
            "engines": [stand_in("--gap", "0.02")],
            "model": str(model_dir),
            "engine": "sim",
            "generators": 1,
        }
        fleet = stack.enter_context(Fleet(tmp_path, config=config, env=installation.env))
        succeeds(fleet.ctl("workers", "add", added.url))
        workers = dict.fromkeys(workers_of(fleet), "healthy")
        wait_for_workers(fleet, workers)
        engine_pids = fleet.pids("engine")

        with Traffic(fleet) as relayed, Traffic(fleet, str(model_dir), generated_text, tokens=60) as generated:
            relayed.flows()
            generated.flows()
            body = {"model": MODEL, "prompt": "a long one", "max_tokens": 300, "stream": True}
            with fleet.http.stream("POST", "/v1/completions", json=body) as long_reply:
                upgrade(fleet, installation)
                assert streamed_text(long_reply.iter_lines()) == expected_text("a long one", 300)
            generated.flows()

        wait_for_workers(fleet, workers)
        assert fleet.pids("engine") == engine_pids
        if release.name == "5c0fc0f":
            assert {row["version"] for row in fleet.status()["processes"]} == {None}
            for command in "restart", "logs":
                assert "restart the fleet" in fleet.ctl(command, "words-0").stderr
            assert "restart the fleet" in fleet.admin.get("/processes/words-0/log").json()["error"]
        sent = relayed.done + generated.done + 1
        wait_until(lambda: fleet.metric("fleet_requests_total") == sent, "both releases' requests to be counted")
        fleet.wait_idle()
        succeeds(fleet.ctl("down"))
        assert fleet.process.wait(60) == 0
        assert "Traceback" not in fleet.log()


def test_a_cluster_upgrades_node_by_node_while_kv_moves_between_releases(release, tmp_path, model_dir, generated_text):
    port = free_cluster_port()
    shared = {"model": str(model_dir), "engine": "sim", "generators": 0, "http_workers": 1}
    secret = {"secret": "the same on every node"}
    configs = {
        "host": {"cluster": {"port": port, **secret}, "prefill_generators": 1},
        "guest": {"cluster": {"coordinator_url": f"127.0.0.1:{port}", **secret}, "decode_generators": 1},
    }
    installations = {}
    nodes = {}
    with contextlib.ExitStack() as stack:
        for name, config in configs.items():
            (tmp_path / name).mkdir()
            installations[name] = Installation(release, tmp_path / name)
            fleet = Fleet(tmp_path / name, config=shared | config, env=installations[name].env, wait=False)
            nodes[name] = stack.enter_context(fleet)
        host, guest = nodes.values()

        def check_that_kv_moves():
            for node in host, guest:
                node.wait_ready()
                wait_for_workers(node, {"node-0/prefill-0": "healthy", "node-1/decode-0": "healthy"})
            wait_for_role(guest, "standby", degraded=False)
            moved = guest.metric("fleet_kv_transfer_bytes_total")
            for node in host, guest:
                prompt = f"{moved} on {node.port}: " + "a long prompt " * 40
                reply = node.http.post("/v1/completions", json={"model": str(model_dir), "prompt": prompt})
                assert reply.json()["choices"][0]["text"] == generated_text(prompt, 16)
            wait_until(lambda: guest.metric("fleet_kv_transfer_bytes_total") > moved, "KV to be counted")

        check_that_kv_moves()
        for name in nodes:
            with Traffic(guest, str(model_dir), generated_text, tokens=60):
                upgrade(nodes[name], installations[name])
            check_that_kv_moves()
        assert "Traceback" not in host.log() + guest.log()
