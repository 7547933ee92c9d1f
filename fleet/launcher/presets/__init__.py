"""Each engine's command line."""

from fleet.launcher.presets.base import EnginePreset
from fleet.launcher.presets.lightllm import Lightllm
from fleet.launcher.presets.llamacpp import Llamacpp
from fleet.launcher.presets.ollama import Ollama
from fleet.launcher.presets.sglang import Sglang
from fleet.launcher.presets.trtllm import Trtllm
from fleet.launcher.presets.vllm import Vllm

PRESETS: dict[str, EnginePreset] = {
    "vllm": Vllm(),
    "sglang": Sglang(),
    "trtllm": Trtllm(),
    "lightllm": Lightllm(),
    "llamacpp": Llamacpp(),
    "ollama": Ollama(),
}
