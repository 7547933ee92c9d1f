"""The metrics that live in shared memory. Label values never come from a client."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal["counter", "gauge", "histogram"]

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


@dataclass(frozen=True)
class Metric:
    """A metric's name, type and labels, and how many values one of its series takes."""

    name: str
    kind: Kind
    help: str
    labels: tuple[str, ...]
    buckets: tuple[float, ...] = ()
    parts: tuple[str, ...] = ()  # Several counters with the same labels share one series, which saves room.
    is_exposed: bool = True  # False: only the live views read it.

    @property
    def width(self) -> int:
        """A histogram holds a count per bucket (not cumulative), one for the overflow, then the sum."""
        return len(self.buckets) + 2 if self.buckets else len(self.parts) or 1


CATALOG: dict[str, Metric] = {}


def _define(name: str, kind: Kind, help: str, *labels: str) -> Metric:
    metric = CATALOG[name] = Metric(name, kind, help, labels, _SECONDS if kind == "histogram" else ())
    return metric


# Written by frontends.
REQUESTS = _define("fleet_requests_total", "counter", "Inference requests that ended.", "route", "model", "status")
PROMPT_TOKENS = _define("fleet_prompt_tokens_total", "counter", "Prompt tokens that workers reported.", "model")
CACHED_TOKENS = _define("fleet_cached_tokens_total", "counter", "Prompt tokens served from a cache.", "model")
COMPLETION_TOKENS = _define("fleet_completion_tokens_total", "counter", "Tokens generated.", "model")
FIRST_TOKEN_SECONDS = _define(
    "fleet_time_to_first_token_seconds", "histogram", "From a stream's arrival to its first event.", "model"
)
INTER_TOKEN_SECONDS = _define("fleet_inter_token_seconds", "histogram", "Gaps between a stream's events.", "model")
REQUEST_SECONDS = _define("fleet_request_duration_seconds", "histogram", "From arrival to the last byte.", "model")
QUEUE_SECONDS = _define("fleet_queue_seconds", "histogram", "From arrival until a worker was chosen.", "model")
FAILURES = _define("fleet_failures_total", "counter", "Requests that ended in an error.", "model", "cause", "status")
RETRIES = _define("fleet_retries_total", "counter", "Attempts repeated before the first byte.", "model", "cause")
RESUMPTIONS = _define("fleet_resumptions_total", "counter", "Streams continued after a failure.", "model")
CUT_STREAMS = _define("fleet_cut_streams_total", "counter", "Replies that failed after their first byte.", "model")
FALLBACKS = _define("fleet_fallbacks_total", "counter", "Requests handed to a fallback.", "model", "fallback")
LOCAL_SELECTIONS = _define("fleet_local_selections_total", "counter", "Workers chosen without the coordinator.")
HELD_BYTES = _define("fleet_frontend_held_bytes", "gauge", "What a frontend holds of its memory budget.", "slot")
PREFILLS = _define(
    "fleet_prefills_total", "counter", "Disaggregated requests by prefill: remote, local or fallback.", "model", "mode"
)

# Prometheus's buckets are too coarse for a percentile. The middle of one of these is within 6% of all that it holds.
LATENCY_FIRST_BOUND = 1e-5
LATENCY_GROWTH = 2 ** (1 / 6)
LATENCY = CATALOG["latency"] = Metric(
    "latency",
    "histogram",
    "Seconds of the quantities first_token, inter_token and duration.",
    ("quantity", "model"),
    buckets=tuple(LATENCY_FIRST_BOUND * LATENCY_GROWTH**step for step in range(176)),  # up to 100 minutes
    is_exposed=False,
)
CACHE_MISSES = CATALOG["cache_misses"] = Metric(
    "cache_misses", "counter", "Replies that reported no cached token.", ("model",), is_exposed=False
)

# Of requests that have ended, and then of streams that are running, or were when their frontend died.
SETTLED_USAGE = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens")
_RUNNING_USAGE = ("running_requests", "running_prompt_tokens", "running_completion_tokens")
USAGE = CATALOG["fleet_usage"] = Metric(
    "fleet_usage", "counter", "What an API key has used.", ("key", "model"), parts=SETTLED_USAGE + _RUNNING_USAGE
)


def flowing_completion_tokens(values: Sequence[float]) -> float:
    """Of a series of `USAGE`. It can fall a little when a stream's reported count replaces the estimate."""
    return values[2] + values[6]


def budgeted_tokens(values: Sequence[float]) -> int:
    """Of a series of `USAGE`: the prompt and completion tokens, with those of running streams."""
    return int(values[1] + values[2] + values[5] + values[6])


# Written by generators.
KV_TRANSFER_BYTES = _define("fleet_kv_transfer_bytes_total", "counter", "KV bytes received.", "transport")
KV_TRANSFERS = _define("fleet_kv_transfers_total", "counter", "KV transfers that ended.", "transport", "outcome")
KV_TRANSFER_SECONDS = _define("fleet_kv_transfer_seconds", "histogram", "From first page to last.", "transport")
BATCH_SIZE = _define("fleet_generator_batch_size", "gauge", "Sequences in the running batch.", "worker")
CACHE_USE = _define("fleet_generator_cache_usage_ratio", "gauge", "Share of the prefix cache in use.", "worker")

# Written by the coordinator.
PREDICTED_CACHED_TOKENS = _define(
    "fleet_routing_predicted_cached_tokens_total", "counter", "Cached tokens that routing expected.", "model"
)
REPORTED_CACHED_TOKENS = _define(
    "fleet_routing_reported_cached_tokens_total", "counter", "Cached tokens reported for the same requests.", "model"
)
REJECTIONS = _define("fleet_admission_rejections_total", "counter", "Selections refused by a limit.", "reason")
EJECTIONS = _define("fleet_worker_ejections_total", "counter", "Times that a worker was found unhealthy.")

# Written by every child.
DROPPED_LOG_LINES = _define("fleet_log_lines_dropped_total", "counter", "Log lines that nothing read in time.", "role")
LOOP_LAG = _define("fleet_event_loop_lag_seconds", "gauge", "How late the last heartbeat ran.", "role", "slot")
