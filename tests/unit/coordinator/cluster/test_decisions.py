"""The cluster's decisions, with no I/O."""

import asyncio
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.cluster.discovery import etcd_workers, trtllm
from coordinator.cluster.discovery.endpoint_slices import EndpointSlice, read_slices
from coordinator.cluster.discovery.result import DiscoveryResult
from coordinator.cluster.etcd.client import KeyValue
from coordinator.cluster.nodes.claims import Claim, ClaimError, FileClaims, acquire, holds
from coordinator.cluster.nodes.election_order import Peer, ahead_of, better_than, read_order
from coordinator.cluster.nodes.messages import NodeState
from coordinator.cluster.nodes.table import NodeTable
from ipc.settings.cluster import ClusterSettings
from ipc.workers import WorkerSpec

TEMPLATE = WorkerSpec(id="", api_key="ours")


def in_etcd(values):
    encoded = {
        name: value if isinstance(value, bytes) else json.dumps(value).encode() for name, value in values.items()
    }
    entries = {name: KeyValue(b"", value, revision) for revision, (name, value) in enumerate(encoded.items())}
    return etcd_workers.read_workers(entries, TEMPLATE)


@pytest.mark.parametrize(
    "value",
    [b"", b"\xff", b"[]", b"[" * 60_000, {}, {"url": 5}, {"url": "ftp://x"}, {"url": "x:1", "role": "boss"}],
    ids=range(8),
)
def test_a_malformed_registration_is_named_and_disturbs_no_other(value):
    found = in_etcd({"bad": value, "good": {"url": "host:8000/v1", "role": "decode", "note": 1}})[None]
    assert found.workers == [WorkerSpec(id="good", url="http://host:8000", role="generation", api_key="ours")]
    assert len(found.warnings) == 1 and "'bad'" in found.warnings[0]


def test_an_id_that_cannot_go_into_a_header_is_refused():
    found = in_etcd({"a\r\nb": {"url": "x:1"}, "": {"url": "x:2"}})[None]
    assert not found.workers and len(found.warnings) == 2


def test_a_writer_of_etcd_cannot_ask_for_clients_keys_or_pose_as_a_generator():
    value = {"url": "x:1", "forward_client_key": True, "ca_file": "/x", "kind": "generator", "node": "gpu-7"}
    assert in_etcd({"w": value})[None].workers == [WorkerSpec(id="w", url="http://x:1", api_key="ours")]


def test_a_restarted_workers_key_replaces_its_predecessors_at_once():
    found = in_etcd({"old": {"url": "x:1"}, "new": {"url": "http://x:1/"}})[None]
    assert [worker.id for worker in found.workers] == ["new"] and not found.warnings


def test_a_nodes_registration_carries_all_but_its_secrets():
    worker = WorkerSpec(id="node-3/e", url="http://x:1", role="context", supervised=True, spawn_serial=7, dp_aware=True)
    value = etcd_workers.encode(msgspec.structs.replace(worker, api_key="k1", internal_auth_key="k2"), "draining", 3)
    assert b"k1" not in value and b"k2" not in value
    found = in_etcd({worker.id: value})[3]
    assert found == DiscoveryResult([msgspec.structs.replace(worker, api_key="ours")], {worker.id: "draining"})


def test_a_restarted_trtllm_worker_keeps_its_id_and_gets_a_new_generation():
    def workers(*names):
        values = [(n, json.dumps({"worker_id": n, "host": "gen0", "port": 8002, "role": 1}).encode()) for n in names]
        other = ("encoder", b'{"worker_id":"e","host":"e","port":1,"role":2}')
        return trtllm.TrtllmWorkers([*values, other]).result(TEMPLATE, ClusterSettings()).workers

    (old,), (new,) = workers("first"), workers("first", "second")
    assert (old.id, old.role, old.dialect) == ("gen0:8002", "generation", "trtllm")
    assert new.id == old.id and new.spawn_serial != old.spawn_serial
    assert workers("second") == [new]


def endpoint_slice(name, ports, *endpoints, family="IPv4"):
    listed = [{"addresses": [ip], "conditions": state, "targetRef": {"name": pod}} for pod, ip, state in endpoints]
    return msgspec.convert(
        {"metadata": {"name": name}, "addressType": family, "ports": ports, "endpoints": listed}, EndpointSlice
    )


def test_two_services_on_one_pod_are_two_workers():
    first = endpoint_slice("a", [{"port": 80}], ("pod", "10.0.0.1", {}))
    second = endpoint_slice("b", [{"port": 81}], ("pod", "10.0.0.1", {}))
    workers = read_slices([second, first], "http", TEMPLATE).workers
    assert {worker.id: worker.url for worker in workers} == {
        "pod": "http://10.0.0.1:80",
        "pod:81": "http://10.0.0.1:81",
    }
    assert list(read_slices([second], "http", TEMPLATE, taken={"pod"}).states) == ["pod:81"]


def test_endpoint_conditions_ports_and_dual_stack():
    ports = [{"name": "metrics", "port": 9}, {"name": "http", "port": 80}]
    slices = [
        endpoint_slice("a", ports, ("up", "fd00::1", {}), ("six", "fd00::2", {}), family="IPv6"),
        endpoint_slice("b", ports, ("up", "10.0.0.1", {}), ("loading", "10.0.0.2", {"ready": False})),
        endpoint_slice("c", [{"port": 81}], ("leaving", "10.0.0.3", {"ready": False, "terminating": True})),
        endpoint_slice("d", [{"name": "x", "port": 1}, {"name": "y", "port": 2}], ("lost", "10.0.0.4", {})),
    ]
    found = read_slices(slices, "http", TEMPLATE)
    assert {worker.id: (worker.url, found.states[worker.id]) for worker in found.workers} == {
        "up": ("http://10.0.0.1:80", "ready"),
        "loading": ("http://10.0.0.2:80", "starting"),
        "leaving": ("http://10.0.0.3:81", "draining"),
        "six": ("http://[fd00::2]:80", "ready"),
    }
    assert len(found.warnings) == 1 and "kubernetes_port_name" in found.warnings[0]


def test_the_election_order_is_that_of_arrival_and_skips_what_is_not_a_peer():
    values = {9: b'{"node":1,"url":"https://a:1"}', 2: b'{"node":7,"url":"https://b:1"}', 1: b"?"}
    values[3] = b'{"node":2,"url":"https://c:port"}'
    assert [peer.node for peer in read_order(KeyValue(b"", v, revision) for revision, v in values.items())] == [7, 1]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.permutations(range(5)), st.lists(st.integers(0, 2), min_size=5, max_size=5), st.randoms(use_true_random=True))
def test_each_side_of_any_partition_settles_on_its_first_node(order, sides, random):
    peers = [Peer(node, "https://x:1") for node in order]
    following = {}
    for _ in range(10):
        for node in random.sample(order, 5):
            better = better_than(following.get(node), ahead_of(node, peers))
            if answering := [p for p in better if sides[p.node] == sides[node] and p.node not in following]:
                following = {other: peer for other, peer in following.items() if peer.node != node}
                following[node] = random.choice(answering)
    for node in order:
        first = next(other for other in order if sides[other] == sides[node])
        assert (following[node].node if node in following else node) == first


def report(node, **fields):
    workers = WorkerSpec(id=f"node-{node}/generator-0", kind="generator"), WorkerSpec(id=f"node-{node}/engine")
    return NodeState(node, "host", workers=workers, states={worker.id: "ready" for worker in workers}, **fields)


def test_an_unlinked_node_keeps_its_engines_until_both_its_lease_and_our_patience_have_ended():
    table = NodeTable(0)
    table.update(report(1))
    table.unlink(1)
    assert table.workers({}, ()).states == {"node-1/generator-0": "backoff", "node-1/engine": "ready"}
    assert not table.expire((), 10, now=100) and not table.expire((), 10, now=109)
    assert not table.expire({1}, 10, now=500)
    assert table.expire((), 10, now=501) and not table.workers({}, ()).workers


def test_what_a_node_said_of_its_engines_processes_ends_with_its_link():
    table = NodeTable(0)
    table.update(report(1, activity={"node-1/engine": "computing"}))
    assert table.activity() == {"node-1/engine": "computing"}
    table.unlink(1)
    assert table.activity()["node-1/engine"] == "unreachable"


def test_a_node_that_stops_is_forgotten_at_once_and_shared_upstreams_count_once():
    shared, own = WorkerSpec(id="shared"), WorkerSpec(id="own")
    table = NodeTable(0)
    for node in 1, 2, 3:
        table.update(report(node, upstreams=(shared, own), stopping=node == 3))
    table.unlink(3)
    assert [worker.id for worker in table.workers({}, [own]).workers if "engine" not in worker.id] == [
        "node-1/generator-0",
        "node-2/generator-0",
        "shared",
    ]


def test_claims_last_until_released_and_run_out_with_a_clear_error(tmp_path):
    async def scenario():
        claims = FileClaims(str(tmp_path), Claim("host"))
        assert [await acquire(claims, Claim(token), None) for token in "abab"] == [1, 2, 1, 2]
        claims = FileClaims(str(tmp_path), Claim("host"))
        assert await acquire(claims, Claim("c"), 1) == 3
        await claims.release(1)
        assert await acquire(claims, Claim("d"), None) == 1
        assert not await holds(claims, 1, Claim("a")) and await holds(claims, 9, Claim("e"))
        everyone = {str(node): {"token": str(node)} for node in range(256)}
        (tmp_path / "claims.json").write_text(json.dumps({"version": 1, "claims": everyone}))
        with pytest.raises(ClaimError, match="fleetctl nodes release"):
            await acquire(claims, Claim("f"), None)

    asyncio.run(scenario())
