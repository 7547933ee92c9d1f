"""The YAML of `trtllm-serve disaggregated`, read as it is."""

import pytest

from fleet.schema.tree import SettingsError
from tests.support.launcher_layouts import examples, loaded

SERVERS = """\
context_servers: {urls: ["ctx:8001"]}
generation_servers: {urls: ["gen:8002"]}
"""


def test_the_docs_examples_load():
    mooncake, theirs = map(loaded, examples("reference/disaggregation.md") + examples("guides/from-tensorrt-llm.md"))
    assert [worker.kv_connector for worker in mooncake.upstreams] == ["mooncake"] * 2
    settings = theirs.settings
    assert (settings.host, settings.port, settings.coordinator_port) == ("127.0.0.1", 8000, 7999)
    assert (settings.http_workers, settings.max_local_prefill, settings.generators) == (8, 64, 0)
    assert (settings.policy, settings.routing.roles) == ("round_robin", {"context": "cache_aware"})
    assert [(worker.url, worker.role, worker.dialect) for worker in theirs.upstreams] == [
        ("http://localhost:8001", "context", "trtllm"),
        ("http://localhost:8002", "context", "trtllm"),
        ("http://localhost:8003", "generation", "trtllm"),
    ]
    assert theirs.warnings == []


def test_the_other_keys_map_and_fleets_own_may_stand_beside_them():
    result = loaded(
        SERVERS + "max_retries: '4'\nserver_keep_alive_timeout: 75\nschedule_style: generation_first\n"
        "internal_request_auth_key: k\nrouter: {type: load_balancing}\n"
        "otlp_config: {otlp_traces_endpoint: 'http://otel:4318'}\n"
        "timeouts: {connect: 1}\napi_keys: [a-key-of-a-client]\ngen_tokids_ctxbytes: false\n"
    )
    settings = result.settings
    assert (settings.relay.attempts, settings.timeouts.keep_alive, settings.timeouts.connect) == (5, 75, 1)
    assert (settings.tracing.endpoint, len(settings.api_keys)) == ("http://otel:4318", 1)
    assert settings.routing.roles == {"context": "least_load", "generation": "least_load"}
    assert {(w.schedule_style, w.internal_auth_key) for w in result.upstreams} == {("generation_first", "k")}
    assert result.warnings == []


def test_disagg_cluster_turns_on_discovery():
    result = loaded(
        "schedule_style: generation_first\n"
        "disagg_cluster:\n"
        "  cluster_uri: etcd://localhost:2379\n"
        "  minimal_instances: {generation_servers: 2}\n"
        "  heartbeat_interval_sec: 1\n"
    )
    cluster = result.settings.cluster
    assert (cluster.trtllm_uri, cluster.trtllm_name) == ("etcd://localhost:2379", "")
    assert (cluster.min_prefill, cluster.min_decode, cluster.trtllm_schedule_style) == (1, 2, "generation_first")
    assert (result.upstreams, result.warnings, result.settings.generators) == ((), [], 0)


def test_every_key_that_has_no_effect_is_named_with_its_line():
    result = loaded(
        "model: some/model\n"
        "num_workers: 64\n"
        "max_retrys: 2\n"
        "gen_strip_message_history: true\n"
        "otlp_config: {otlp_traces_endpoint: 'grpc://otel:4317'}\n"
        "context_servers:\n"
        "  tensor_parallel_size: 2\n"
        "  urls: [ctx:8001, gen:8002]\n"
        "generation_servers:\n"
        "  urls: [gen:8002]\n"
        "  router:\n"
        "    type: kv_cache_aware\n"
        "    load_weight: 0.5\n"
    )
    wanted = {
        1: "model has no effect",
        2: "Fleet's most is 31",
        3: "did you mean 'max_retries'",
        4: "gen_strip_message_history has no effect",
        5: "otlp_config.otlp_traces_endpoint has no effect",
        7: "context_servers.tensor_parallel_size has no effect",
        8: "gen:8002 has no effect",
        13: "generation_servers.router.load_weight has no effect",
    }
    found = {int(warning.split(":")[1]): warning for warning in result.warnings}
    assert found.keys() == wanted.keys()
    assert all(wanted[line] in found[line] for line in wanted), found
    assert (result.settings.generators, result.settings.http_workers, len(result.upstreams)) == (0, 31, 2)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (
            "context_servers: {urls: [a:1]}\ngeneration_servers: {num_instances: 1}",
            "2: generation_servers needs `urls`",
        ),
        ("generation_servers:\n  urls: [a:1]\n  num_instances: 2", "3: .*num_instances is 2, but there are 1 urls"),
        ("generation_servers:\n  urls: [a:1]\n  router: {type: best}", "3: .*must be one of round_robin"),
        ("generation_servers:\n  urls:\n    - a:1\n    - a:port", "4: .*not an engine address"),
        ("generation_servers: [a:1]", "1: generation_servers must be a map"),
        ("disagg_cluster:\n  cluster_url: etcd://a:1", "2: .*did you mean 'cluster_uri'"),
        (SERVERS + "num_workers: many", "3: num_workers must be a whole number"),
        (SERVERS + "schedule_style: last", "3: .*must be one of context_first"),
        (SERVERS + "conditional_disagg_config: {max_local_prefill: 5}", "3: .*did you mean 'max_local_prefill_length'"),
    ],
)
def test_a_mistake_is_refused_at_its_line(text, problem):
    with pytest.raises(SettingsError, match=f"^fleet.yaml:{problem}"):
        loaded(text)
