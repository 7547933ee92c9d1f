"""`sglang.launch_server`, as of 1.0.1."""

from typing import ClassVar

from fleet.launcher.entry import PresetEntry, require
from fleet.launcher.presets.base import EnginePreset, Instance, LaunchSpec
from ipc.addresses import host_port

_ATTENTION_PORTS = 14  # It derives ports up to 13 above `--dist-init-addr`, and one for each rank.


class Sglang(EnginePreset):
    """The preset for SGLang."""

    program = ("python3", "-m", "sglang.launch_server")
    own_keys = ("dp", "pp", "nodes", "cache_events", "kv_connector", "attention_dp", "sleep", "adapters")
    reserved_flags: ClassVar = {
        **dict.fromkeys(("--tp", "--tp-size", "--tensor-parallel-size"), "tp"),
        **dict.fromkeys(("--dp", "--dp-size", "--data-parallel-size"), "dp"),
        **dict.fromkeys(("--pp-size", "--pipeline-parallel-size"), "pp"),
        "--attn-dp-size": "attention_dp",
        "--nnodes": "nodes",
        "--served-model-name": "served_name",
        "--disaggregation-mode": "role",
        "--kv-events-config": "cache_events",
    }
    needs_equal_shards = True

    def check(self, entry: PresetEntry) -> None:
        replicas = entry.dp > 1 and not entry.attention_dp
        require(not (replicas and entry.nodes > 1), "dp", "SGLang spreads DP over machines only with attention_dp")
        sizes_adapters = entry.passes("--max-lora-rank") and entry.passes("--lora-target-modules")
        needs = "to load adapters later, SGLang needs --max-lora-rank and --lora-target-modules in `args`"
        require(not entry.adapters or sizes_adapters or entry.passes("--lora-paths"), "adapters", needs)

    def launch(self, instance: Instance) -> LaunchSpec:
        entry = instance.entry
        launch = LaunchSpec()
        launch.add("--model-path", instance.model, "--served-model-name", entry.served)
        launch.add("--host", entry.host, "--port", instance.port, "--enable-cache-report")
        # Keep the supervisor's probes of /health from generating a token. The coordinator checks the scheduler.
        launch.env["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "0"
        if entry.passes("--enable-priority-scheduling", "--config"):
            # Serve lower values first, as Fleet's queue does. SGLang's default is the reverse.
            launch.add("--schedule-low-priority-values-first")
        if entry.pp > 1:
            launch.add("--pp-size", entry.pp)
        if instance.accelerator == "cpu":
            launch.add("--device", "cpu")
            launch.env["SGLANG_USE_CPU_ENGINE"] = "1"
        rendezvous = instance.leader
        if entry.dp > 1 and not entry.attention_dp:
            launch.add("--tp-size", entry.tp, "--dp-size", entry.dp)  # Each replica picks its own NCCL port.
        else:
            launch.add("--tp-size", entry.stage_size, "--nccl-port", instance.spare_ports.take())
            if entry.dp > 1:
                launch.add("--attn-dp-size", entry.dp)
                rendezvous = rendezvous or ("127.0.0.1", instance.spare_ports.take(_ATTENTION_PORTS + entry.dp))
        if entry.dp > 1:
            launch.settings["dp_aware"] = True
        if rendezvous:
            launch.add("--dist-init-addr", host_port(*rendezvous))
        if entry.nodes > 1:
            launch.add("--nnodes", entry.nodes, "--node-rank", entry.node_rank)
        if entry.node_rank:
            launch.mark_headless()
        if entry.disaggregated:
            launch.add(
                "--disaggregation-mode", entry.engine_role, "--disaggregation-transfer-backend", entry.kv_connector
            )
        if entry.engine_role == "prefill":
            # Every node registers with the leader's bootstrap server, so all must name the same port.
            port = instance.leader[1] - 1 if instance.leader else instance.spare_ports.take()
            launch.add("--disaggregation-bootstrap-port", port)
            launch.settings["bootstrap_port"] = port
        if entry.cache_events:
            config = launch.zmq_events(instance.take_event_socket(), instance.take_event_socket())
            launch.add("--kv-events-config", {**config, "bind": True})
        if entry.sleep:
            launch.add_flag(entry, "--enable-memory-saver")
            launch.add_flag(entry, "--enable-weights-cpu-backup")  # or it would wake with no weights
        if entry.adapters:
            launch.add_flag(entry, "--enable-lora")
        if (entry.sleep or entry.adapters) and not entry.passes("--admin-api-key"):
            launch.add("--admin-api-key", "{admin_key}")  # It refuses those routes to a caller with no such key.
        return launch
