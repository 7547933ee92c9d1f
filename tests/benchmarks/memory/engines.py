"""Generators' engines that compute nothing, and give results as large as a big model's."""

from collections.abc import Callable

import numpy as np

from fleet.generator.engine import EngineConfig, Prediction
from fleet.generator.engines.sim import SimEngine
from fleet.generator.task_engine import EncoderInfo, Floats, Integers, Media
from ipc.generation.tasks import RenderRequest

_random = np.random.default_rng(0)


class ScoringEngine(SimEngine):
    """Gives logits, so that each token has all its alternatives. It scores few tokens, which keeps sampling quick."""

    _LOGITS = _random.standard_normal(64, np.float32)

    def _predict(self, states: list[int]) -> Prediction:
        return np.tile(self._LOGITS, (len(states), 1))


class WideEncoder:
    info = EncoderInfo(vocab_size=2**16, max_context=512, width=4096, step_tokens=512)
    _STATE = _random.standard_normal(info.width, np.float32)

    def __init__(self, config: EngineConfig, task: str) -> None:
        self._reranks = task == "rerank"

    def encode(self, tokens: Integers, token_types: Integers, lengths: Integers) -> Floats:
        if self._reranks:
            return np.zeros((len(tokens), 1), np.float32)
        return np.broadcast_to(self._STATE, (*tokens.shape, self.info.width))


class BlankRenderer:
    """A result takes three bytes for each pixel."""

    def __init__(self, config: EngineConfig, task: str) -> None:
        pass

    def check(self, request: RenderRequest) -> None:
        pass

    def render(self, request: RenderRequest, on_step: Callable[[float], None]) -> Media:
        width, height = request.size or (64, 64)
        return Media(files=[bytes(3 * width * height)] * request.count, size=(width, height), seconds=1)
