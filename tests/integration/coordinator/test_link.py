import socket

import pytest

from ipc.child import Drain
from ipc.link import Declare, Finish, HeldReservation, Refusal, Selected
from ipc.settings.routing import Limits
from tests.support.coordinator_process import MODEL, Supervised, frontend, generator, roster, selection
from tests.support.fleet import wait_until

A, B = generator("a"), generator("b")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Supervised(tmp_path_factory.mktemp("run"), roster(A, B), policy="round_robin") as coordinator:
        yield coordinator


def load(coordinator):
    return {name: worker["in_flight"] for name, worker in coordinator.workers().items()}


def test_links_share_one_rotation_and_a_closed_one_releases_only_its_own_load(shared):
    first, second = shared.link(), shared.link()
    assert [worker.spec.id for worker in first.topology().workers] == ["a", "b"]
    chosen = [link.select(number).worker for number, link in enumerate([first, second] * 3)]
    assert chosen == chosen[:2] * 3 and set(chosen) == {"a", "b"}
    first.connection.close()
    wait_until(lambda: load(shared) == {chosen[0]: 0, chosen[1]: 3}, "the first link's load to go")
    second.send(*(Finish(number, "any") for number in (1, 3, 5, 5)))
    second.sync()
    assert load(shared) == {"a": 0, "b": 0}


def test_a_bad_frame_closes_that_link_alone(shared):
    good, bad = shared.link(), shared.link()
    bad.select(1)
    bad.connection.sendall(b"\0\0\0\3abc")
    with pytest.raises(ConnectionResetError):
        bad.answer()
    assert load(shared) == {"a": 0, "b": 0}
    assert good.sync() == []


def test_a_link_of_a_distant_wire_version_is_told_ours(shared):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(shared.socket_path)
        connection.sendall(b"GET /link HTTP/1.1\r\nhost: x\r\nconnection: upgrade\r\nupgrade: fleet-link/99\r\n\r\n")
        head = connection.recv(4096)
    assert head.startswith(b"HTTP/1.1 426") and b"upgrade: fleet-link/" in head


def test_the_roster_drives_topology_readiness_and_draining(tmp_path):
    starting = roster(A, B, states={"a": "starting", "b": "starting"}, processes=[frontend("starting")])
    with Supervised(tmp_path, starting) as coordinator:
        link = coordinator.link()
        assert not link.topology().ready and list(link.topology().model_cards) == [MODEL]
        assert link.select(1).reason == Refusal.NO_WORKER

        coordinator.set_roster(roster(A, B, processes=[frontend("starting")]))
        first = link.topology(lambda topology: topology.ready).workers[0]
        coordinator.fleet_state(lambda state: state.summary == "no frontend is ready")
        assert coordinator.tcp.get("/health").status_code == 503

        pushes = len(link.topologies)
        coordinator.set_roster(roster(A, B))
        coordinator.fleet_state(lambda state: state.ready)
        assert coordinator.tcp.get("/health").status_code == 200
        link.sync()
        assert len(link.topologies) == pushes

        coordinator.set_roster(roster(generator("a", spawn_serial=2), B))
        link.topology(lambda topology: topology.workers[0].incarnation > first.incarnation)

        link.select(2, pinned="b")
        coordinator.set_roster(roster(A, B, states={"a": "draining", "b": "draining"}))
        assert coordinator.fleet_state(lambda state: state.drained).drained == ("a",)
        link.send(Finish(2, "any"))
        coordinator.fleet_state(lambda state: state.drained == ("a", "b"))

        coordinator.set_roster(roster(A, B))
        coordinator.fleet_state(lambda state: state.ready)
        coordinator.send(Drain(30))
        coordinator.fleet_state(lambda state: state.summary == "stopping")
        assert coordinator.tcp.get("/health").status_code == 503
        assert isinstance(link.select(3), Selected), "frontends that are still draining get their answers"
        link.connection.close()
        assert coordinator.process.wait(20) == 0
        assert (tmp_path / "coordinator.sock").exists(), "the socket is the supervisor's"


def test_after_a_restart_admissions_wait_for_the_declared_load(tmp_path):
    with Supervised(tmp_path, roster(A), limits=Limits(max_in_flight=1)) as coordinator:
        before = coordinator.link().topology()
        coordinator.restart()
        link = coordinator.link(held=None)
        assert link.topology() == before
        link.send(selection(2), selection(3), Finish(3, "any"))
        assert link.sync() == []
        link.send(Declare([HeldReservation(1, "any", "a", MODEL, 10, "", False)]), selection(4))
        assert link.sync() == [] and coordinator.status()["queued"] == 1
        link.send(Finish(1, "any"))
        assert link.answer().req_id == 4

        # A frontend that never declares delays admissions only briefly.
        coordinator.roster = roster(A, processes=[frontend(), frontend(slot=1, pid=coordinator.process.pid)])
        coordinator.restart()
        assert coordinator.link().select(5).worker == "a"

        coordinator.send(Drain(30, replaced=True))
        assert coordinator.process.wait(20) == 0
