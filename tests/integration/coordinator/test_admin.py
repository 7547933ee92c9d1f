"""`/workers`, `fleetctl workers` and who may use them."""

import json
import socket

import pytest
from click.testing import CliRunner
from starlette.datastructures import Headers

from coordinator.server.access import check_access
from coordinator.server.admin import NewWorker
from fleet.cli.main import main
from fleet.schema.workers import Upstream
from ipc.link import Finish
from tests.support.coordinator_process import Link, Supervised, generator, roster, upstream
from tests.support.fleet import wait_until
from tests.support.scripted_engine import Scripted

TOKEN = "t0ken-for-the-admin"
BEARER = {"authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory):
    with Supervised(tmp_path_factory.mktemp("run"), roster(generator("g")), admin_token=TOKEN) as coordinator:
        yield coordinator


def workers(coordinator, *arguments, exit_code=0, env=None):
    result = CliRunner().invoke(main, ["workers", *arguments, "--run-dir", str(coordinator.run_dir.path)], env=env)
    assert result.exit_code == exit_code, result.output
    return result.output


def test_a_worker_from_add_to_remove(coordinator):
    with Scripted(prefix="/team/a", key="s3cret") as engine:
        arguments = "add", f"{engine.id}/v1/@1", "--api-key-env", "KEY"
        name = f"{engine.id}@1"
        assert "KEY is not set" in workers(coordinator, *arguments, exit_code=1)
        assert workers(coordinator, *arguments, env={"KEY": "s3cret"}) == f"added {name}\n"
        coordinator.wait_for(name, state="healthy", url=engine.url, dp_rank=1, source="admin")
        listed = workers(coordinator, "list")
        assert listed.splitlines()[2].split() == [name, "any", "healthy", "0", engine.url, "1", "m"]
        assert "s3cret" not in workers(coordinator, "list", "--json")
        assert "already a worker" in workers(coordinator, "add", f"localhost:{engine.port}/team/a@1", exit_code=1)

        link = coordinator.link()
        link.select(1, pinned=name)
        assert "still has 1 in flight" in workers(coordinator, "drain", name, "--wait", "0", exit_code=1)
        assert {link.select(2).worker for _ in range(4)} == {"g"}
        link.send(Finish(1, "any"), Finish(2, "any"))
        assert f"drained {name}" in workers(coordinator, "drain", name, "--wait", "20")
        workers(coordinator, "resume", name)
        assert coordinator.workers()[name]["state"] == "healthy"

        link.select(3, pinned=name)
        assert workers(coordinator, "remove", name) == f"removed {name}\n"
        link.send(Finish(3, "any"))
        link.sync()
        assert [worker.spec.id for worker in link.topology().workers] == ["g"]
        assert "there is no worker" in workers(coordinator, "remove", name, exit_code=1)
        assert "this fleet runs g" in workers(coordinator, "remove", "g", exit_code=1)


def test_changes_outlast_the_coordinator(tmp_path):
    with Scripted() as removed, Scripted() as drained, Scripted({"/server_info": {"dp_size": 3}}) as added:
        configured = upstream(removed.url), upstream(drained.url)
        with Supervised(tmp_path, upstreams=configured, dp_aware=True) as coordinator:
            workers(coordinator, "remove", removed.id)
            workers(coordinator, "drain", drained.id)
            workers(coordinator, "add", added.url)
            coordinator.wait_for(f"{added.id}@2", state="healthy")
            workers(coordinator, "remove", f"{added.id}@1")
            assert (tmp_path / "workers.json").stat().st_mode & 0o077 == 0
            coordinator.restart()
            assert {name: worker["state"] for name, worker in coordinator.workers().items()} == {
                drained.id: "draining",
                f"{added.id}@0": "healthy",
                f"{added.id}@2": "healthy",
            }
            workers(coordinator, "remove", added.id)
            assert "give another id" in workers(coordinator, "add", removed.url, "--role", "decode", exit_code=1)
            workers(coordinator, "add", removed.url)
            assert coordinator.workers()[removed.id]["source"] == "settings"

            # What the settings drop and then declare again starts afresh.
            coordinator.reconfigure(upstreams=())
            coordinator.reconfigure(upstreams=configured)
            coordinator.wait_for(drained.id, state="healthy")
            assert json.loads((tmp_path / "workers.json").read_text()) == {
                "version": 1,
                "added": [],
                "removed": [],
                "drained": [],
            }

            (tmp_path / "workers.json").write_text('{"version": 2}')
            coordinator.restart()
            assert "it has format 2" in coordinator.log() and len(coordinator.workers()) == 2


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{", "truncated"),
        ("[]", "Expected `object`"),
        ({}, "missing required field `url`"),
        ({"url": "ftp://127.0.0.1:1"}, "scheme must be http"),
        ({"url": "127.0.0.1:1", "apikey": "x"}, "unknown field `apikey`"),
        ({"url": "127.0.0.1:1", "api_key": "x\n"}, "$.api_key"),
        ({"url": "127.0.0.1:1", "id": "a\r\nb: c"}, "$.id"),
        ({"url": "127.0.0.1:1-2", "id": "one"}, "cannot share one `id`"),
        ({"url": "127.0.0.1:1", "ca_file": "ca.pem"}, "absolute path"),
        ({"url": "127.0.0.1:1", "kv_events": {"block_size": 2**70}}, "too large"),
    ],
)
def test_a_bad_addition_is_refused_with_its_cause(coordinator, body, cause):
    reply = coordinator.unix.post("/workers", content=body if isinstance(body, str) else json.dumps(body))
    assert reply.status_code == 400 and cause in reply.json()["error"]
    assert list(coordinator.workers()) == ["g"]


def test_an_added_worker_takes_the_options_of_a_configured_one():
    assert set(NewWorker.__struct_fields__) == set(Upstream.__struct_fields__) - {"api_key_env"} | {"role"}


@pytest.mark.parametrize("path", ["/select", "/first_token", "/finish", "/renew", "/workers", "/workers/g/drain"])
def test_changes_need_the_token_on_loopback_too(coordinator, path):
    for credentials in {}, {"headers": {"authorization": "Bearer wrong"}}, {"auth": ("admin", TOKEN)}:
        assert coordinator.tcp.post(path, **credentials).status_code == 401
    assert coordinator.workers()["g"]["state"] == "healthy"
    assert coordinator.tcp.post(path.replace("drain", "resume"), headers=BEARER).status_code in (200, 400)


def test_the_link_needs_the_token_on_tcp(coordinator):
    for token, status in (None, 401), ("wrong", 401), (TOKEN, 101):
        with socket.create_connection(("127.0.0.1", coordinator.port)) as connection:
            link = Link(connection, token=token)
            assert link.status == status
            assert status != 101 or link.select(1).worker == "g"
    coordinator.wait_for("g", in_flight=0)


def test_a_reload_changes_the_token(coordinator):
    coordinator.reconfigure(admin_token=None)
    wait_until(lambda: coordinator.tcp.post("/workers/g/resume", headers=BEARER).status_code == 403, "the refusal")
    assert coordinator.tcp.post("/workers/g/resume", headers={"authorization": "Bearer"}).status_code == 403
    coordinator.reconfigure(admin_token=TOKEN)
    wait_until(lambda: coordinator.tcp.post("/workers/g/resume", headers=BEARER).status_code == 200, "the token")


def test_on_loopback_reading_is_open_only_under_a_loopback_name(coordinator):
    for host in "localhost", "localhost:8001", "127.0.0.1:8001", "[::1]:8001", "[::1]":
        assert coordinator.tcp.get("/status", headers={"host": host}).status_code == 200
    for host in "rebound.example:8001", "127.0.0.1.example", "localhost.example":
        assert coordinator.tcp.get("/status", headers={"host": host}).status_code == 401
        assert coordinator.tcp.get("/status", headers={"host": host}, auth=("", TOKEN)).status_code == 200
        assert coordinator.tcp.get("/metrics", headers={"host": host}).status_code == 200


@pytest.mark.parametrize("path", ["/", "/status", "/workers", "/perf_metrics", "/explain/1", "/health", "/metrics"])
def test_beyond_loopback_only_health_and_metrics_are_open(path):
    def denial(**headers):
        scope = {"method": "GET", "path": path, "headers": Headers({"host": "localhost", **headers}).raw}
        return check_access(scope, TOKEN, loopback_only=False)

    for credentials in "", "Bearer é", "Basic é", "Basic !!", f"Bearer {TOKEN}x":
        assert (denial(authorization=credentials) is None) == (path in ("/health", "/metrics"))
    assert denial(**BEARER) is None


def test_an_endless_header_is_cut_off(coordinator):
    with socket.create_connection(("127.0.0.1", coordinator.port), timeout=5) as connection:
        with pytest.raises(ConnectionError):
            connection.sendall(b"GET /health HTTP/1.1\r\nx: " + b"y" * 2**26)
        assert coordinator.tcp.get("/health").status_code == 200
