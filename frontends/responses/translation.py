"""From a request's body and its stored history to all that its run needs. No I/O, so it can run in a forked process."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.json import encode

from frontends.api.chunks import Json
from frontends.api.errors import ApiError
from frontends.responses.items import read_input, response_of, too_large
from frontends.responses.request import chat_request, new_response, read_request
from frontends.responses.tools import Tool
from frontends.routes.handlers import not_found
from frontends.store.store import Record, read_json

# A response repeats these fields of its request in several events, each of which is encoded on the event loop.
_ECHOED = ("instructions", "tools", "tool_choice", "text")
MAX_ECHOED_BYTES = 4 * 2**20
MAX_TOOLS = 10_000


class Stored(NamedTuple):
    """What a request names in the store."""

    turns: Sequence[Record]  # the responses that it continues, oldest first
    referenced: Sequence[bytes]  # JSON lists of the items that it refers to

    @property
    def documents(self) -> list[bytes]:
        return [*self.referenced, *(part for turn in self.turns for part in (turn.input, turn.body))]


class Needs(Struct, tag=True):
    """The request cannot be translated until these have been read from the store."""

    model: str | None
    previous_response_id: str | None
    references: dict[str, list[str]]  # the ids of items, by the response that holds them


class Translated(Struct, tag=True):
    model: str | None
    stream: bool
    tools: dict[str, Tool]  # by their chat names


def translate(
    body: bytes, response_id: str, now: float, max_bytes: int, stored: Stored | None
) -> tuple[Needs | Translated, list[bytes]]:
    """With `Translated` come the chat request, the new response, and its input if it is to be stored.

    Raises `ApiError`.
    """
    asked, options = read_request(body)
    given = read_input([] if asked.input is None else asked.input, response_id)
    if stored is None:
        references = _references(given)
        if references or asked.previous_response_id:
            return Needs(asked.model, asked.previous_response_id, references), []
        stored = Stored((), ())
    items = _with_referenced(given, stored.referenced, max_bytes)
    earlier = [item for turn in stored.turns for item in _items_of(turn)]
    chat, toolbox = chat_request(asked, options, [*earlier, *items])
    chat_body = encode(chat)
    if len(chat_body) > max_bytes:
        raise too_large(max_bytes)
    response = encode(new_response(asked, response_id, asked.model or "", now))
    if max(len(response), len(encode(toolbox.tools))) > MAX_ECHOED_BYTES or len(toolbox.tools) > MAX_TOOLS:
        limits = f"{MAX_ECHOED_BYTES} bytes of instructions, tools and other settings, and {MAX_TOOLS} tools"
        raise ApiError(413, f"A response may have {limits}. Move long text to `input`.", code="too_large")
    return Translated(asked.model, asked.stream, toolbox.tools), [
        chat_body,
        response,
        encode(items) if asked.store else b"",
    ]


def read_new_response(encoded: bytes) -> Json:
    """A response that has no output yet. The client's own trees stay JSON, since they are only passed on."""
    fields = read_json(encoded, dict[str, Raw])
    return {name: raw if name in _ECHOED else msgspec.json.decode(raw) for name, raw in fields.items()}


def items_named(record: Record, names: list[str]) -> bytes:
    """Those items of a stored response, as input. Raises `ApiError`."""
    items = {item["id"]: item for item in _items_of(record)}
    for name in names:
        if name not in items:
            raise not_found("item", name, "input")
    return encode([read_input([items[name]], "")[0] for name in names])


def _items_of(record: Record) -> list[Json]:
    return [*record.read_input(), *record.read_body()["output"]]


def _references(items: list[Json]) -> dict[str, list[str]]:
    references: dict[str, list[str]] = {}
    for name in dict.fromkeys(item["id"] for item in items if item["type"] == "item_reference"):
        references.setdefault(response_of(name), []).append(name)
    return references


def _with_referenced(items: list[Json], referenced: Sequence[bytes], max_bytes: int) -> list[Json]:
    """A short request can name a large item many times, so what it brings in has a bound."""
    known = {item["id"]: item for listing in referenced for item in msgspec.json.decode(listing)}
    sizes = {name: len(encode(item)) for name, item in known.items()}
    if sum(sizes[item["id"]] for item in items if item["type"] == "item_reference") > max_bytes:
        raise too_large(max_bytes)
    return [known[item["id"]] if item["type"] == "item_reference" else item for item in items]
