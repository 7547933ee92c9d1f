"""Servers that stand in for the engines that need a GPU.

Each enforces the rules in its engine's source: it rejects what the engine rejects, serves the engine's
discovery routes, and as a decode worker answers only when the hand-off matches. They run in the test's
process: `with Vllm("prefill") as server:` gives `server.url`.

`tests/real/engines/test_contract.py` holds the vLLM and SGLang stand-ins to the real engines.
"""

from tests.support.standins.lightllm import LightllmMaster, LightllmNode
from tests.support.standins.model import MODEL, STOPS_AT_ONCE, expected_text
from tests.support.standins.sglang import Sglang
from tests.support.standins.trtllm import Trtllm
from tests.support.standins.vllm import Vllm

__all__ = ["MODEL", "STOPS_AT_ONCE", "LightllmMaster", "LightllmNode", "Sglang", "Trtllm", "Vllm", "expected_text"]
