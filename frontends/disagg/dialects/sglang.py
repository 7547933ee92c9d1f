"""SGLang: both legs at once, paired by a room for each prompt."""

import json
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_intdigest

from frontends.api.completions import CHAT, COMPLETIONS
from frontends.api.registry import GENERATE
from frontends.disagg.dialects.base import Dialect
from frontends.disagg.split import batch_of
from frontends.http.json_body import Fields, value_of
from frontends.proxy.request import ProxyRequest
from ipc.addresses import Endpoint
from ipc.engines import is_at_least
from ipc.workers import Worker

Logprobs = dict[str, list[Any]]  # a completion's: lists with one entry for each token

_PROMPT_LOGPROBS = ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs")
# Stands for an unknown number of ranks, because every usual number divides it.
_ANY_RANKS = 3 * 5 * 7 * 128


@dataclass(slots=True)
class Sglang(Dialect):
    # For a completion: the prompt's logprobs of each choice that has not yet got them.
    _unmerged: dict[int, Logprobs] | None = None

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
        if batch := batch_of(self.request.endpoint, self.fields):
            size = len(batch)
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
        return len(batch_of(self.request.endpoint, self.fields)) <= 1

    @property
    def merges_logprobs(self) -> bool:
        if self.request.endpoint is COMPLETIONS:
            return bool(value_of(self.fields, "echo") and value_of(self.fields, "logprobs"))
        asked = value_of(self.fields, "return_logprob") if self.request.endpoint is GENERATE else False
        return any(asked) if isinstance(asked, list) else bool(asked)

    def merge_logprobs(self, prefilled: list[bytes], decoded: bytes) -> bytes:
        """Only the prefill worker reads the prompt, so its logprobs go before the decode worker's."""
        if self.request.endpoint is COMPLETIONS:
            return self._merge_into_completion(prefilled, decoded)
        sources = {index: meta for document in prefilled for index, meta in _metas(json.loads(document))}
        reply = json.loads(decoded)
        for index, meta in _metas(reply):
            for name in _PROMPT_LOGPROBS:
                if earlier := sources.get(index, {}).get(name):
                    meta[name] = earlier + (meta.get(name) or [])
        return json.dumps(reply, separators=(",", ":")).encode()

    def _merge_into_completion(self, prefilled: list[bytes], decoded: bytes) -> bytes:
        """A stream echoes a prompt once, in its choice's first event."""
        if self._unmerged is None:
            self._unmerged = _echoed_logprobs(prefilled)
        if not self._unmerged:
            return decoded
        reply = json.loads(decoded)
        for choice in reply.get("choices", ()):
            if echoed := self._unmerged.pop(choice["index"], None):
                later = choice.get("logprobs") or {}
                choice["logprobs"] = {name: values + later.get(name, []) for name, values in echoed.items()}
        return json.dumps(reply, separators=(",", ":")).encode()


def _echoed_logprobs(prefilled: list[bytes]) -> dict[int, Logprobs]:
    """Each choice's logprobs, less those of the one token that the prefill worker samples and decode repeats."""
    echoed = {}
    for document in prefilled:
        for choice in json.loads(document)["choices"]:
            if logprobs := choice.get("logprobs"):
                prompt_tokens = len(logprobs["tokens"]) - 1
                echoed[choice["index"]] = {name: values[:prompt_tokens] for name, values in logprobs.items()}
    return echoed


def _metas(document: Any) -> list[tuple[int, dict[str, Any]]]:
    """Each `meta_info` by its prompt's place: a batch's reply is a list, and its events carry an index."""
    items = enumerate(document if isinstance(document, list) else [document])
    return [(item.get("index", place), item["meta_info"]) for place, item in items if "meta_info" in item]
