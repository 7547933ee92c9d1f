"""SGLang: both legs at once, paired by a room for each prompt."""

import re
from dataclasses import dataclass

from msgspec import Raw
from xxhash import xxh3_64_intdigest

from frontends.api.completions import CHAT, COMPLETIONS
from frontends.api.registry import GENERATE
from frontends.disagg.dialects.base import Dialect
from frontends.disagg.replies import array_of, is_array, items_of
from frontends.http.json_body import Fields, encode, fields_of, value_of
from frontends.proxy.request import ProxyRequest
from ipc.addresses import Endpoint
from ipc.engines import is_at_least
from ipc.workers import Worker

_PROMPT_LOGPROBS = ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs")
_FILLED_ARRAY = re.compile(rb"\[\s*[^\s\]]")
# Stands for an unknown number of ranks, because every usual number divides it.
_ANY_RANKS = 3 * 5 * 7 * 128


@dataclass(slots=True)
class Sglang(Dialect):
    # The prefill worker's lists of logprobs, by prompt, or for a completion by each choice that has not yet got them.
    # They stay JSON, since a long prompt's would make a tree of gigabytes.
    _prompt_logprobs: dict[int, Fields] | None = None

    endpoints = (COMPLETIONS, CHAT, GENERATE)
    carries_batches = True

    @classmethod
    def can_transfer(cls, fields: Fields) -> bool:
        return True

    def prefill_request(self) -> ProxyRequest:
        return self._leg(self.prefill)

    def decode_request(self) -> ProxyRequest:
        return self._leg(self.decode)

    def _leg(self, worker: Worker) -> ProxyRequest:
        host = Endpoint.of(self.prefill.spec.url).host
        port = self.bootstrap_port
        changes: dict[str, object]
        if size := self.batch_size:
            rooms = [self._room(index) for index in range(size)]
            changes = {"bootstrap_host": [host] * size, "bootstrap_port": [port] * size, "bootstrap_room": rooms}
        else:
            changes = {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": self._room(0)}
        if self.prefill.spec.dp_rank is not None and is_at_least(worker, (0, 5, 10)):
            changes["disagg_prefill_dp_rank"] = self.prefill.spec.dp_rank
        return self.shaped(changes)

    def _room(self, index: int) -> int:
        """The engine takes `room % ranks` as the prefill rank. A snowflake's low bits are mostly 0, so it is hashed."""
        room = 2**61 + (xxh3_64_intdigest(self.transfer_id.to_bytes(8), index) >> 2)
        rank = self.prefill.spec.dp_rank
        if rank is None:
            return room
        ranks = self.prefill.facts.dp_size
        return room - room % (ranks if ranks > rank else _ANY_RANKS) + rank

    @property
    def output_proves_transfer(self) -> bool:
        return self.batch_size <= 1

    @property
    def merges_logprobs(self) -> bool:
        if self.request.endpoint is COMPLETIONS:
            return bool(value_of(self.fields, "echo") and value_of(self.fields, "logprobs"))
        asked = value_of(self.fields, "return_logprob") if self.request.endpoint is GENERATE else False
        return any(asked) if isinstance(asked, list) else bool(asked)

    def merge_logprobs(self, prefilled: list[bytes], decoded: bytes) -> bytes:
        """Only the prefill worker reads the prompt, so its logprobs go before the decode worker's."""
        is_completion = self.request.endpoint is COMPLETIONS
        if self._prompt_logprobs is None:
            self._prompt_logprobs = _echoed_logprobs(prefilled) if is_completion else _input_logprobs(prefilled)
        if not self._prompt_logprobs:
            return decoded
        merge = _merged_completion if is_completion else _merged_generation
        return merge(self._prompt_logprobs, decoded)


def _input_logprobs(prefilled: list[bytes]) -> dict[int, Fields]:
    found = {}
    for document in prefilled:
        for index, item in _indexed_items(document):
            if "meta_info" in item:
                meta = _object(item, "meta_info")
                found[index] = {name: meta[name] for name in _PROMPT_LOGPROBS if _has_items(meta.get(name))}
    return found


def _merged_generation(earlier: dict[int, Fields], decoded: bytes) -> bytes:
    items = []
    for index, item in _indexed_items(decoded):
        if "meta_info" in item:
            meta = _object(item, "meta_info")
            item["meta_info"] = Raw(encode(meta | _joined(earlier.get(index, {}), meta)))
        items.append(encode(item))
    return bytes(array_of(items)) if is_array(decoded) else items[0]


def _echoed_logprobs(prefilled: list[bytes]) -> dict[int, Fields]:
    """Each choice's logprobs, less those of the one token that the prefill worker samples and decode repeats."""
    echoed = {}
    for document in prefilled:
        for choice in _choices(fields_of(document)["choices"]):
            if logprobs := _object(choice, "logprobs"):
                prompt_tokens = len(items_of(logprobs["tokens"])) - 1
                lists = {name: array_of(items_of(values)[:prompt_tokens]) for name, values in logprobs.items()}
                echoed[value_of(choice, "index")] = lists
    return echoed


def _merged_completion(unmerged: dict[int, Fields], decoded: bytes) -> bytes:
    """A stream echoes a prompt once, in its choice's first event."""
    reply = fields_of(decoded)
    if "choices" not in reply:
        return decoded
    choices = _choices(reply["choices"])
    for choice in choices:
        if echoed := unmerged.pop(value_of(choice, "index"), None):
            choice["logprobs"] = Raw(encode(_joined(echoed, _object(choice, "logprobs"))))
    return encode(reply | {"choices": array_of(map(encode, choices))})


def _joined(earlier: Fields, later: Fields) -> Fields:
    """Each of the earlier lists, followed by the later one of the same name."""
    joined = {}
    for name, first in earlier.items():
        lists = (each for each in (first, later.get(name)) if each and _has_items(each))
        joined[name] = array_of(bytes(each)[1:-1] for each in lists)
    return joined


def _indexed_items(document: bytes) -> list[tuple[int, Fields]]:
    """Each item with its prompt's place: a batch's reply is a list, and its events carry an index."""
    items = [fields_of(bytes(item)) for item in items_of(document)] if is_array(document) else [fields_of(document)]
    return [(value_of(item, "index", place), item) for place, item in enumerate(items)]


def _choices(array: Raw) -> list[Fields]:
    return [fields_of(bytes(choice)) for choice in items_of(array)]


def _object(holder: Fields, name: str) -> Fields:
    """Empty if it is absent or null."""
    value = bytes(holder.get(name, b"null"))
    return {} if value == b"null" else fields_of(value)


def _has_items(value: Raw | None) -> bool:
    return value is not None and _FILLED_ARRAY.match(value) is not None
