"""LightLLM 1.2.0. Under P/D its own master pairs the nodes, and is the only one that gets requests."""

import os
import re
from typing import ClassVar

from fleet.launcher.entry import PresetEntry, require
from fleet.launcher.presets.base import EnginePreset, Instance, LaunchSpec
from ipc.addresses import is_loopback

_RUN_MODES = {"any": "normal", "master": "pd_master", "prefill": "prefill", "decode": "decode"}
# Node 0 also binds this port + 100 + each other node's rank. Those fall in the upper half of the next instance's
# rendezvous ports, which no preset uses.
_HTTP_MANAGER_OFFSET = 49


class Lightllm(EnginePreset):
    """The preset for LightLLM."""

    program = ("python3", "-m", "lightllm.server.api_server")
    accelerators = ("cuda",)
    own_keys = ("dp", "nodes", "master")
    reserved_flags: ClassVar = {
        "--tp": "tp",
        "--dp": "dp",
        "--nnodes": "nodes",
        "--run-mode": "role",
        "--model-name": "served_name",
    }

    def check(self, entry: PresetEntry) -> None:
        if entry.disaggregated:
            require(not is_loopback(entry.host), "host", "LightLLM's nodes exit on a loopback address; set host")
        else:
            require(not entry.master, "master", "only prefill and decode nodes have a master")
        if entry.engine_role == "master":
            require(entry.count == (1, 1), "instances", "nodes register with one master")
            require(entry.world_size == entry.nodes == 1, "role", "a master runs no model; remove tp, dp and nodes")

    def devices_needed(self, entry: PresetEntry) -> int:
        return 0 if entry.engine_role == "master" else super().devices_needed(entry)

    def launch(self, instance: Instance) -> LaunchSpec:
        entry = instance.entry
        is_folder = os.path.isdir(os.path.join(entry.working_dir or "", instance.model))
        is_hub_id = not is_folder and re.fullmatch(r"\w[\w.-]*/[\w.-]+", instance.model)
        require(not is_hub_id, "model", f"LightLLM reads only a folder; download {entry.model} and give its path")
        launch = LaunchSpec()
        if entry.command and os.path.isabs(entry.command[0]):
            # LightLLM starts `hypercorn` by name, and that lies beside the Python of its environment.
            launch.env["PATH"] = os.pathsep.join([os.path.dirname(entry.command[0]), *os.get_exec_path()])
        launch.add(
            "--model_dir", instance.model, "--model_name", entry.served, "--run_mode", _RUN_MODES[entry.engine_role]
        )
        launch.add("--host", entry.host, "--port", instance.port)
        if entry.engine_role == "master":
            # Its /health fails while a node is away, which restarting the master would not mend.
            launch.settings["liveness_path"] = "/liveness"
            return launch
        launch.add("--tp", entry.world_size, "--dp", entry.dp)
        launch.add("--nccl_port", instance.leader[1] if instance.leader else instance.spare_ports.take())
        if instance.leader:
            launch.add("--nccl_host", instance.leader[0], "--nnodes", entry.nodes, "--node_rank", entry.node_rank)
        if instance.leader and entry.dp == 1:
            launch.add("--multinode_router_gloo_port", instance.leader[1] + 1)
            launch.add("--multinode_httpmanager_port", instance.leader[1] + _HTTP_MANAGER_OFFSET)
        if entry.node_rank:
            launch.mark_headless()
        if entry.disaggregated and instance.master:
            launch.add("--pd_trans_mode", "nixl")
            launch.add("--pd_master_ip", instance.master[0], "--pd_master_port", instance.master[1])
            launch.settings["routed"] = False
        return launch
