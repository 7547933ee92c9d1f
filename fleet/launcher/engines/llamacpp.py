"""llama.cpp's `llama-server`. It is given devices only where the entry asks for them."""

import os
from typing import ClassVar

from fleet.launcher.engines.base import Engine, Instance, Launch
from fleet.launcher.entry import Preset, require


class Llamacpp(Engine):
    program = ("llama-server",)
    accelerators = ("cuda", "rocm", "xpu")
    keys = ()
    reserved_flags: ClassVar = {"--alias": "served_name", "-a": "served_name"}

    def check(self, entry: Preset) -> None:
        require(entry.part == "any", "role", "llama.cpp cannot hand KV from one server to another")

    def devices_needed(self, entry: Preset) -> int:
        return entry.tp if entry.devices or entry.accelerator or entry.tp > 1 else 0

    def launch(self, instance: Instance) -> Launch:
        entry, launch = instance.entry, Launch()
        local = os.path.isabs(instance.model) or instance.model.endswith(".gguf")
        launch.add("--model" if local else "--hf-repo", instance.model, "--alias", entry.served)
        launch.add("--host", entry.host, "--port", instance.port)
        if entry.instances > 1 and not self.devices_needed(entry) and {"-t", "--threads"}.isdisjoint(entry.args):
            # Each would otherwise spin on every core.
            launch.add("--threads", max(1, len(os.sched_getaffinity(0)) // entry.instances))
        return launch
