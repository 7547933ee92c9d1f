"""The ledger, against traffic whose usage is known."""

import csv
import json
import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from tests.support.cluster import kill_coordinator
from tests.support.engine import MODEL, Engine
from tests.support.fleet import Fleet, wait_until
from tests.support.supervised_fleet import succeeds
from tests.support.team import ask, used

KEYS = [{"name": "red", "key": "red"}, {"name": "=cmd|' /C calc'!A0", "key": "blue"}]
BLUE = KEYS[1]["name"]


@pytest.fixture(scope="module")
def new_store_url():
    return lambda: None


@pytest.fixture
def engines():
    with Engine() as first, Engine() as second:
        yield first, second


@pytest.fixture
def config(engines, new_store_url):
    url = new_store_url()
    return {
        "upstreams": [engine.url for engine in engines],
        "api_keys": KEYS,
        **({"store": {"url": url}} if url else {}),
    }


class TestLedger:
    def test_it_is_exact_across_retries_resumptions_reloads_kills_and_restarts(self, tmp_path, engines, config):
        with Fleet(tmp_path, config=config) as fleet, ThreadPoolExecutor(4) as pool:

            def send(count):
                asking = (pool.submit(ask, fleet, "red", stream=bool(number % 2)) for number in range(count))
                assert {reply.result().status_code for reply in list(asking)} == {200}

            engines[0].scripts.append(lambda visit: visit.hang_up())
            send(10)
            for engine in engines:
                engine.reset()
            engines[0].scripts.append(lambda visit: (visit.generate(stop_after=3), visit.hang_up()))
            while engines[0].scripts:
                assert ask(fleet, "blue", stream=True, prompt=os.urandom(4).hex()).status_code == 200
            assert fleet.metric("fleet_resumptions_total") == 1
            blue = used(fleet)[BLUE]
            assert blue[1:] == (blue[0], 9 * blue[0])
            succeeds(fleet.ctl("reload"))
            send(10)
            kill_coordinator(fleet)
            send(10)
            assert ask(fleet, "red", model="none").status_code == 404
            fleet.wait_ready()
            assert fleet.metric("fleet_usage_completion_tokens_total", key="red", model=MODEL) == 270
        with Fleet(tmp_path, config=config) as fleet:
            assert ask(fleet, "red").status_code == 200
            assert used(fleet) == {"red": (31, 31, 279), BLUE: blue}

    def test_a_stream_counts_what_it_used_if_its_client_leaves_or_its_frontend_dies(self, tmp_path, engines, config):
        for engine in engines:
            engine.gap = 0.01
            engine.default_script = lambda visit: (visit.generate(stop_after=20), visit.wait_for_hang_up())
        body = {"model": MODEL, "prompt": "a" * 400, "max_tokens": 100, "stream": True}
        with Fleet(tmp_path, config=config) as fleet:
            for key in "red", "blue":
                with fleet.http.stream("POST", "/v1/completions", json=body, headers={"x-api-key": key}) as reply:
                    events = (line for line in reply.iter_lines() if line)
                    assert len([next(events) for _ in range(20)]) == 20
                    if key == "blue":
                        wait_until(
                            lambda: used(fleet).get(BLUE, (0, 0, 0))[2] >= 18, "the running stream to be counted"
                        )
                        for pid in fleet.pids("frontend"):
                            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: fleet.metric("fleet_completion_tokens_total") == 20, "the abandoned stream's tokens")
            counts = used(fleet)
            assert counts["red"] == (1, 101, 20)
            assert counts[BLUE][:2] == (1, 101) and 18 <= counts[BLUE][2] <= 20


def test_a_locked_store_delays_no_request_is_reported_and_loses_nothing(tmp_path, config):
    with Fleet(tmp_path, config=config) as fleet:
        ask(fleet, "red")
        assert used(fleet) == {"red": (1, 1, 9)}
        with sqlite3.connect(tmp_path / "state/store.sqlite", isolation_level=None) as other:
            other.execute("BEGIN IMMEDIATE")
            # These are answered while the lock is held, and the warning comes only once a write has given up.
            assert [ask(fleet, "red").status_code for _ in range(5)] == [200] * 5
            assert not fleet.status()["warnings"]
            wait_until(lambda: "usage is not being stored" in str(fleet.status()["warnings"]), "a warning")
        other.close()
        wait_until(
            lambda: used(fleet) == {"red": (6, 6, 54)} and not fleet.status()["warnings"], "the ledger to catch up"
        )


def test_the_command_gives_a_table_json_and_csv_for_any_dates(tmp_path, config):
    today = str(datetime.now(UTC).date())
    with Fleet(tmp_path, config=config) as fleet:
        assert "Nothing was used" in succeeds(fleet.ctl("usage"))
        for key in "red", "red", "blue":
            ask(fleet, key)
        assert succeeds(fleet.ctl("usage")).splitlines()[-1].split() == ["total", "3", "3", "27", "0"]
        (row,) = json.loads(succeeds(fleet.ctl("usage", "--json", "--key", "red", "--from", today, "--to", today)))[
            "usage"
        ]
        counts = {"requests": 2, "prompt_tokens": 2, "completion_tokens": 18, "cached_tokens": 0}
        assert row == {"key": "red", "model": MODEL, "day": today, **counts}
        rows = csv.DictReader(succeeds(fleet.ctl("usage", "--csv")).splitlines())
        assert [row["key"] for row in rows] == [f"'{BLUE}", "red"]
        assert json.loads(succeeds(fleet.ctl("usage", "--json", "--to", "2026-01-31"))) == {"usage": []}
        assert "is after" in fleet.ctl("usage", "--from", "2026-02-01", "--to", "2026-01-01").stderr
