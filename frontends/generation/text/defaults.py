"""The sampling parameters that a model's `generation_config.json` sets for requests that leave them out."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
TopK = Annotated[int, Meta(ge=-1)]


class SamplingDefaults(Struct, frozen=True):
    """Where the file is silent, these are OpenAI's defaults."""

    do_sample: bool = True
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Share = 1.0
    top_k: TopK = 0
    min_p: Share = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    max_new_tokens: Annotated[int, Meta(ge=0)] = 0  # 0: not set
    min_new_tokens: Annotated[int, Meta(ge=0)] = 0


def read_defaults(config: dict[str, Any]) -> SamplingDefaults:
    """Raises `msgspec.ValidationError`."""
    given = {name: value for name, value in config.items() if value is not None}
    return msgspec.convert(given, SamplingDefaults, strict=False)
