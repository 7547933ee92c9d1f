"""Joins the replies to a split request into the one that an engine would have given."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any

from frontends.api.chunks import Json
from frontends.api.engine_errors import error_in
from frontends.api.errors import ApiError
from frontends.disagg.replies import PARSE_ERRORS, JsonReader, array_of, is_array, items_of
from frontends.disagg.split import Part
from frontends.http.json_body import encode, fields_of, raw, value_of
from frontends.http.messages import JSON_HEADERS, WholeReply
from frontends.http.sse import DONE, event_of
from frontends.memory.budget import Claim
from frontends.memory.subprocess import run_forked
from frontends.proxy.request import Failure, Fault, Receiver

# Replies up to this size in all are joined on the event loop. A larger result is passed on in slices of this size.
_SLICE_BYTES = 2**20
_CHECKED_AT_ONCE_BYTES = 2**16  # A longer reply is searched for an error only when the replies are joined.
_NOT_A_COMPLETION = Failure(Fault.BROKEN, "its reply is not a completion")


class Merge:
    """`branches` holds a `Receiver` for each part. The first failure or error among them ends the whole."""

    def __init__(self, parts: list[Part], receiver: Receiver, claim: Claim) -> None:
        self.branches = [_Branch(self, part) for part in parts]
        self.answering = False
        self.closed = False
        self.claim = claim
        self._receiver = receiver
        self._joining: asyncio.Task[None] | None = None
        self._identity: Json = {}
        self._usage_event: Json | None = None

    def close(self) -> None:
        """Also breaks the reference cycle with the branches, so that the replies are freed at once."""
        self.closed = True
        self.branches = []
        if self._joining:
            self._joining.cancel()
            self._joining = None

    def give_up(self, reply: WholeReply) -> None:
        """Ends the request with an error that is no worker's."""
        if not self.closed:
            self.closed = True
            self._receiver.fail(reply)

    def fail(self, failure: Failure) -> None:
        if not self.closed:
            self.closed = True
            self._receiver.on_failure(failure)

    def reply(self, status: int, headers: bytes, body: bytes) -> None:
        if self.answering:
            self.fail(Failure(Fault.BROKEN, f"it answered {status} to a part of the request"))
        elif not self.closed:
            self.closed = True
            self.answering = True
            self._receiver.on_head(status, headers, False, len(body))
            self._receiver.on_body(body)
            self._receiver.on_end()

    def relay(self, branch: "_Branch", documents: list[bytes]) -> None:
        try:
            events = [event for document in documents if (event := self._event(branch, document))]
        except PARSE_ERRORS:
            self.fail(Failure(Fault.BROKEN, "it sent an event that is not a completion's"))
            return
        self._write(branch, events)

    def after_end(self, branch: "_Branch") -> None:
        if self.closed or not all(each.ended for each in self.branches):
            return
        if branch.reply.events:
            usage = [_encode({**self._usage_event, "usage": self._usage()})] if self._usage_event else []
            self._write(branch, [*usage, DONE])
            if not self.closed:
                self.closed = True
                self._receiver.on_end()
            return
        headers = branch.headers or JSON_HEADERS
        size = sum(len(each.body) for each in self.branches)
        if size > _SLICE_BYTES:
            self._joining = asyncio.get_running_loop().create_task(self._reply_in_slices(headers, size))
        elif joined := self._joined():
            self.reply(int(joined[0]), headers, b"".join(joined[1:]))
        else:
            self.fail(_NOT_A_COMPLETION)

    async def _reply_in_slices(self, headers: bytes, size: int) -> None:
        try:
            joined = await run_forked(self._joined, self.claim, size)
        except ApiError as error:
            self.give_up(error.reply())
            return
        if not joined:
            self.fail(_NOT_A_COMPLETION)
            return
        status = int(joined.pop(0))
        slices = joined
        for branch in self.branches:
            branch.body = b""
        self.claim.shrink(size)
        self.answering = True
        self._receiver.on_head(status, headers, False, sum(map(len, slices)))
        while slices and not self.closed:
            self.claim.shrink(len(slices[0]))
            self._receiver.on_body(slices.pop(0))
            await asyncio.sleep(0)
        if not self.closed:
            self.closed = True
            self._receiver.on_end()

    def _write(self, branch: "_Branch", documents: list[bytes]) -> None:
        if documents and not self.closed:
            if not self.answering:
                self.answering = True
                self._receiver.on_head(200, branch.headers, True, None)
            self._receiver.on_body(b"".join(map(event_of, documents)))

    def _event(self, branch: "_Branch", document: bytes) -> bytes | None:
        if document == DONE:
            branch.done = True
            return None
        event = json.loads(document)
        if error_in(document):
            return document
        if "choices" not in event:  # /generate
            return _encode(branch.renumbered(event))
        self._identity = self._identity or {name: event[name] for name in ("id", "created") if name in event}
        event |= self._identity
        if event.get("usage"):
            branch.usage = event["usage"]
            if not event["choices"]:
                self._usage_event = event
                return None
            event["usage"] = self._usage()
        for choice in event["choices"]:
            index = branch.renumbered(choice)["index"]
            branch.finished[index] = branch.finished.get(index) or bool(choice.get("finish_reason"))
        return _encode(event)

    def _joined(self) -> list[bytes]:
        """The whole reply's status, and then its body in slices. Empty if a part's reply cannot be read."""
        if error := next(filter(None, (error_in(branch.body) for branch in self.branches)), None):
            return [b"%d" % error.status, error.reply().body]
        try:
            body = self._whole()
        except PARSE_ERRORS:
            return []
        return [b"200", *(body[start : start + _SLICE_BYTES] for start in range(0, len(body), _SLICE_BYTES))]

    def _whole(self) -> bytes:
        """It builds no tree of a choice, whose log-probabilities may be long."""
        first = {} if is_array(self.branches[0].body) else fields_of(self.branches[0].body)
        placed: list[tuple[int, bytes]] = []
        for branch in self.branches:
            placed += branch.choices() if "choices" in first else branch.items()
        in_order = array_of(item for _, item in sorted(placed, key=lambda each: each[0]))
        if "choices" not in first:  # /generate
            return bytes(in_order)
        usage = {"usage": raw(self._usage())} if value_of(first, "usage") else {}
        return encode({**first, "choices": in_order, **usage})

    def _usage(self) -> Json:
        usage = _summed(
            {name: count for name, count in branch.usage.items() if branch.part.reads_prompt or "prompt" not in name}
            for branch in self.branches
            if branch.usage
        )
        return {**usage, "total_tokens": (usage.get("prompt_tokens") or 0) + (usage.get("completion_tokens") or 0)}


class _Branch:
    def __init__(self, merge: Merge, part: Part) -> None:
        self.part = part
        self.usage: Json | None = None
        self.finished: dict[int, bool] = {}  # by choice
        self.done = False
        self.ended = False
        self.body = b""
        self._merge = merge

    def renumbered(self, choice: Json) -> Json:
        choice["index"] = self._place(choice.get("index", 0))
        return choice

    def choices(self) -> list[tuple[int, bytes]]:
        """Those of its whole reply, renumbered, each after its number. It also notes the usage."""
        reply = fields_of(self.body)
        self.usage = value_of(reply, "usage")
        choices = (fields_of(bytes(choice)) for choice in items_of(reply["choices"]))
        placed = ((self._place(value_of(choice, "index", 0)), choice) for choice in choices)
        return [(place, encode(choice | {"index": raw(place)})) for place, choice in placed]

    def items(self) -> list[tuple[int, bytes]]:
        """The same for a reply of /generate, which is one item or a list."""
        items = items_of(self.body if is_array(self.body) else b"[%b]" % self.body)
        if not items and not is_array(self.body):
            raise ValueError("the reply is empty")
        return [(self._place(index), bytes(item)) for index, item in enumerate(items)]

    def on_head(self, status: int, headers: bytes, events: bool, length: int | None) -> None:
        self._status = status
        self.headers = headers
        self.reply = JsonReader(events and status == 200)

    def on_body(self, data: bytes) -> None:
        try:
            if not self.reply.events:
                self._merge.claim.grow(len(data))
            documents = self.reply.feed(data)
        except ApiError as error:
            self.fail(error.reply())
        except ValueError as error:
            self._merge.fail(Failure(Fault.BROKEN, str(error)))
        else:
            self._merge.relay(self, documents)

    def on_end(self) -> None:
        merge = self._merge
        documents = self.reply.end()
        if self.reply.events:
            merge.relay(self, documents)
            if not (self.done or (self.finished and all(self.finished.values()))):
                merge.fail(Failure(Fault.BROKEN, "its stream ended early"))
        elif self._status != 200:
            merge.reply(self._status, self.headers, documents[0])
        elif len(documents[0]) <= _CHECKED_AT_ONCE_BYTES and (error := error_in(documents[0])):
            merge.reply(*error.reply())
        else:
            self.body = documents[0]
        self.ended = True
        merge.after_end(self)

    def on_failure(self, failure: Failure) -> None:
        self._merge.fail(failure)

    def fail(self, reply: WholeReply) -> None:
        self._merge.give_up(reply)

    def _place(self, index: int) -> int:
        return self.part.first + index * self.part.stride


def _summed(usages: Iterable[Json]) -> Json:
    total: Json = {}
    for usage in usages:
        for name, count in usage.items():
            before = total.get(name)
            if isinstance(count, dict):
                total[name] = _summed((before or {}, count))
            elif isinstance(count, int) and isinstance(before, int):
                total[name] = before + count
            elif before is None:
                total[name] = count
    return total


def _encode(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()
