"""LightLLM."""

from coordinator.workers.probes.base import EngineProbe


class LightllmProbe(EngineProbe):
    name = "lightllm"
    server_info_keys = frozenset({"run_mode"})
    owned_by = "lightllm"
