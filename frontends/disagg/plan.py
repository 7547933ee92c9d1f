"""Reads a request's body once, into the fields from which every leg is made. No I/O but the fork for a large body."""

from typing import NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from frontends.api.errors import ApiError
from frontends.api.registry import GENERATE
from frontends.disagg.dialects.base import Dialect, with_fields
from frontends.disagg.split import Part, split
from frontends.http.json_body import Fields
from frontends.memory.offload import needs_fork
from frontends.memory.subprocess import run_forked
from frontends.proxy.request import ProxyRequest
from frontends.upstream.kv_fields import fields_to_strip, strip_for_legs

# Each leg is made on the event loop, in a time that goes by these.
MAX_FIELDS = 256
MAX_SEQUENCES = 2**14
_MAX_OPTION_BYTES = 2**15
# The fields that splitting and dialects parse.
_OPTIONS = (
    *("n", "seed", "best_of", "use_beam_search", "stream_options"),
    *("echo", "logprobs", "prompt_logprobs", "return_logprob"),
)


class Plan(NamedTuple):
    request: ProxyRequest  # for a decode worker that does its own prefill
    parts: list[Part] | None  # None if there would be too many
    is_transferable: bool


class _Layout(NamedTuple):
    """A plan, with a number in place of each value, so that a value which many parts share crosses once."""

    fields: dict[str, int] | None
    parts: list[tuple[dict[str, int], int, int, int]]
    is_transferable: bool


def is_slow_to_plan(request: ProxyRequest) -> bool:
    body = request.body
    # Each sample of /generate gets a copy of `sampling_params`, which may hold a large schema.
    return needs_fork(body) or (request.endpoint is GENERATE and len(body) > _MAX_OPTION_BYTES and b'"n"' in body)


def plan_of(request: ProxyRequest, dialect: type[Dialect]) -> Plan:
    """Raises `ApiError`."""
    return _read(request, dialect)[0]


async def forked_plan_of(request: ProxyRequest, dialect: type[Dialect]) -> Plan:
    """Raises `ApiError`."""
    encoded, *results = await run_forked(lambda: _laid_out(*_read(request, dialect)), request.claim, len(request.body))
    layout = msgspec.json.decode(encoded, type=_Layout)
    values = list(map(Raw, results))

    def filled(numbers: dict[str, int]) -> Fields:
        return {name: values[number] for name, number in numbers.items()}

    if layout.fields is not None:
        request = with_fields(strip_for_legs(replace(request, body=b""), {})[0], filled(layout.fields))
    parts = [Part(filled(numbers), first, stride, size) for numbers, first, stride, size in layout.parts]
    return Plan(request, parts or None, layout.is_transferable)


def unreadable() -> ApiError:
    return ApiError(400, "The request holds a value that is too long or nested too deeply.", code="invalid_json")


def _read(request: ProxyRequest, dialect: type[Dialect]) -> tuple[Plan, Fields | None]:
    fields = fields_to_strip(request.body)
    if fields is not None:
        _check_sizes(fields)
        request, fields = strip_for_legs(request, fields)
    if not fields or request.endpoint not in dialect.endpoints:
        return Plan(request, [Part({})], True), fields
    try:
        parts = split(request.endpoint, fields, dialect.carries_batches)
        is_transferable = parts is not None and dialect.can_transfer(fields)
    except (ValueError, RecursionError):
        raise unreadable() from None
    if parts and sum(part.batch_size for part in parts) > MAX_SEQUENCES:
        raise ApiError(400, f"`n` times the number of prompts may be at most {MAX_SEQUENCES} on this model.", param="n")
    return Plan(request, parts, is_transferable), fields


def _check_sizes(fields: Fields) -> None:
    if len(fields) > MAX_FIELDS or sum(map(len, fields)) > _MAX_OPTION_BYTES:
        limits = f"{MAX_FIELDS} fields, with {_MAX_OPTION_BYTES} characters in their names"
        raise ApiError(400, f"A request to this model may have at most {limits}.", code="invalid_json")
    for name in fields.keys() & _OPTIONS:
        if len(fields[name]) > _MAX_OPTION_BYTES:
            message = f"`{name}` is over the limit of {_MAX_OPTION_BYTES} bytes."
            raise ApiError(400, message, code="invalid_value", param=name)


def _laid_out(plan: Plan, fields: Fields | None) -> list[bytes]:
    """The layout, and then the values."""
    groups = [fields or {}, *(part.fields for part in plan.parts or ())]
    values = {id(value): value for group in groups for value in group.values()}
    places = {key: place for place, key in enumerate(values)}

    def numbered(group: Fields) -> dict[str, int]:
        return {name: places[id(value)] for name, value in group.items()}

    parts = [(numbered(part.fields), part.first, part.stride, part.batch_size) for part in plan.parts or ()]
    layout = _Layout(None if fields is None else numbered(fields), parts, plan.is_transferable)
    return [msgspec.json.encode(layout), *map(bytes, values.values())]
