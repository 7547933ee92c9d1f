"""The msgpack calls on the Unix socket."""

import socket
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from ipc.settings.routing import Limits
from ipc.snowflake import Snowflake
from tests.support.coordinator_process import MODEL, SHARD, Supervised, generator, roster
from tests.support.fleet import wait_until

WORKERS = generator("a"), generator("b")
SELECT = {"role": "any", "routing_key": None}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Supervised(tmp_path_factory.mktemp("run"), roster(*WORKERS), aliases={"alias": MODEL}) as coordinator:
        coordinator.link()
        yield coordinator


@pytest.fixture
def coordinator(shared):
    yield shared
    assert load(shared) == 0


def load(coordinator):
    return sum(worker["in_flight"] for worker in coordinator.workers().values())


def test_a_reservation_from_select_to_finish(coordinator):
    status, reply = coordinator.call("/select", **SELECT)
    assert status == 200 and reply["server"] in ("a", "b") and reply["info"]["url"].endswith("/proxy.sock")
    assert Snowflake.parse(reply["req_id"]).process == SHARD
    name = {"role": "any", "req_id": reply["req_id"]}
    assert coordinator.call("/select", **SELECT, req_id=reply["req_id"])[1]["req_id"] == reply["req_id"]
    assert load(coordinator) == 1, "a repeated selection replaces the first"
    for path in "/first_token", "/renew", "/finish", "/finish":
        assert coordinator.call(path, **name) == (200, {})
    assert coordinator.call("/renew", **name)[0] == 503

    explained = coordinator.tcp.get(f"/explain/{reply['req_id']}").json()
    assert explained["request_id"] == str(reply["req_id"]) and explained["timeline"]["outcome"] == "ok"
    for _ in range(2):
        assert coordinator.tcp.get("/perf_metrics?limit=1").json()[0]["request_id"] == str(reply["req_id"])
    statuses = [
        coordinator.tcp.get(path).status_code for path in ("/explain/1", "/explain/x", "/perf_metrics?limit=-1")
    ]
    assert statuses == [404, 404, 400]


def test_hashes_of_64_bits_lead_back_to_the_same_worker(coordinator):
    key = {"num_tokens": 4096, "block_hashes": [2**64 - 1 - block for block in range(8)], "conversation_id": None}
    replies = []
    for _ in range(3):
        replies.append(coordinator.call("/select", role="any", routing_key=key, model="alias")[1])
        coordinator.call("/finish", role="any", req_id=replies[-1]["req_id"], success=True)
    assert len({reply["server"] for reply in replies}) == 1
    assert [reply["info"]["match_length"] > 0 for reply in replies] == [False, True, True]


def test_one_id_holds_a_reservation_per_role_and_short_role_names_work(coordinator):
    context = coordinator.call("/select", role="ctx", routing_key={}, req_id=7)[1]
    generation = coordinator.call("/select", role="gen", routing_key={}, req_id=7, exclude_server=context["server"])[1]
    assert generation["server"] != context["server"] and load(coordinator) == 2
    coordinator.call("/finish", role="context", req_id=7)
    coordinator.call("/finish", role="generation", req_id=7, success=False)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *(("/select", raw) for raw in (b"", b"\xc1", b'{"role": "any"}', b"\x90", msgpack.packb(SELECT) + b"x")),
        ("/select", b"\x81\xa1x" + b"\x91" * 10**5),
        ("/select", b"\x83\xa4role\xa3any\xabrouting_key\xc0\xa5model\xa1\xff"),
        ("/select", {"role": "any"}),
        ("/select", {"routing_key": None}),
        *(("/select", {**SELECT, "role": role}) for role in ("Context", 1, None, b"any")),
        *(("/select", {**SELECT, "req_id": req_id}) for req_id in (True, "1", 1.0, -1)),
        ("/select", {**SELECT, "exclude_server": 3}),
        *(("/select", {**SELECT, "routing_key": key}) for key in (3, [1], {"num_tokens": -1}, {"num_tokens": True})),
        *(("/select", {**SELECT, "routing_key": {"block_hashes": bad}}) for bad in ("x", [-1], [True], [[1]])),
        ("/finish", {"role": "any"}),
        ("/finish", {"role": "any", "req_id": True}),
        ("/finish", {"role": "any", "req_id": 1, "success": 1}),
        ("/first_token", {"req_id": 1}),
        ("/renew", [1]),
    ],
    ids=lambda value: repr(value)[:60],
)
def test_a_malformed_body_gets_400(coordinator, path, body):
    reply = coordinator.unix.post(path, content=body if isinstance(body, bytes) else msgpack.packb(body))
    assert reply.status_code == 400 and "malformed" in msgpack.unpackb(reply.content)["error"]


def test_an_oversized_body_gets_413(coordinator):
    assert coordinator.unix.post("/select", content=bytes(9 * 2**20)).status_code == 413


def test_the_model_is_needed_only_when_there_are_several(coordinator):
    status, reply = coordinator.call("/select", **SELECT, model="nope")
    assert status == 503 and reply["error"].endswith(f"the models are: {MODEL}")
    coordinator.set_roster(roster(*WORKERS, generator("c", models=("second",))))
    coordinator.wait_for("c")
    assert coordinator.call("/select", **SELECT)[0] == 400
    assert coordinator.call("/select", **SELECT, model="second", exclude_server="c")[0] == 503
    coordinator.set_roster(roster(*WORKERS))
    wait_until(lambda: "c" not in coordinator.workers(), "the second model to go")


def test_callers_wait_in_the_queue_and_leave_it_when_they_hang_up(coordinator):
    def wait_for_queue(length):
        wait_until(lambda: coordinator.status()["queued"] == length, f"a queue of {length}")

    coordinator.reconfigure(limits=Limits(max_in_flight=1, queue_size=1), public_url="limited")
    wait_until(lambda: coordinator.status()["url"] == "limited", "the limits")
    coordinator.call("/select", **SELECT, req_id=1)
    with socket.socket(socket.AF_UNIX) as impatient:
        impatient.connect(coordinator.socket_path)
        body = msgpack.packb(SELECT)
        impatient.sendall(b"POST /select HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        wait_for_queue(1)
        refused = coordinator.unix.post("/select", content=body)
        assert refused.status_code == 429 and int(refused.headers["retry-after"]) >= 1
    wait_for_queue(0)
    with ThreadPoolExecutor(1) as thread:
        for released, expected in (2, 409), (1, 200):
            waiting = thread.submit(coordinator.call, "/select", **SELECT, req_id=2)
            wait_for_queue(1)
            coordinator.call("/finish", role="any", req_id=released)
            assert waiting.result()[0] == expected
    coordinator.call("/finish", role="any", req_id=2)
    coordinator.reconfigure(limits=Limits())
