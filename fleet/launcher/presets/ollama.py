"""`ollama serve`, as of 0.24.0. Ollama has no flags, and takes its settings from variables."""

import os
import re
import sys
from typing import ClassVar

from fleet.launcher.entry import PresetEntry, require
from fleet.launcher.presets.base import EnginePreset, Instance, LaunchSpec
from ipc.addresses import host_port

# [host/][namespace/]model[:tag]
_MODEL_NAME = re.compile(r"(\w[\w.:-]*/)?(\w[\w-]*/)?\w[\w.-]*(:\w[\w.-]*)?", re.ASCII)
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES")


class Ollama(EnginePreset):
    """The preset for Ollama. Each instance serves the entry's one model, whatever else its models folder holds."""

    program = ("ollama", "serve")
    accelerators = ("cuda", "rocm", "cpu")
    own_keys = ()
    reserved_flags: ClassVar = {}

    def check(self, entry: PresetEntry) -> None:
        require(entry.engine_role == "any", "role", "Ollama cannot hand KV from one server to another")
        require(not entry.args, "args", "`ollama serve` takes no arguments; set OLLAMA_* variables under `env`")
        require("OLLAMA_HOST" not in entry.env, "env", "set `host` and `port` rather than OLLAMA_HOST")
        require(entry.command[-1:] in ((), ("serve",)), "command", "the command must end in `serve`")

    def check_pair(self, entry: PresetEntry, other: PresetEntry) -> None:
        """A name in a models folder stands for one model, so one entry's copy would replace the other's model."""
        if entry.model != other.model and entry.env.get("OLLAMA_MODELS") == other.env.get("OLLAMA_MODELS"):
            shared = _full_names(entry) & _full_names(other)
            advice = "give each its own `served_name` or OLLAMA_MODELS"
            require(
                not shared, "served_name", f"{other.label} has another model called {' and '.join(shared)}; {advice}"
            )

    def launch(self, instance: Instance) -> LaunchSpec:
        entry = instance.entry
        missing = not os.path.isabs(instance.model) and instance.model.endswith(".gguf")
        require(not missing, "model", f"there is no file {entry.model}")
        unfit = f"Ollama cannot call a model {entry.served!r}; set `served_name` to a name such as my-model:8b"
        require(_MODEL_NAME.fullmatch(entry.served), "served_name", unfit)
        launch = LaunchSpec()
        launch.env = {
            "OLLAMA_HOST": host_port(entry.host, instance.port),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_KEEP_ALIVE": "-1",
            # A start would otherwise delete the partial downloads of other servers that share the models folder.
            "OLLAMA_NOPRUNE": "1",
        }
        if instance.accelerator == "cpu":
            launch.env |= dict.fromkeys(_GPU_VARIABLES, "-1")
        elif entry.tp > 1:
            launch.env["OLLAMA_SCHED_SPREAD"] = "1"
        setup = [sys.executable, "-P", "-m", "fleet.launcher.presets.ollama_setup"]
        launch.settings = {
            "wrapper": [*setup, instance.model, entry.served, instance.spare_ports.take()],
            "models": [entry.served],
            "health_path": "/api/version",
            "engine": None,  # detected
        }
        return launch


def _full_names(entry: PresetEntry) -> set[str]:
    return {name.lower() if ":" in name else f"{name.lower()}:latest" for name in (entry.model, entry.served)}
