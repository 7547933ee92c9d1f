"""`vllm serve`, as of 0.35.0."""

from typing import Any, ClassVar

from fleet.launcher.presets.base import EnginePreset, EventSocket, Instance, LaunchSpec
from ipc.addresses import is_loopback


class Vllm(EnginePreset):
    """The preset for vLLM."""

    program = ("vllm", "serve")
    own_keys = ("dp", "pp", "nodes", "cache_events", "kv_connector", "sleep", "adapters")
    reserved_flags: ClassVar = {
        "--tensor-parallel-size": "tp",
        "-tp": "tp",
        "--data-parallel-size": "dp",
        "-dp": "dp",
        "--pipeline-parallel-size": "pp",
        "-pp": "pp",
        "--nnodes": "nodes",
        "--served-model-name": "served_name",
        "--kv-events-config": "cache_events",
    }
    needs_equal_shards = True

    def launch(self, instance: Instance) -> LaunchSpec:
        entry = instance.entry
        launch = LaunchSpec()
        launch.add(instance.model, "--served-model-name", entry.served, "--tensor-parallel-size", entry.tp)
        if entry.pp > 1:
            launch.add("--pipeline-parallel-size", entry.pp)
        if entry.node_rank:
            launch.add("--headless")
            launch.mark_headless()
        else:
            # Without the details, replies have no `cached_tokens` for routing to learn from.
            launch.add("--host", entry.host, "--port", instance.port, "--enable-prompt-tokens-details")
        if entry.dp > 1:
            rpc_port = instance.leader[1] + 1 if instance.leader else instance.spare_ports.take()
            launch.add("--data-parallel-size", entry.dp, "--data-parallel-rpc-port", rpc_port)
            launch.settings["dp_aware"] = True
        if instance.leader:
            launch.add("--nnodes", entry.nodes, "--node-rank", entry.node_rank)
            launch.add("--master-addr", instance.leader[0], "--master-port", instance.leader[1])
        if entry.disaggregated:
            launch.add("--kv-transfer-config", self._transfer_config(instance, launch))
        if entry.cache_events:
            launch.add("--kv-events-config", self._events_config(instance, launch))
        if self._sleeps(instance):
            if instance.accelerator != "cpu":  # On a CPU, it pauses without the flag, and refuses the flag.
                launch.add_flag(entry, "--enable-sleep-mode")
            launch.env["VLLM_SERVER_DEV_MODE"] = "1"
            launch.settings["sleep"] = True
        if entry.adapters:
            launch.add_flag(entry, "--enable-lora")
            launch.env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        return launch

    def _sleeps(self, instance: Instance) -> bool:
        """By default, a model that is loaded on demand sleeps where that frees a GPU."""
        entry = instance.entry
        if entry.sleep is not None:
            return entry.sleep
        on_gpu = instance.accelerator == "cuda" and instance.has_devices
        can_sleep = entry.passes("--enable-sleep-mode") or (on_gpu and not entry.disaggregated)
        return can_sleep and entry.count.least == 0 < entry.count.most

    def _events_config(self, instance: Instance, launch: LaunchSpec) -> dict[str, Any]:
        # vLLM's publisher binds only `*` or ipc://, and cannot add a DP rank to the latter.
        events = instance.take_event_socket(any_interface=True)
        if instance.entry.dp == 1 and is_loopback(instance.dial_host):
            abstract = f"ipc://@fleet-kv-events-{instance.port}"
            events = EventSocket(abstract, abstract)
        return {"enable_kv_cache_events": True, **launch.zmq_events(events, instance.take_event_socket())}

    def _transfer_config(self, instance: Instance, launch: LaunchSpec) -> dict[str, Any]:
        entry = instance.entry
        config = {"kv_role": "kv_producer" if entry.engine_role == "prefill" else "kv_consumer"}
        if entry.engine_role == "decode":
            # Compute the prompt here if its KV cannot be fetched. By default the request fails with a 500.
            config["kv_load_failure_policy"] = "recompute"
        if entry.kv_connector == "mooncake":
            if entry.engine_role == "prefill":
                port = instance.leader[1] + 2 if instance.leader else instance.spare_ports.take()
                launch.env["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = str(port)
                launch.settings["bootstrap_port"] = port
            return {"kv_connector": "MooncakeConnector", **config}
        launch.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = entry.host
        # The engine adds its DP rank; older releases add rank x TP.
        launch.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(instance.spare_ports.take(entry.stage_size))
        if instance.accelerator in ("gaudi", "cpu"):
            config["kv_buffer_device"] = "cpu"
        return {"kv_connector": "NixlConnector", **config}
