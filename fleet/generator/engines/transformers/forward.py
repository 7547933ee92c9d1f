"""One forward pass, over the differences between transformers' model classes."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

# The cache argument's name differs between models, and between releases of transformers.
_CACHE_NAMES = ("past_key_values", "cache", "cache_params", "state")


class Forward:
    """Calls a model with the arguments that its class takes."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device = model.device
        self._parameters = set(inspect.signature(model.forward).parameters)
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), _CACHE_NAMES[0])

    @property
    def takes_positions(self) -> bool:
        return "position_ids" in self._parameters

    def __call__(self, tokens: Sequence[Sequence[int]], cache: Any, **inputs: Any) -> tuple[Any, Any]:
        """The last position's logits, as fp32 on the CPU, and the model's cache; None if it keeps none."""
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = 1
        if cache is not None:
            inputs[self._cache_name] = cache
        output = self.model(input_ids=torch.tensor(tokens, device=self.device), use_cache=True, **inputs)
        return output.logits[:, -1].float().cpu().numpy(), output.get(self._cache_name)
