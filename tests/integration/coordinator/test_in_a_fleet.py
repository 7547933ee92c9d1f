"""The coordinator under the real supervisor, with real frontends."""

import os
import signal

from tests.support.engine import MODEL, Engine
from tests.support.fleet import Fleet, wait_until


def test_worker_changes_and_counts_outlast_a_killed_coordinator_and_a_reload(tmp_path):
    with Engine() as configured, Engine() as added, Fleet(tmp_path, "--upstream", configured.url) as fleet:
        old, new = (engine.url.removeprefix("http://") for engine in (configured, added))

        def states():
            return {worker["id"]: worker["state"] for worker in fleet.status()["workers"]}

        def served_by():
            body, fresh = {"model": MODEL, "prompt": "hello", "max_tokens": 2}, {"connection": "close"}
            replies = [fleet.http.post("/v1/completions", json=body, headers=fresh) for _ in range(10)]
            return {reply.raise_for_status().headers["x-fleet-worker"] for reply in replies}

        assert served_by() == {old}
        assert fleet.ctl("workers", "add", new).stdout == f"added {new}\n"
        wait_until(lambda: states()[new] == "healthy", "the added worker")
        assert fleet.ctl("workers", "remove", old).returncode == 0

        (killed,) = fleet.pids("coordinator")
        os.kill(killed, signal.SIGKILL)
        assert served_by() == {new}
        wait_until(lambda: fleet.pids("coordinator") not in ([], [killed]), "a new coordinator")
        assert fleet.ctl("reload").returncode == 0
        assert states() == {new: "healthy"} and served_by() == {new}
        wait_until(lambda: fleet.metric("fleet_requests_total") == 30, "the count")
        assert fleet.metric("fleet_process_restarts_total", role="coordinator") == 1
    assert not list(fleet.run_dir.glob("*.json")), "the next fleet starts from its settings alone"
