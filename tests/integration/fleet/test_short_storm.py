import pytest

from tests.chaos.storm import FAULTS, ROLES, run_storm


@pytest.mark.timeout(600)
def test_one_event_of_each_kind_loses_only_a_killed_frontends_own_connections(tmp_path):
    changes = [("scale",), ("reload_broken",), ("reload_engines",), ("pause_coordinator",), ("kill_two",)]
    changes += [("scale_replicas",), ("unload",), ("load",), ("upgrade",)]
    faults = {fault[0]: fault for fault in reversed(FAULTS)}.values()  # the first of each kind
    events = [*[("kill", role) for role in ROLES], *changes, *faults, ("hang", "generator")]
    result = run_storm(tmp_path, seed=1, events=events, clients=12)
    assert result["problems"] == []
    assert result["resumptions"] > 0
    assert result["evictions"] > 0
    assert result["of_them_with_tool_calls"] > 0
