"""Fleets on loopback around a real etcd."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import sys

import pytest
import trustme

from coordinator.cluster.etcd.client import Etcd, EtcdError
from coordinator.cluster.nodes.claims import Claim, EtcdClaims, acquire
from ipc.settings.cluster import ClusterSettings
from tests.support.cluster import (
    cluster_of,
    complete,
    kill_coordinator,
    steady_load,
    streamed_text,
    wait_for_role,
    wait_for_workers,
)
from tests.support.engine import Engine, expected_text
from tests.support.etcd_server import EtcdServer
from tests.support.fleet import Fleet, free_port, wait_until
from tests.support.standins import Trtllm
from tests.support.standins.model import MODEL as STAND_IN
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.real

WORKERS = "/fleet/default/workers/"


@pytest.fixture
def etcd(tmp_path):
    with EtcdServer(tmp_path / "etcd") as server:
        yield server


@pytest.fixture
def engine(etcd):
    with Engine() as engine:
        etcd.put(WORKERS + "first", {"url": engine.url})
        yield engine


def warns(fleet, text):
    return any(text in warning for warning in fleet.status()["warnings"])


def test_workers_follow_their_keys_and_leases_and_a_bad_value_harms_nothing(tmp_path, etcd, engine):
    etcd.put("/fleet/other/workers/not-ours", {"url": "127.0.0.1:9"})
    with Fleet(tmp_path, "--etcd", etcd.url) as fleet, Engine() as leased:
        assert not fleet.pids("generator")
        etcd.put(WORKERS + "bad", "{")
        etcd.put(WORKERS + "leased", {"url": leased.url}, lease := etcd.grant(600))
        wait_for_workers(fleet, {"first": "healthy", "leased": "healthy"})
        assert warns(fleet, "'bad' in etcd is ignored")
        etcd.ctl("del", WORKERS + "first")
        wait_for_workers(fleet, {"leased": "healthy"})
        assert complete(fleet).headers["x-fleet-worker"] == "leased"
        etcd.ctl("lease", "revoke", lease)
        wait_for_workers(fleet, {})
        assert fleet.admin.get("/health").status_code == 503


def test_an_outage_changes_nothing_and_what_was_compacted_meanwhile_is_caught_up(tmp_path, etcd, engine):
    with Fleet(tmp_path, "--etcd", f"127.0.0.1:{free_port()}", "--etcd", etcd.url) as fleet, Engine() as later:
        with steady_load(lambda: complete(fleet)):
            etcd.process.send_signal(signal.SIGSTOP)
            wait_until(lambda: warns(fleet, "etcd is unavailable"), "status to say so")
            etcd.kill()
            kill_coordinator(fleet)
            assert "etcd is unavailable" in fleet.ctl("status").stdout
        url, etcd.url = etcd.url, f"http://127.0.0.1:{free_port()}"  # where the fleet does not look
        etcd.start()
        etcd.ctl("del", WORKERS + "first")
        etcd.put(WORKERS + "later", {"url": later.url})
        etcd.ctl("compact", str(json.loads(etcd.ctl("get", "/", "-w", "json"))["header"]["revision"]))
        etcd.kill()
        etcd.url = url
        etcd.start()
        wait_for_workers(fleet, {"later": "healthy"})
        wait_for_role(fleet, "leader", degraded=False)


def test_a_watch_from_a_compacted_revision_ends_rather_than_waits(etcd):
    async def scenario():
        async with contextlib.aclosing(Etcd([etcd.url], ClusterSettings())) as client, asyncio.timeout(20):
            return [events async for events in client.watch("/a", after=1)]

    for value in "123":
        etcd.put("/a", value)
    etcd.ctl("compact", "4")
    assert asyncio.run(scenario()) == []


def test_an_etcd_with_its_gateway_off_is_told_which_setting_to_change(tmp_path):
    async def list_keys(url):
        async with contextlib.aclosing(Etcd([url], ClusterSettings())) as client:
            await client.list("/fleet/")

    with EtcdServer(tmp_path, gateway=False) as etcd, pytest.raises(EtcdError, match="enable-grpc-gateway: true"):
        asyncio.run(list_keys(etcd.url))


def test_nodes_that_claim_at_once_get_different_ids(etcd):
    async def scenario():
        async with contextlib.aclosing(Etcd([etcd.url], ClusterSettings())) as client:
            return await asyncio.gather(*(acquire(EtcdClaims(client, "c"), Claim(str(n)), None) for n in range(12)))

    assert sorted(asyncio.run(scenario())) == list(range(12))


def test_a_node_keeps_its_id_through_an_outage_and_no_copy_or_sharer_gets_it(tmp_path, etcd, engine):
    state = tmp_path / "one" / "state"
    with Fleet(tmp_path / "one", "--etcd", etcd.url) as one:
        assert cluster_of(one)["node"] == 0
        with Fleet(tmp_path / "sharer", "--etcd", etcd.url, "--state-dir", state) as sharer:
            assert cluster_of(sharer)["node"] == 1
    shutil.copytree(state, tmp_path / "copy" / "state")
    with Fleet(tmp_path / "copy", "--etcd", etcd.url) as copy:
        assert cluster_of(copy)["node"] == 2
        assert copy.ctl("nodes", "release", 1).returncode == 0
    assert list(etcd.keys("/fleet/default/nodes/")) == ["0", "2"]
    assert not etcd.keys("/fleet/default/coordinators/")

    etcd.kill()
    with Fleet(tmp_path / "one", "--etcd", etcd.url) as one:
        assert cluster_of(one)["node"] == 0
        complete(one)
        # Were its id given away while it is cut off, it would stop serving as soon as it found out.
        url, etcd.url = etcd.url, f"http://127.0.0.1:{free_port()}"
        etcd.start().put("/fleet/default/nodes/0", {"token": "another"})
        etcd.kill()
        etcd.url = url
        etcd.start()
        wait_until(lambda: "another node has id 0" in one.status()["summary"], "the node to find out")
        assert one.http.post("/v1/completions", json={"prompt": "hi"}).status_code == 503


def test_a_second_node_joins_with_the_same_command_and_takes_over_with_the_admins_changes(tmp_path, etcd, engine):
    model = write_tiny_model(tmp_path / "model")
    flags, config = ("--etcd", etcd.url, "--model", model, "--engine", "sim"), {"cluster": {"lease_seconds": 3}}
    generators = ["node-0/generator-0", "node-1/generator-0"]

    def generate():
        reply = two.http.post("/v1/completions", json={"model": str(model), "prompt": "hi", "max_tokens": 30})
        assert reply.status_code == 200, reply.text

    with Fleet(tmp_path / "one", *flags, config=config) as one, Fleet(tmp_path / "two", *flags, config=config) as two:
        wait_for_workers(one, dict.fromkeys(["first", *generators], "healthy"))
        assert list(etcd.keys(WORKERS)) == ["first", *generators]
        assert two.ctl("workers", "drain", "first").returncode == 0
        with steady_load(generate):
            (old_lease,) = {lease_of(etcd, key) for key in (WORKERS + generators[1], "/fleet/default/coordinators/1")}
            kill_coordinator(two)
            wait_until(lambda: f"{old_lease:016x}" not in etcd.ctl("lease", "list"), "the old lease to expire")
            assert list(etcd.keys(WORKERS)) == ["first", *generators]
            # A generator of a standby stops only once the leader finds it idle.
            assert two.ctl("scale", "--generators", 2).returncode == 0
            assert two.ctl("scale", "--generators", 1).returncode == 0
            assert two.ctl("reload").returncode == 0
            assert one.ctl("down").returncode == 0
            wait_for_role(two, "leader", degraded=False)
            wait_for_workers(two, {"first": "draining", generators[1]: "healthy"})
        two.wait_idle()


def test_a_node_that_stops_lets_its_engine_finish_another_nodes_request(tmp_path, etcd):
    command = [sys.executable, "-m", "tests.support.engine", "--port", "{port}", "--gap", "0.05"]
    config = {"engines": [{"name": "words", "command": command}]}
    with (
        Fleet(tmp_path / "front", "--etcd", etcd.url, wait=False) as front,
        Fleet(tmp_path / "back", "--etcd", etcd.url, config=config) as back,
    ):
        front.wait_ready()
        body = {"prompt": "hi", "max_tokens": 80, "stream": True}
        with front.http.stream("POST", "/v1/completions", json=body) as reply:
            back.process.send_signal(signal.SIGTERM)
            assert streamed_text(reply.iter_lines()) == expected_text("hi", 80)
        assert back.process.wait(30) == 0
        wait_for_workers(front, {})


def test_a_leader_does_not_take_a_followers_lost_link_for_the_end_of_its_requests(tmp_path, etcd):
    command = [sys.executable, "-m", "tests.support.engine", "--port", "{port}", "--gap", "0.05"]
    with Fleet(
        tmp_path / "back", "--etcd", etcd.url, config={"engines": [{"name": "words", "command": command}]}
    ) as back:
        wait_for_role(back, "leader")
        with Fleet(tmp_path / "front", "--etcd", etcd.url) as front:
            wait_for_role(front, "standby")
            (coordinator,) = front.pids("coordinator")
            body = {"prompt": "hi", "max_tokens": 25, "stream": True}
            with front.http.stream("POST", "/v1/completions", json=body) as reply:
                os.kill(coordinator, signal.SIGKILL)
                back.process.send_signal(signal.SIGTERM)
                assert streamed_text(reply.iter_lines()) == expected_text("hi", 25)
            assert back.process.wait(30) == 0


def test_a_node_with_no_model_loads_the_tokenizers_of_other_nodes_generators(tmp_path, etcd):
    here, elsewhere = write_tiny_model(tmp_path / "here"), write_tiny_model(tmp_path / "back" / "only-there")
    body = {"model": str(here), "prompt": "hi", "max_tokens": 3}
    with (
        Fleet(tmp_path / "front", "--etcd", etcd.url, wait=False) as front,
        Fleet(tmp_path / "back", "--etcd", etcd.url, config={"model": "./only-there", "engine": "sim"}) as back,
    ):
        wait_until(lambda: "name a copy in `tokenizers`" in front.log(), "the advice")
        assert front.admin.get("/health").status_code == 503 and warns(front, "no tokenizer yet for ./only-there")
        back.write_config({"model": str(here), "engine": "sim"})
        assert back.ctl("reload").returncode == 0
        front.wait_ready()
        assert front.http.post("/v1/completions", json=body).status_code == 200

        front.write_config({"tokenizers": {"./only-there": str(elsewhere)}})
        back.write_config({"model": "./only-there", "engine": "sim"})
        assert front.ctl("reload").returncode == back.ctl("reload").returncode == 0
        front.wait_ready()
        assert front.openai().completions.create(**body | {"model": "./only-there"}).usage.completion_tokens == 3


def lease_of(etcd, key):
    return json.loads(etcd.ctl("get", key, "-w", "json"))["kvs"][0]["lease"]


def test_tls_and_credentials(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in "server", "client":
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / f"{name}.pem")
    access = {
        "etcd_ca_file": str(tmp_path / "ca.pem"),
        "etcd_cert_file": str(tmp_path / "client.pem"),
        "etcd_user": "fleet",
        "etcd_password": "right-password",
        "secret": "a secret that etcd never sees",
    }
    with EtcdServer(tmp_path / "etcd", tls=tmp_path) as etcd, Engine() as engine, Engine() as later:
        for command in (
            *("user add root:root", "user grant-role root root", "user add fleet:right-password", "role add fleet"),
            *("role grant-permission fleet --prefix readwrite /fleet/", "user grant-role fleet fleet", "auth enable"),
        ):
            etcd.ctl(*command.split())
        etcd.user = "root:root"
        etcd.put(WORKERS + "first", {"url": engine.url})
        for mistake, cause in (
            ({"etcd_password": "wrong-password"}, "authentication failed"),
            ({"etcd_user": None, "etcd_password": None}, "needs cluster.etcd_user"),
            ({"etcd_ca_file": None}, "not trusted"),
        ):
            with Fleet(tmp_path / cause, "--etcd", etcd.url, config={"cluster": access | mistake}, wait=False) as fleet:
                assert fleet.process.wait(60) != 0
                assert cause in fleet.log() and "-password" not in fleet.log()
        with Fleet(tmp_path / "fleet", "--etcd", etcd.url, config={"cluster": access}) as fleet:
            complete(fleet)
            etcd.kill()  # It forgets its tokens.
            etcd.start().put(WORKERS + "later", {"url": later.url})
            wait_for_workers(fleet, {"first": "healthy", "later": "healthy"})
            wait_until(lambda: not fleet.status()["warnings"], "no warning")
            assert access["secret"] not in etcd.ctl("get", "--prefix", "/")


def test_trtllm_workers_in_etcd_serve_once_at_their_floor(tmp_path, etcd):
    def register(worker, role, life):
        name, lease = f"{role}-{life}", etcd.grant(600)
        value = {"worker_id": name, "host": "127.0.0.1", "port": worker.port, "role": role}
        etcd.put(f"/trtllm-disagg//workers/{name}", value, lease)
        return lease

    config = {"disagg_cluster": {"cluster_uri": etcd.url.replace("http", "etcd")}}
    with Trtllm("prefill") as prefill, Trtllm("decode") as decode, Fleet(tmp_path, config=config, wait=False) as fleet:
        old_lease = register(decode, 1, "old")
        wait_until(lambda: "0 of the 1 prefill workers" in fleet.status()["summary"], "the floor to be named")
        register(decode, 1, "new")
        etcd.ctl("lease", "revoke", old_lease)
        register(prefill, 0, "only")
        fleet.wait_ready()
        reply = fleet.http.post("/v1/completions", json={"model": STAND_IN, "prompt": "hi", "max_tokens": 4})
        assert reply.status_code == 200 and decode.requests[-1].transferred
        info = fleet.http.get("/cluster_info").json()
        assert info["is_ready"] and [w["worker_id"] for w in info["current_workers"]["generation_servers"]] == ["1-new"]
        assert not etcd.keys("/fleet/")
