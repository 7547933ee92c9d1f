"""Nodes that follow the whole cluster's demand."""

import contextlib

from tests.support.cluster import complete, free_cluster_port, wait_for_role, workers_of
from tests.support.fleet import Fleet, wait_until
from tests.support.supervised_fleet import Traffic, model_entry, wait_for_state


def test_one_node_loads_a_model_for_any_node_and_another_adds_to_it_under_load(tmp_path):
    port = free_cluster_port()
    shared = model_entry("a", "--serial", "--gap", "0.01", min_replicas=0, idle_timeout=2)
    configs = {
        "host": {"cluster": {"port": port}, "engines": [shared]},
        "guest": {
            "cluster": {"coordinator_url": f"127.0.0.1:{port}"},
            "engines": [shared, model_entry("b", min_replicas=0)],
        },
    }
    with contextlib.ExitStack() as stack:
        host, guest = (stack.enter_context(Fleet(tmp_path / name, config=config)) for name, config in configs.items())
        wait_for_role(guest, "standby", degraded=False)
        wait_until(lambda: host.http.get("/v1/models/b").status_code == 200, "the guest's model to be listed")

        assert complete(host, model="b").headers["x-fleet-worker"] == "node-1/b-0"
        assert complete(guest, model="a").headers["x-fleet-worker"] == "node-0/a-0"
        assert "node-1/a-0" not in workers_of(host)
        with Traffic(guest, "a"):
            wait_until(lambda: workers_of(host).get("node-1/a-0") == "healthy", "the guest to add a replica")
        wait_for_state(guest, "a", "unloaded")
