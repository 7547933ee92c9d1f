import pytest

from tests.chaos.storm import ROLES, run_storm


@pytest.mark.timeout(300)
def test_one_event_of_each_kind_loses_only_a_killed_frontends_own_connections(tmp_path):
    changes = [("reload",), ("scale",), ("reload_broken",), ("reload_engines",), ("pause_coordinator",), ("kill_two",)]
    changes += [("scale_replicas",), ("unload",), ("load",)]
    events = [*[("kill", role) for role in ROLES], *changes, ("hang", "generator")]
    result = run_storm(tmp_path, seed=1, events=events, clients=12)
    assert result["problems"] == []
    assert result["resumptions"] > 0
    assert result["evictions"] > 0
