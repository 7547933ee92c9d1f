"""Cuts a request with `n > 1` or several prompts into parts that one KV transfer each can serve. No I/O."""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

from frontends.api.completions import CHAT
from frontends.api.endpoint import Endpoint
from frontends.api.registry import GENERATE
from frontends.disagg.replies import items_of
from frontends.http.json_body import Fields, raw, value_of

MAX_PARTS = 128


@dataclass(slots=True, frozen=True)
class Part:
    """Its choice i is choice `first + i * stride` of the whole reply, which is ordered by prompt, then by sample."""

    fields: Fields
    first: int = 0
    stride: int = 1
    batch_size: int = 0  # how many prompts it has, if they come as a batch

    @property
    def reads_prompt(self) -> bool:
        """Usage counts each prompt once, however many samples it has."""
        return self.first % self.stride == 0


def _batch_of(endpoint: Endpoint, fields: Fields) -> list[Raw]:
    """The prompts, if they come as a batch, even one of one. Empty for a single prompt."""
    for name in ("text", "input_ids", "input_embeds") if endpoint is GENERATE else ("prompt",):
        value = fields.get(name, Raw())
        # One prompt may itself be a list: of token ids, or of embeddings.
        depth = bytes(memoryview(value)[:256]).translate(None, b" \t\r\n")
        if depth.startswith(b"[[[" if name == "input_embeds" else (b'["', b"[[")):
            return items_of(value)
    return []


def split(endpoint: Endpoint, fields: Fields, keep_batches: bool) -> list[Part] | None:
    """None if there would be too many parts. Values of the wrong type are left for the engine to refuse."""
    samples = _sample_count(endpoint, fields)
    batch = _batch_of(endpoint, fields) if keep_batches or endpoint is not CHAT else []
    prompts = [] if keep_batches else batch
    batch_size = len(batch) - len(prompts)
    if samples * max(len(prompts), 1) > MAX_PARTS:
        return None
    wholes = [{**fields, "prompt": prompt} for prompt in prompts] or [fields]
    if samples == 1:
        return [Part(whole, place, 1, batch_size) for place, whole in enumerate(wholes)]
    return [
        Part(_one_sample(endpoint, whole, sample), place * samples + sample, samples, batch_size)
        for place, whole in enumerate(wholes)
        for sample in range(samples)
    ]


def _sample_count(endpoint: Endpoint, fields: Fields) -> int:
    if endpoint is not GENERATE:
        counts = [value_of(fields, "n")]
    else:
        given = value_of(fields, "sampling_params", {})
        counts = [each.get("n") if isinstance(each, dict) else None for each in _listed(given)]
    count = _integer(counts[0]) if counts and all(each == counts[0] for each in counts) else None
    return max(count or 1, 1)


def _one_sample(endpoint: Endpoint, fields: Fields, sample: int) -> Fields:
    """Seeds count up, as within an engine, since equal seeds would give equal samples."""
    fields = {name: value for name, value in fields.items() if name != "rid"}  # Engines refuse a repeated `rid`.
    if endpoint is not GENERATE:
        changes = _single(value_of(fields, "seed"), "seed", sample)
        return {**fields, **{name: raw(value) for name, value in changes.items()}}
    given = value_of(fields, "sampling_params")
    changed = [{**each, **_single(each.get("sampling_seed"), "sampling_seed", sample)} for each in _listed(given)]
    return {**fields, "sampling_params": raw(changed if isinstance(given, list) else changed[0])}


def _single(given_seed: object, seed_name: str, sample: int) -> dict[str, int]:
    seed = _integer(given_seed)
    if seed is None or seed == -1:  # -1 asks for a random one.
        return {"n": 1}
    return {"n": 1, seed_name: seed + sample if seed + sample < 2**63 else seed + sample - 2**63}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _integer(value: object) -> int | None:
    """The engines' schemas also take "2" and 2.0."""
    try:
        return msgspec.convert(value, int, strict=False)
    except msgspec.ValidationError:
        return None
