"""The admission gate, on a fake clock."""

from coordinator.core.gate import GRACE_SECONDS, AdmissionGate
from coordinator.core.link import FrontendId

LOCAL = FrontendId(7)
REMOTE = FrontendId(7, node=2)


def gate_awaiting(*frontends, limits=True):
    gate = AdmissionGate(lambda: limits)
    openings = []
    gate.on_open = lambda: openings.append(gate.paused)
    gate.expect(frontends, 0)
    return gate, openings


def test_it_opens_once_when_the_last_frontend_has_declared():
    gate, openings = gate_awaiting(LOCAL, REMOTE)
    gate.declared(LOCAL)
    gate.declared(None)
    assert gate.paused
    gate.declared(REMOTE)
    gate.declared(REMOTE)
    assert openings == [False]


def test_with_no_limit_it_only_remembers_who_is_missing():
    gate, _ = gate_awaiting(LOCAL, limits=False)
    assert not gate.paused
    assert gate.undeclared == {LOCAL}


def test_the_process_table_excuses_only_local_frontends():
    gate, _ = gate_awaiting(LOCAL, REMOTE)
    gate.set_local_frontends(set())
    assert gate.undeclared == {REMOTE}


def test_it_gives_up_after_the_grace_period_which_a_takeover_starts_again():
    gate, _ = gate_awaiting(LOCAL)
    gate.expect([REMOTE], 1)
    assert not gate.expire(GRACE_SECONDS)
    assert gate.paused
    assert gate.expire(1 + GRACE_SECONDS)
    assert not gate.paused
    assert not gate.expire(100)
