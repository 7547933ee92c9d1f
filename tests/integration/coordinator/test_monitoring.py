"""Metrics, the files for Prometheus and Grafana, and `fleetctl top`."""

import json
import re
import subprocess
import sys
from importlib.resources import files

import msgspec
import pytest
import yaml
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from coordinator.monitoring.energy import read_energy
from coordinator.monitoring.exposition import render
from coordinator.monitoring.persistent_counter import PersistentCounter, Reading
from coordinator.monitoring.processes import measure_all
from coordinator.monitoring.snapshot import Snapshot
from fleet.cli.main import main
from fleet.cli.top import view
from ipc import metrics
from ipc.child import FleetState, ProcessTable, Restart, SupervisorInfo
from ipc.counters import Counters
from tests.support.coordinator_process import MODEL, Supervised, frontend, generator, roster
from tests.support.fleet import wait_until
from tests.support.paths import ROOT

ODD_MODEL = 'a"b\\c\n[red]\x1b[2J'
DEPLOY = files("fleet.deploy") / "monitoring"


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory):
    # Slot 0 is in mid-reload, with its old process and its new one.
    processes = frontend("draining", restarts=2), frontend(shard=1, restarts=2), frontend("backoff", 2, pid=None)
    restarts = (Restart(at=1, name="frontend-2", cause="killed by SIGKILL"),)
    workers = generator("g"), generator("odd", models=(ODD_MODEL,))
    processes[0].version, processes[1].version = "0.1", "0.2"
    supervisor = SupervisorInfo(pid=7, started_at=5, version="0.1")
    table = roster(*workers, processes=processes, recent_restarts=restarts, supervisor=supervisor)
    with Supervised(tmp_path_factory.mktemp("run"), table) as it:
        yield it


def families(coordinator):
    return list(text_string_to_metric_families(coordinator.tcp.get("/metrics").text))


def samples(coordinator):
    found = [((s.name, *s.labels.values()), s.value) for family in families(coordinator) for s in family.samples]
    assert len(found) == len(dict(found)), "a series appears twice"
    return dict(found)


def test_the_first_scrape_has_the_counters_at_zero(coordinator):
    first = samples(coordinator)
    for metric in metrics.REQUESTS, metrics.KV_TRANSFER_BYTES, metrics.LOCAL_SELECTIONS, metrics.RESUMPTIONS:
        assert {value for series, value in first.items() if series[0] == metric.name} == {0}
    assert first["fleet_resumptions_total", ODD_MODEL] == 0
    assert first["fleet_worker_state", "any", "healthy", "g"] == 1
    assert first["fleet_process_restarts_total", "frontend-0", "frontend", "0"] == 2
    assert first["fleet_process_resident_memory_bytes", "frontend-0", "frontend", "0"] > 2**20
    assert first["fleet_process_backoff", "frontend-2", "frontend", "2"] == 1


def test_status_and_metrics_show_the_version_of_each_process(coordinator):
    status = coordinator.status()
    assert status["supervisor"] == {"pid": 7, "started_at": 5, "version": "0.1"}
    assert [process["version"] for process in status["processes"]] == ["0.1", "0.2", None]
    versions = {(series[1], series[3]) for series in samples(coordinator) if series[0] == "fleet_process_info"}
    assert versions == {("frontend-0", "0.1"), ("frontend-0", "0.2"), ("supervisor", "0.1")}


def test_lanes_add_up_and_no_counter_falls_when_processes_are_replaced(coordinator):
    shards = [Counters(coordinator.counters_fd, shard) for shard in range(8)]
    for number in range(1000):
        shards[number % 8].add(metrics.REQUESTS, "/v1/completions", MODEL, "200" if number % 100 else "503")
    for shard, seconds in zip(shards, (0.001, 0.3, 1000), strict=False):
        shard.observe(metrics.FIRST_TOKEN_SECONDS, seconds, MODEL)
    shards[1].set(metrics.LOOP_LAG, 0.25, "frontend", "0")
    shards[7].set(metrics.LOOP_LAG, 9, "frontend", "7")

    before = samples(coordinator)
    assert sum(value for series, value in before.items() if series[0] == "fleet_requests_total") == 1000
    buckets = [before["fleet_time_to_first_token_seconds_bucket", le, MODEL] for le in ("0.001", "0.25", "0.5", "+Inf")]
    assert buckets == [1, 1, 2, 3]
    assert before["fleet_time_to_first_token_seconds_sum", MODEL] == pytest.approx(1000.301)
    assert {key[2]: value for key, value in before.items() if key[0] == metrics.LOOP_LAG.name} == {"0": 0.25}
    totals = coordinator.status()["totals"]
    assert (totals["requests"], totals["errors"], sum(totals["first_token"]["counts"])) == (1000, 10, 3)

    running = coordinator.roster
    coordinator.roster = roster(*running.workers, processes=[frontend(pid=None, restarts=3), running.processes[2]])
    coordinator.restart()
    after = samples(coordinator)
    assert before["fleet_process_cpu_seconds_total", "frontend-0", "frontend", "0"] > 0
    assert all(after[series] >= value for series, value in before.items() if series[0].endswith(("_total", "_bucket")))
    coordinator.set_roster(running)
    wait_until(lambda: coordinator.status()["recent_restarts"], "the roster")


def test_a_persistent_counter_counts_on_through_new_meters_and_wraps(tmp_path):
    def advance(*readings):
        return PersistentCounter(tmp_path / "state.json").advance(readings)

    assert advance(Reading("cpu", "pid 1", 5), Reading("joules", "zone", 90, 100)) == {"cpu": 5, "joules": 0}
    assert advance(Reading("cpu", "pid 1", 4), Reading("joules", "zone", 20, 100)) == {"cpu": 5, "joules": 30}
    assert advance(Reading("cpu", "pid 1", 6), Reading("cpu", "pid 2", 1)) == {"cpu": 8, "joules": 30}


def test_energy_comes_from_the_zones_that_can_be_read(tmp_path):
    for folder, name, energy in ("0", "package-0", "2500000"), ("0:1", "dram", "1000000"), ("1", "package-1", None):
        (zone := tmp_path / f"intel-rapl:{folder}").mkdir()
        for file, text in {"name": name, "max_energy_range_uj": "9000000", "energy_uj": energy}.items():
            if text:
                (zone / file).write_text(f"{text}\n")
    readings = [(reading.series, reading.value, reading.wraps_at) for reading in read_energy(tmp_path)]
    assert readings == [("package-0", 2.5, 9), ("package-0/dram", 1, 9)]


def test_an_engines_own_children_count_as_it():
    script = "import os, sys\nif os.fork(): os.wait()\nelse: held = b'x' * 2**26; print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as engine:
        engine.stdout.readline()
        processes = [msgspec.structs.replace(frontend(pid=engine.pid), role=role) for role in ("frontend", "engine")]
        alone, with_children = measure_all(processes)
        assert alone.memory_bytes < 2**26 < with_children.memory_bytes
    assert measure_all(processes) == [None, None]


def queries():
    alerts = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())
    dashboard = json.loads((DEPLOY / "grafana.json").read_text())
    yield from (rule["expr"] for group in alerts["groups"] for rule in group["rules"])
    yield from (target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ()))
    yield from (variable["query"] for variable in dashboard["templating"]["list"])


def test_every_metric_and_label_in_the_alerts_and_the_dashboard_exists(coordinator):
    labels, suffixes = {}, {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}
    for family in families(coordinator):
        for name in (family.name + suffix for suffix in suffixes[family.type]):
            declared = metrics.CATALOG[name].labels if name in metrics.CATALOG else ()
            labels[name] = {"instance", *declared, *(label for sample in family.samples for label in sample.labels)}
    labels |= {name: {"instance"} for name in cluster_samples("leader").keys() - labels.keys()}
    used = [match for query in queries() for match in re.findall(r"(fleet_\w+)(\{[^}]*\})?", query)]
    assert len(used) > 40
    for name, selector in used:
        assert name in labels
        assert set(re.findall(r"(\w+)(?:=~?|![=~])\"", selector)) <= labels[name], name + selector


def test_the_docs_list_exactly_the_metrics_that_exist(coordinator):
    page = (ROOT / "docs/reference/metrics.md").read_text()
    exposed = {family.name + "_total" * (family.type == "counter") for family in families(coordinator)}
    assert set(re.findall(r"`(fleet_\w+)`", page)) == exposed | cluster_samples("leader").keys()


def cluster_samples(role):
    workers = [{"id": "w", "role": "any", "state": "healthy", "in_flight": 3}]
    cluster = {"role": role, "nodes": [{}, {}], "degraded": "etcd does not answer"}
    snapshot = Snapshot(FleetState(ready=True), ProcessTable(), workers, [], [], 0, [], "", "", cluster)
    found = text_string_to_metric_families(render(snapshot, {}, [], {}, {}).decode())
    return {sample.name: sample.value for family in found for sample in family.samples}


def test_only_the_deciding_node_of_a_cluster_reports_the_workers():
    leader, standby = cluster_samples("leader"), cluster_samples("standby")
    assert (leader["fleet_cluster_deciding"], leader["fleet_worker_in_flight"]) == (1, 3)
    assert [standby[f"fleet_cluster_{name}"] for name in ("deciding", "nodes", "degraded")] == [0, 2, 1]
    assert "fleet_worker_in_flight" not in standby and "fleet_queued_requests" not in standby


def test_top_prints_one_view_without_a_terminal_and_shows_names_as_text(coordinator):
    result = CliRunner().invoke(main, ["top", "--interval", "0.1", "--run-dir", str(coordinator.run_dir.path)])
    assert result.exit_code == 0, result.output
    assert r"[red]\x1b[2J" in result.output and "\x1b" not in result.output
    assert "frontend-2: killed by SIGKILL" in result.output
    assert re.search(r"^g +any +healthy +0 ", result.output, re.MULTILINE)


@pytest.mark.parametrize("height", [21, 24, 30])
@pytest.mark.parametrize("trouble", ["", "no answer"])
@pytest.mark.parametrize("notes", [0, 1, 2, 5])
def test_top_fits_a_small_terminal_and_shows_what_is_wrong_first(coordinator, height, trouble, notes):
    status = coordinator.status()
    status["workers"] = [{**status["workers"][0], "id": f"w{number}"} for number in range(500)]
    status["workers"][400].update(state="unhealthy", detail="a long cause " * 30)
    status["processes"] *= 10
    status["warnings"] = ["a long warning " * 30] * notes
    status["problems"] = [{"level": "warning", "label": "degraded", "text": "a problem"}] * notes
    status["recent_restarts"] *= 1 + notes
    console = Console(width=80)
    with console.capture() as captured:
        console.print(view([status], trouble, height))
    assert len(captured.get().splitlines()) <= height
    assert "w400" in captured.get()
    assert trouble in captured.get()
