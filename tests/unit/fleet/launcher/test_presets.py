"""Presets become the right commands, and impossible layouts are refused."""

import json
import os
import random
import re
import shlex
import subprocess

import pytest
import yaml

from fleet.launcher.devices import host_inventory
from fleet.launcher.presets import PRESETS
from fleet.schema.tree import SettingsError
from fleet.settings.engines import instances
from tests.support.fleet import FLEETCTL
from tests.support.launcher_layouts import config, examples, flag, launched, loaded

VLLM, SGLANG, TRTLLM = {"preset": "vllm"}, {"preset": "sglang"}, {"preset": "trtllm"}
PREFILL, DECODE = {"role": "prefill"}, {"role": "decode"}
OLLAMA = {"preset": "ollama"}
LIGHTLLM_NODE = {"preset": "lightllm", "host": "10.0.0.5"}


def ports_of(engine):
    """Every port that the engine binds, with the offsets that it adds itself."""
    ranks = int(
        flag(engine, "--data-parallel-size") or flag(engine, "--dp-size") or flag(engine, "--attn-dp-size") or 1
    )
    singles = ("--port", "--data-parallel-rpc-port", "--nccl-port", "--nccl_port", "--disaggregation-bootstrap-port")
    spans = [(flag(engine, name), 1) for name in singles] + [(engine.env.get("VLLM_MOONCAKE_BOOTSTRAP_PORT"), 1)]
    spans.append(
        (engine.env.get("VLLM_NIXL_SIDE_CHANNEL_PORT"), ranks * int(flag(engine, "--tensor-parallel-size") or 1))
    )
    spans.append(((flag(engine, "--dist-init-addr") or "").rpartition(":")[2], max(14, 7 + ranks)))
    spans += [(port, ranks) for port in re.findall(r"tcp://[^:]+:(\d+)", flag(engine, "--kv-events-config") or "")]
    return [port for first, span in spans if first for port in range(int(first), int(first) + span)]


def test_vllm_has_its_own_tp_and_dp_for_each_role():
    engines = launched(VLLM | PREFILL | {"instances": 2, "tp": 2}, VLLM | DECODE | {"dp": 4, "args": ["--seed", 1]})
    assert {name: engine.env["CUDA_VISIBLE_DEVICES"] for name, engine in engines.items()} == {
        "vllm-prefill-0": "0,1",
        "vllm-prefill-1": "2,3",
        "vllm-decode-0": "4,5,6,7",
    }
    prefill, decode = engines["vllm-prefill-1"], engines["vllm-decode-0"]
    assert (prefill.argv[:3], decode.argv[-2:]) == (("vllm", "serve", "m"), ("--seed", "1"))
    assert (flag(prefill, "--tensor-parallel-size"), flag(prefill, "--data-parallel-size")) == ("2", None)
    assert (flag(decode, "--tensor-parallel-size"), flag(decode, "--data-parallel-size")) == ("1", "4")
    assert [json.loads(flag(engine, "--kv-transfer-config")) for engine in (prefill, decode)] == [
        {"kv_connector": "NixlConnector", "kv_role": "kv_producer"},
        {"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_load_failure_policy": "recompute"},
    ]
    assert (prefill.entry.role, decode.entry.role, decode.entry.dp_aware) == ("context", "generation", True)
    assert flag(decode, "--port") == str(decode.port)


def test_fleet_is_told_the_bootstrap_port_that_the_engine_is_given():
    mooncake = {"kv_connector": "mooncake"}
    prefill = launched(VLLM | PREFILL | mooncake, VLLM | DECODE | mooncake)["vllm-prefill-0"]
    assert (prefill.entry.kv_connector, str(prefill.entry.bootstrap_port)) == (
        "mooncake",
        prefill.env["VLLM_MOONCAKE_BOOTSTRAP_PORT"],
    )
    prefill = launched(SGLANG | PREFILL, SGLANG | DECODE)["sglang-prefill-0"]
    assert str(prefill.entry.bootstrap_port) == flag(prefill, "--disaggregation-bootstrap-port")


@pytest.mark.parametrize(
    ("entry", "events", "replay"),
    [
        (SGLANG, "tcp://127.0.0.1:", "tcp://127.0.0.1:"),
        (SGLANG | {"host": "0.0.0.0", "dp": 2}, "tcp://127.0.0.1:", "tcp://127.0.0.1:"),
        (SGLANG | {"host": "10.0.0.5"}, "tcp://10.0.0.5:", "tcp://10.0.0.5:"),
        (SGLANG | {"host": "gpu-1"}, "tcp://*:", "tcp://*:"),
        (VLLM, "ipc://@", "tcp://127.0.0.1:"),
        (VLLM | {"dp": 2}, "tcp://*:", "tcp://127.0.0.1:"),
        (VLLM | {"host": "10.0.0.5"}, "tcp://*:", "tcp://10.0.0.5:"),
    ],
)
def test_cache_events_are_bound_as_narrowly_as_the_engine_allows(entry, events, replay):
    [engine] = launched(entry | {"cache_events": True}).values()
    published = json.loads(flag(engine, "--kv-events-config"))
    assert published["endpoint"].startswith(events)
    assert published["replay_endpoint"].startswith(replay)
    assert published.get("bind") is (True if entry["preset"] == "sglang" else None)
    assert engine.kv_events.endpoint == published["endpoint"].replace("*", engine.entry.host)
    assert engine.kv_events.replay_endpoint == published["replay_endpoint"].replace("*", engine.entry.host)


@pytest.mark.parametrize(
    ("entry", "tp", "pp"),
    [
        (VLLM, "--tensor-parallel-size", "--pipeline-parallel-size"),
        (SGLANG, "--tp-size", "--pp-size"),
        (TRTLLM, "--tp_size", "--pp_size"),
    ],
)
def test_pipeline_stages_get_devices_of_their_own(entry, tp, pp):
    [engine] = launched(entry | {"tp": 2, "pp": 3}).values()
    assert (flag(engine, tp), flag(engine, pp), len(engine.devices)) == ("2", "3", 6)
    with pytest.raises(SettingsError, match="set `pp`"):
        launched(entry | {"args": [pp, 2]})
    [engine] = launched(entry | {"args": [pp, 2], "env": {"CUDA_VISIBLE_DEVICES": "0,1"}}).values()
    assert engine.env["CUDA_VISIBLE_DEVICES"] == "0,1"


def test_sglang_orders_priorities_as_fleet_does():
    [engine] = launched(SGLANG | {"args": ["--enable-priority-scheduling"]}).values()
    assert "--schedule-low-priority-values-first" in engine.argv


def test_lightllm_instances_that_span_machines_share_no_port():
    ports = []
    for engine in launched({"preset": "lightllm", "instances": 3, "tp": 4, "nodes": 4, "leader": "a"}).values():
        manager = int(flag(engine, "--multinode_httpmanager_port"))
        ports += [manager, *range(manager + 101, manager + 104), int(flag(engine, "--multinode_router_gloo_port"))]
        ports += ports_of(engine)
    assert len(ports) == len(set(ports))


def test_lightllm_finds_the_programs_of_its_own_environment():
    [engine] = launched({"preset": "lightllm", "command": "/opt/env/bin/python -m lightllm.server.api_server"}).values()
    assert engine.env["PATH"] == f"/opt/env/bin:{os.environ['PATH']}"


def test_ollama_is_set_up_by_variables_and_serves_only_its_entrys_model():
    gpu, cpu = launched(
        OLLAMA | {"name": "a", "model": "qwen3:8b", "tp": 2, "env": {"OLLAMA_KEEP_ALIVE": "5m"}},
        OLLAMA | {"name": "b", "model": "hf.co/org/repo-GGUF:Q4_K_M", "served_name": "chat", "accelerator": "cpu"},
    ).values()
    assert gpu.argv[-2:] == ("ollama", "serve")
    assert gpu.env == {
        "CUDA_VISIBLE_DEVICES": "0,1",
        "OLLAMA_HOST": f"127.0.0.1:{gpu.port}",
        "OLLAMA_KEEP_ALIVE": "5m",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NOPRUNE": "1",
        "OLLAMA_SCHED_SPREAD": "1",
    }
    assert (gpu.entry.models, cpu.entry.models) == (("qwen3:8b",), ("chat",))
    assert cpu.env["CUDA_VISIBLE_DEVICES"] == "-1"


def test_sglang_counts_attention_ranks_inside_tp():
    replicas, attention = launched(
        SGLANG | {"name": "a", "tp": 2, "dp": 2}, SGLANG | {"name": "b", "tp": 2, "dp": 2, "attention_dp": True}
    ).values()
    sizes = ("--tp-size", "--dp-size", "--attn-dp-size")
    assert [[flag(engine, name) for name in sizes] for engine in (replicas, attention)] == [
        ["2", "2", None],
        ["4", None, "2"],
    ]


def test_trtllm_gets_a_file_with_the_users_options_laid_over_it():
    shared = {"schedule_style": "generation_first", "internal_auth_key": "secret"}
    options = {"options": {"cache_transceiver_config": {"max_tokens_in_buffer": 8}}}
    decode = launched(TRTLLM | PREFILL | shared, TRTLLM | DECODE | shared | options | {"dp": 2})["trtllm-decode-0"]
    assert yaml.safe_load(decode.files[flag(decode, "--extra_llm_api_options")]) == {
        "cache_transceiver_config": {"backend": "NIXL", "transceiver_runtime": "PYTHON", "max_tokens_in_buffer": 8},
        "enable_attention_dp": True,
        "internal_request_auth_key": "secret",
    }
    assert (flag(decode, "--tp_size"), decode.entry.schedule_style) == ("2", "generation_first")


def test_lightllm_nodes_are_supervised_but_only_the_master_is_routed_to():
    prefill, master, decode = launched(
        LIGHTLLM_NODE | PREFILL, {"preset": "lightllm", "role": "master"}, LIGHTLLM_NODE | DECODE
    ).values()
    assert [engine.entry.routed for engine in (master, prefill, decode)] == [True, False, False]
    assert (master.entry.role, master.devices, master.entry.liveness_path) == ("any", (), "/liveness")
    assert {flag(node, "--pd_master_port") for node in (prefill, decode)} == {str(master.port)}
    [remote] = launched(LIGHTLLM_NODE | PREFILL | {"master": "10.0.0.4:60011"}).values()
    assert (flag(remote, "--pd_master_ip"), flag(remote, "--pd_master_port")) == ("10.0.0.4", "60011")


@pytest.mark.parametrize(
    ("entry", "meeting"),
    [
        (VLLM, ["--master-addr", "--master-port", "--data-parallel-rpc-port"]),
        (SGLANG | {"attention_dp": True}, ["--dist-init-addr"]),
        ({"preset": "lightllm"}, ["--nccl_host", "--nccl_port"]),
    ],
)
def test_nodes_agree_on_where_they_meet_and_only_the_first_is_routed_to(entry, meeting):
    spread = entry | {"tp": 8, "dp": 2, "nodes": 2, "leader": "10.0.0.5"}
    [first] = launched(spread).values()
    [second] = launched(spread | {"node_rank": 1}, port=9000).values()
    assert [flag(first, name) for name in meeting] == [flag(second, name) for name in meeting]
    assert all(flag(first, name) for name in meeting)
    assert (first.entry.routed, second.entry.routed, len(second.devices)) == (True, False, 8)


@pytest.mark.parametrize(
    ("accelerator", "variable"),
    [("rocm", "HIP_VISIBLE_DEVICES"), ("gaudi", "HABANA_VISIBLE_MODULES"), ("xpu", "ZE_AFFINITY_MASK")],
)
def test_each_accelerator_has_its_variable(accelerator, variable):
    engines = launched(VLLM | {"accelerator": accelerator, "instances": 2, "tp": 2, "devices": "2-3,6,7"})
    assert [engine.env for engine in engines.values()] == [{variable: "2,3"}, {variable: "6,7"}]


def test_an_entry_on_the_cpu_takes_no_device():
    cpu = {"accelerator": "cpu", "instances": 9}
    engines = launched(VLLM | cpu, SGLANG | cpu, TRTLLM | {"tp": 8})
    assert (engines["vllm-8"].devices, engines["vllm-8"].env) == ((), {})
    assert flag(engines["sglang-8"], "--device") == "cpu"
    assert len(engines["trtllm-0"].devices) == 8


@pytest.mark.parametrize(
    ("entry", "device"),
    [
        ({}, "none"),
        ({"accelerator": "cpu"}, "none"),
        ({"accelerator": "cuda"}, None),
        ({"devices": [1]}, None),
        ({"args": ["-ngl", 99]}, None),
        ({"args": ["--device", "Vulkan0"]}, "Vulkan0"),
        ({"env": {"CUDA_VISIBLE_DEVICES": 1}}, None),
    ],
)
def test_llamacpp_stays_off_the_gpus_unless_its_entry_asks_for_them(entry, device):
    [engine] = launched({"preset": "llamacpp"} | entry).values()
    assert flag(engine, "--device") == device


def test_devices_go_around_those_that_are_named():
    engines = launched(VLLM | {"tp": 2}, SGLANG | {"devices": [0]}, TRTLLM | {"devices": [0], "share_devices": True})
    assert [engine.devices for engine in engines.values()] == [("1", "2"), ("0",), ("0",)]
    text = config(VLLM) + "  - {name: other, command: [serve, '{port}'], devices: [0]}\n"
    assert instances(loaded(text).settings, {})[0].devices == ("1",)


def test_the_machines_devices_are_counted(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    files = {
        "dev/nvidia0": "",
        "dev/nvidia1": "",
        "dev/nvidiactl": "",
        "sys/class/accel/accel0/device/vendor": "0x1da3\n",
    }
    files["sys/class/drm/renderD128/device/vendor"] = "0x1002\n"  # a display adapter, with no ROCm driver
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_inventory(tmp_path) == {"cuda": ["0", "1"], "gaudi": ["0"]}


def test_a_relative_model_starts_from_the_config_files_folder(tmp_path):
    (tmp_path / "small.gguf").touch()
    [engine] = instances(loaded(config({"preset": "llamacpp", "model": "small.gguf"}), tmp_path).settings, {})
    assert (flag(engine, "--model"), flag(engine, "--alias"), engine.env) == (
        str(tmp_path / "small.gguf"),
        "small.gguf",
        {},
    )


@pytest.mark.parametrize("seed", range(25))
def test_ports_never_collide_and_stay_put_when_the_fleet_grows(seed, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(512))))
    draw = random.Random(seed)
    entries = []
    for model in "abc":
        shared = draw.choice([VLLM, SGLANG, SGLANG | {"attention_dp": True}])
        shared = shared | {"model": model, "cache_events": True, "kv_connector": draw.choice(["nixl", "mooncake"])}
        for role in ("prefill", "decode"):
            sizes = {"instances": draw.randint(1, 7), "tp": draw.choice([1, 2]), "dp": draw.choice([1, 2, 4])}
            entries.append(shared | sizes | {"role": role, "name": f"{model}-{role}"})
    own = {"port": 12000 + 512 * draw.randrange(15), "coordinator_port": 12001 + 512 * draw.randrange(15)}
    before = launched(*entries, **own)
    draw.choice(entries)["instances"] += 1
    after = launched(*entries, VLLM | {"model": "d"}, **own)
    ports = [*own.values(), *(port for engine in after.values() for port in ports_of(engine))]
    assert len(ports) == len(set(ports))
    assert all(ports_of(after[name]) == ports_of(engine) for name, engine in before.items())


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([VLLM | {"tp": 4, "instances": 3}], "needs 12 cuda devices and 8 are free"),
        ([VLLM | {"tp": 8}, SGLANG], "needs 1 cuda devices and 0 are free"),
        ([VLLM | {"tp": 4, "devices": "0-1"}], "needs 4 devices here, not 2"),
        ([VLLM | {"devices": [8]}], "there is no cuda device 8"),
        ([VLLM | {"tp": 2, "devices": [1, 1], "share_devices": True}], "one instance would get 1, 1"),
        ([VLLM | {"devices": [1]}, SGLANG | {"devices": [1]}], "vllm already has device 1"),
        ([VLLM | {"port": 7999, "instances": 2}], "port 8000, which the fleet has"),
        ([VLLM | {"port": 9000, "instances": 2}, SGLANG | {"port": 9001}], "port 9001, which vllm has"),
        ([VLLM | {"port": 65535, "instances": 2}], "the last is 65535"),
        ([VLLM, VLLM | {"name": "vllm"}], "two entries are named vllm"),
        ([VLLM | {"node_rank": 1}], "node_rank must be below nodes"),
        ([VLLM | {"nodes": 2, "tp": 3, "leader": "a"}], "do not split among 2 nodes"),
        ([VLLM | {"nodes": 2, "tp": 2, "dp": 3, "leader": "a"}], "do not fit evenly"),
        ([VLLM | {"nodes": 2, "tp": 2}], "set `leader`"),
        ([VLLM | PREFILL | {"tp": 2}, VLLM | DECODE | {"tp": 3}], "KV cannot move between tp 3"),
        ([VLLM | PREFILL, SGLANG | DECODE], "the same `preset`"),
        ([VLLM | PREFILL, VLLM | DECODE | {"kv_connector": "mooncake"}], "the same `kv_connector`"),
        ([VLLM | DECODE | {"host": "0.0.0.0"}], "must be one address"),
        ([VLLM | {"args": ["--tensor_parallel_size=2"]}], "set `tp`"),
        ([VLLM | {"role": "master"}], "only LightLLM has a master"),
        ([VLLM | {"instnaces": 2}], "did you mean 'instances'"),
        ([VLLM | {"start_timeout": -1}], "start_timeout must be"),
        ([SGLANG | {"dp": 2, "nodes": 2, "leader": "a"}], "only with attention_dp"),
        ([TRTLLM | {"nodes": 2, "tp": 2}], "has no `nodes`"),
        ([TRTLLM | {"accelerator": "rocm"}], "runs on cuda"),
        ([TRTLLM | {"accelerator": "cpu"}], "runs on cuda, not on cpu"),
        ([VLLM | {"accelerator": "cpu", "devices": [0]}], "takes no `devices`"),
        ([{"preset": "lightllm"} | PREFILL], "exit on a loopback address"),
        ([LIGHTLLM_NODE | DECODE], "needs one entry with `role: master`"),
        ([{"preset": "llamacpp"} | DECODE], "cannot hand KV"),
        ([{"preset": "llamacpp", "pp": 2}], "has no `pp`"),
        ([{"preset": "lightllm", "model": "Qwen/Qwen3-8B"}], "LightLLM reads only a folder"),
        ([OLLAMA | {"model": "absent.gguf"}], "there is no file absent.gguf"),
        ([OLLAMA | {"model": "/models/small.gguf"}], "set `served_name`"),
        ([OLLAMA, OLLAMA | {"name": "b", "model": "n", "served_name": "m:latest"}], "another model called m:latest"),
        ([OLLAMA | {"args": ["--verbose"]}], "set OLLAMA_* variables"),
        ([OLLAMA | {"env": {"OLLAMA_HOST": "0.0.0.0"}}], "set `host` and `port`"),
        ([OLLAMA | {"command": ["/opt/ollama"]}], "must end in `serve`"),
    ],
)
def test_an_impossible_layout_is_refused_at_its_line(entries, cause):
    with pytest.raises(SettingsError, match=f"^fleet.yaml:{len(entries) + 1}: .*{re.escape(cause)}"):
        launched(*entries)


def test_the_docs_have_a_working_example_of_each_preset():
    texts = examples("reference/presets.md")
    assert all(instances(loaded(text).settings, {}) for text in texts)
    assert {entry["preset"] for text in texts for entry in yaml.safe_load(text)["engines"]} == set(PRESETS)


def test_plan_prints_commands_that_a_shell_reads_back_and_hides_secrets(tmp_path):
    marker, text = tmp_path / "ran", "it's $HOME; {a}"
    entry = TRTLLM | {"command": ["touch", str(marker)], "internal_auth_key": "s3cret", "env": {"HF_TOKEN": "s3cret"}}
    entry["args"] = ["--note", text, "--api-key", "s3cret", "--admin_token=s3cret"]
    (tmp_path / "fleet.yaml").write_text(config(entry))
    result = subprocess.run(
        [FLEETCTL, "plan", "-c", tmp_path / "fleet.yaml"], capture_output=True, text=True, check=True
    )
    [words] = [shlex.split(line) for line in result.stdout.splitlines() if not line.startswith("#")]
    assert words[:4] == ["CUDA_VISIBLE_DEVICES=0", "HF_TOKEN=***", "touch", str(marker)]
    assert text in words
    assert "s3cret" not in result.stdout
    assert not marker.exists()
