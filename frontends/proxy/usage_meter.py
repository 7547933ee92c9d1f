"""Counts what each API key uses of each model, in shared memory, from which the coordinator writes the ledger."""

from frontends.api.usage import Counts
from frontends.proxy.event_stream import EventStream
from frontends.proxy.request import ProxyRequest
from ipc import metrics
from ipc.counters import Counters

_REQUESTS, _PROMPT, _COMPLETION, _CACHED, _RUNNING, _RUNNING_PROMPT, _RUNNING_COMPLETION = range(metrics.USAGE.width)

# Where a running stream is counted, with its prompt and completion tokens so far.
Provisional = tuple[int, int, int]


def counts_so_far(request: ProxyRequest, stream: EventStream, *, exact: bool) -> Counts:
    """A stream's usage, with an estimate for what its worker has not reported. Unless `exact`, it parses nothing."""
    prompt, cached, completion = stream.counts
    output = request.tokenized.output_tokens if request.tokenized else 0
    # An engine sends about one event for each token.
    output = output or stream.transcript.output_events(exact) + stream.held.count(b"data:")
    if not output:
        return stream.counts
    return prompt if prompt >= 0 else request.key.num_tokens, cached, max(completion, output)


class UsageMeter:
    """A running stream is counted provisionally, so that a frontend's death loses only its last moments."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._values = counters.values
        self._indexes: dict[tuple[str, str], int] = {}

    def count(self, request: ProxyRequest, counts: Counts) -> None:
        index = self._indexes.get((request.tenant, request.model)) or self._index(request)
        values = self._values
        prompt, cached, completion = counts
        values[index + _REQUESTS] += 1
        if prompt > 0:
            values[index + _PROMPT] += prompt
        if completion > 0:
            values[index + _COMPLETION] += completion
        if cached > 0:
            values[index + _CACHED] += cached

    def count_provisionally(self, request: ProxyRequest, counts: Counts, before: Provisional | None) -> Provisional:
        """Replaces what was counted `before`."""
        index, old_prompt, old_completion = before or (self._index(request), 0, 0)
        prompt = max(counts[0], 0)
        completion = max(counts[2], 0)
        self._add_running(index, before is None, prompt - old_prompt, completion - old_completion)
        return index, prompt, completion

    def withdraw(self, provisional: Provisional) -> None:
        index, prompt, completion = provisional
        self._add_running(index, -1, -prompt, -completion)

    def _add_running(self, index: int, requests: int, prompt: int, completion: int) -> None:
        self._values[index + _RUNNING] += requests
        self._values[index + _RUNNING_PROMPT] += prompt
        self._values[index + _RUNNING_COMPLETION] += completion

    def _index(self, request: ProxyRequest) -> int:
        labels = request.tenant, request.model
        index = self._indexes[labels] = self._counters.index(metrics.USAGE, *labels)
        return index
