"""Debian's promtool and Prometheus on a running fleet."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from tests.integration.coordinator.test_monitoring import DEPLOY, queries
from tests.support.engine import MODEL, Engine
from tests.support.fleet import Fleet, free_port, wait_until

pytestmark = pytest.mark.real
REQUESTS = 1000


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with (
        Engine() as engine,
        Fleet(tmp_path_factory.mktemp("fleet"), "--upstream", engine.url, "--http-workers", 8) as it,
    ):
        yield it


@pytest.fixture(scope="module")
def prometheus(fleet, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    job = {"job_name": "fleet", "static_configs": [{"targets": [f"127.0.0.1:{fleet.admin_port}"]}]}
    timing = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": timing, "scrape_configs": [job], "rule_files": [str(DEPLOY / "alerts.yaml")]}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    command = ["prometheus", "--config.file=config.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            with httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as api:
                wait_until(lambda: api.get("/rules").is_success and value(api, "up") == 1, "the first scrape", 60)
                yield api
        finally:
            process.kill()


def value(api, expression):
    reply = api.get("/query", params={"query": expression}).json()
    assert reply["status"] == "success", (expression, reply)
    return next((float(series["value"][1]) for series in reply["data"]["result"]), None)


def promtool(*arguments, text=None):
    result = subprocess.run(["promtool", *map(str, arguments)], input=text, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_requests_over_eight_frontends_are_scraped_exactly_and_outlast_a_reload(fleet, prometheus):
    promtool("check", "metrics", text=fleet.admin.get("/metrics").text)
    assert value(prometheus, "sum(fleet_requests_total)") == 0

    def request(number):
        body = {"model": MODEL, "prompt": f"p {number}", "max_tokens": 3, "stream": number % 2 == 0}
        reply = fleet.http.post("/v1/completions", json=body, headers={"connection": "close"})
        return reply.raise_for_status().headers["x-fleet-frontend"]

    with ThreadPoolExecutor(8) as clients:
        assert len(set(clients.map(request, range(REQUESTS)))) == 8
    assert fleet.ctl("reload").returncode == 0
    promtool("check", "metrics", text=fleet.admin.get("/metrics").text)
    wait_until(lambda: value(prometheus, "sum(fleet_requests_total)") == REQUESTS, "the count")
    assert value(prometheus, "sum(fleet_completion_tokens_total)") == 3 * REQUESTS
    assert value(prometheus, "sum(fleet_time_to_first_token_seconds_count)") == REQUESTS / 2
    for counter in "fleet_requests_total", "fleet_process_cpu_seconds_total":
        assert value(prometheus, f"sum(resets({counter}[10m]))") == 0


def test_prometheus_takes_every_query_and_a_healthy_fleet_raises_no_alert(prometheus):
    for query in queries():
        if "fleet_" in query and not query.startswith("label_values"):
            value(prometheus, re.sub(r"\$(instance|model)", ".*", query.replace("$__rate_interval", "1m")))

    def rules():
        return prometheus.get("/rules").json()["data"]["groups"][0]["rules"]

    wait_until(lambda: {rule["health"] for rule in rules()} == {"ok"}, "the rules to be evaluated")
    assert [rule["name"] for rule in rules() if rule["state"] == "firing"] == []


def test_alerts_fire_on_the_trouble_that_they_name(tmp_path):
    series = {
        'fleet_requests_total{model="m",status="200"}': "0+80x20",
        'fleet_requests_total{model="m",status="502"}': "0+20x20",
        'fleet_requests_total{model="fine",status="200"}': "0+80x20",
        'fleet_requests_total{model="fine",status="400"}': "0+80x20",
        'fleet_worker_state{worker="w",state="unhealthy"}': "1x20",
        'fleet_process_restarts_total{name="engine-0"}': "0+1x20",
        "fleet_ready": "1x20",
    }
    firing = ["FleetProcessCrashLooping", "FleetRequestsFailing", "FleetWorkerUnhealthy"]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "15m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
    }
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": [case]}))
    promtool("test", "rules", tmp_path / "test.yaml")
