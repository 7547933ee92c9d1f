"""`trtllm-serve`, which takes most of its settings from a YAML file."""

from typing import Any, ClassVar

import yaml

from fleet.launcher.entry import PresetEntry, require
from fleet.launcher.presets.base import EnginePreset, Instance, LaunchSpec


class Trtllm(EnginePreset):
    """The preset for TensorRT-LLM."""

    program = ("trtllm-serve",)
    accelerators = ("cuda",)
    own_keys = ("dp", "pp", "cache_events", "kv_connector", "options", "schedule_style", "internal_auth_key")
    reserved_flags: ClassVar = {
        **dict.fromkeys(("--tp-size", "--tensor-parallel-size"), "tp"),
        **dict.fromkeys(("--pp-size", "--pipeline-parallel-size"), "pp"),
        **dict.fromkeys(("--config", "--extra-llm-api-options"), "options"),
        "--served-model-name": "served_name",
    }

    def check(self, entry: PresetEntry) -> None:
        require(entry.tp == 1 or entry.dp == 1, "dp", "TensorRT-LLM gives each DP rank one device; set tp or dp to 1")
        early = entry.schedule_style == "generation_first"
        require(not early or entry.kv_connector == "nixl", "kv_connector", "generation_first works only with nixl")
        require("tensor_parallel_size" not in entry.options, "options", "set tp, not tensor_parallel_size")

    def launch(self, instance: Instance) -> LaunchSpec:
        entry = instance.entry
        launch = LaunchSpec()
        launch.add(instance.model, "--served_model_name", entry.served, "--host", entry.host, "--port", instance.port)
        launch.add("--tp_size", entry.stage_size)
        if entry.pp > 1:
            launch.add("--pp_size", entry.pp)
        config: dict[str, Any] = {}
        if entry.dp > 1:
            config["enable_attention_dp"] = True
        if entry.disaggregated:
            config["cache_transceiver_config"] = {"backend": entry.kv_connector.upper()}
            if entry.schedule_style == "generation_first":
                # The other runtime does not report the endpoint that a generation worker dials.
                config["cache_transceiver_config"]["transceiver_runtime"] = "PYTHON"
        if entry.engine_role == "prefill":
            config["disable_overlap_scheduler"] = True
        if entry.internal_auth_key:
            config["internal_request_auth_key"] = entry.internal_auth_key
        if entry.cache_events:
            config["kv_cache_config"] = {"enable_block_reuse": True, "event_buffer_max_size": 1024}
            launch.settings["kv_events"] = {"transport": "trtllm"}
        for key, value in entry.options.items():
            both_maps = isinstance(value, dict) and isinstance(config.get(key), dict)
            config[key] = {**config[key], **value} if both_maps else value
        if config:
            launch.add("--extra_llm_api_options", "{file:options.yaml}")
            launch.settings["files"] = {"options.yaml": yaml.safe_dump(config)}
        return launch
