"""`fleetctl simulate` and `fleetctl bench`."""

import json
from xml.etree import ElementTree

import msgspec
import pytest
from click.testing import CliRunner

from coordinator.routing.policies.loading import BUILT_IN
from fleet.bench.trace import synthetic_trace
from fleet.cli.main import main
from tests.support.engine import DONE, LAST_CHUNK, SSE_HEAD, Engine, chunk, event
from tests.support.fleet import free_port


def fleetctl(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(msgspec.json.Encoder().encode_lines(synthetic_trace(200, 2, turns=4, think_seconds=5)))
    return path


@pytest.fixture
def engine():
    with Engine("model") as running:
        yield running


def test_simulate_compares_every_policy_in_a_table_and_plots(trace, tmp_path):
    result = fleetctl("simulate", trace, "--workers", 4, "--plot", tmp_path / "plot.svg")
    assert [result.stdout.count(f"\n{policy} ") for policy in BUILT_IN] == [2] * len(BUILT_IN)
    curves = ElementTree.parse(tmp_path / "plot.svg").findall("{*}polyline")
    assert len({curve.get("points") for curve in curves}) == len(BUILT_IN)


def test_simulate_follows_its_options_and_reads_a_trace_however_saved(trace):
    def figures(*options):
        result = fleetctl("simulate", trace, "--json", "--policy", "cache_aware", *options)
        return json.loads(result.stdout)["policies"]["cache_aware"]

    usual = figures()
    assert figures("--cache-tokens", 0)["cache_hits"] == 0 < usual["cache_hits"]
    assert figures("--worker-speeds", "2,4")["ttft_mean"] < usual["ttft_mean"] / 1.9
    trace.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(trace.read_bytes().splitlines()[::-1]))
    assert figures() == usual


def test_simulate_runs_the_autoscaler_beside_a_count_fixed_at_its_peak(trace):
    trace.write_bytes(msgspec.json.Encoder().encode_lines(synthetic_trace(2000, 4, input_tokens=4000)))
    scaling = ("--min-workers", 1, "--workers", 16, "--start-seconds", 10, "--idle-timeout", 30, "--sweep", 0.1)
    scaled, fixed = json.loads(fleetctl("simulate", trace, "--json", *scaling).stdout)["policies"].values()
    assert 2 < scaled["peak_workers"] == fixed["workers_started"] < 16
    assert scaled["replica_seconds"] < 0.8 * fixed["replica_seconds"]
    assert scaled["workers_started"] <= 2 * scaled["peak_workers"]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ('\n{"timestamp": 0, "input_length": 1}', (), "trace.jsonl:2: not a row of a Mooncake trace"),
        ("", (), "has no requests"),
        ("", ("--policy", "leastload"), "did you mean least_load"),
        ("", ("--prefill-rate", "nan"), "not a finite number"),
        ("", ("--worker-speeds", "1,,2"), "--worker-speeds"),
        ("", ("--min-workers", "9"), "above --workers, 8"),
        ("", ("--plot", "plot.png"), "must end in .svg"),
    ],
)
def test_simulate_names_what_is_wrong(trace, content, options, cause):
    trace.write_text(content)
    result = fleetctl("simulate", trace, *options)
    assert result.exit_code and cause in result.stderr


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_bench_measures_a_server(api):
    with Engine("model", gap=0.01) as engine:
        lengths = "--input-tokens", 32, "--prefix-tokens", 64, "--output-tokens", 5
        result = fleetctl("bench", f"{engine.url}/v1", "--api", api, "--requests", 12, *lengths, "--json")
    summary = json.loads(result.stdout)
    assert (result.exit_code, summary["succeeded"], summary["failed"]) == (0, 12, 0)
    assert summary["output_tokens_per_second"] * summary["seconds"] == pytest.approx(60)
    assert summary["duration"]["mean"] >= max(0.04, summary["ttft"]["mean"] + 4 * summary["itl"]["mean"] - 1e-4)
    assert "12/12" in result.stderr


def test_bench_gives_a_traces_shared_blocks_the_same_text(engine, trace):
    rows = [{"timestamp": n, "input_length": 1000, "output_length": 1, "hash_ids": [1, n]} for n in (5, 6)]
    trace.write_text("\n".join(map(json.dumps, rows)))
    result = fleetctl("bench", engine.url, "--trace", trace, "--api", "completions", "--seed", 1)
    first, second = (json.loads(seen.body)["prompt"].split() for seen in engine.seen)
    assert (len(first), first[:512] == second[:512], first[512:] == second[512:]) == (1000, True, False)
    assert "Time to first token" in result.stdout


def test_bench_counts_every_kind_of_failure(engine):
    token = event({"choices": [{"delta": {"content": "a"}}]})
    replies = [
        SSE_HEAD + chunk(token) + LAST_CHUNK,
        SSE_HEAD + chunk(token + event({"error": {"message": "boom"}}) + DONE) + LAST_CHUNK,
        b'HTTP/1.1 429 No\r\ncontent-length: 28\r\n\r\n{"error":{"message":"full"}}',
    ]
    engine.scripts.extend(lambda visit, reply=reply: visit.wfile.write(reply) for reply in replies)
    result = fleetctl("bench", engine.url, "--requests", 4, "--concurrency", 1, "--json")
    summary = json.loads(result.stdout)
    assert (result.exit_code, summary["succeeded"]) == (1, 1)
    assert summary["failures"] == {"the stream ended early": 1, "error event: boom": 1, "429: full": 1}


@pytest.mark.parametrize(("options", "cause"), [((), "cannot reach"), (("--speed", 2), "--speed needs --trace")])
def test_bench_names_what_is_wrong(options, cause):
    result = fleetctl("bench", f"127.0.0.1:{free_port()}", *options)
    assert result.exit_code and cause in result.stderr
