"""Each engine's command line. No I/O."""

from fleet.launcher.engines.base import Engine
from fleet.launcher.engines.lightllm import Lightllm
from fleet.launcher.engines.llamacpp import Llamacpp
from fleet.launcher.engines.sglang import Sglang
from fleet.launcher.engines.trtllm import Trtllm
from fleet.launcher.engines.vllm import Vllm

ENGINES: dict[str, Engine] = {
    "vllm": Vllm(),
    "sglang": Sglang(),
    "trtllm": Trtllm(),
    "lightllm": Lightllm(),
    "llamacpp": Llamacpp(),
}
