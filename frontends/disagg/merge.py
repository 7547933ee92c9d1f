"""Joins the replies to a split request into the one that an engine would have given. No I/O."""

import json
from collections.abc import Iterable
from typing import Any

from frontends.api.chunks import Json
from frontends.api.engine_errors import error_in
from frontends.disagg.replies import PARSE_ERRORS, JsonReader
from frontends.disagg.split import Part
from frontends.http.messages import JSON_HEADERS
from frontends.http.sse import DONE, event_of
from frontends.proxy.request import Failure, Fault, Receiver


class Merge:
    """`branches` holds a `Receiver` for each part. The first failure or error among them ends the whole."""

    def __init__(self, parts: list[Part], receiver: Receiver) -> None:
        self.branches = [_Branch(self, part) for part in parts]
        self.answering = False
        self.closed = False
        self._receiver = receiver
        self._identity: Json = {}
        self._usage_event: Json | None = None

    def close(self) -> None:
        """Also breaks the reference cycle with the branches, so that the replies are freed at once."""
        self.closed = True
        self.branches = []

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
        try:
            body = _encode(self._whole())
        except PARSE_ERRORS:
            self.fail(Failure(Fault.BROKEN, "its reply is not a completion"))
        else:
            self.reply(200, branch.headers or JSON_HEADERS, body)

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

    def _whole(self) -> Any:
        replies = [json.loads(branch.body) for branch in self.branches]
        if isinstance(replies[0], dict) and "choices" in replies[0]:
            choices: list[Json] = []
            for branch, reply in zip(self.branches, replies, strict=True):
                branch.usage = reply.get("usage")
                choices += map(branch.renumbered, reply["choices"])
            usage = {"usage": self._usage()} if replies[0].get("usage") else {}
            return {**replies[0], "choices": sorted(choices, key=lambda choice: choice["index"]), **usage}
        placed = {
            branch.part.first + place * branch.part.stride: item
            for branch, reply in zip(self.branches, replies, strict=True)
            for place, item in enumerate(reply if isinstance(reply, list) else [reply])
        }
        return [placed[index] for index in sorted(placed)]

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
        choice["index"] = self.part.first + choice.get("index", 0) * self.part.stride
        return choice

    def on_head(self, status: int, headers: bytes, events: bool, length: int | None) -> None:
        self._status = status
        self.headers = headers
        self.reply = JsonReader(events and status == 200)

    def on_body(self, data: bytes) -> None:
        try:
            documents = self.reply.feed(data)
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
        elif error := error_in(documents[0]):
            merge.reply(*error.reply())
        else:
            self.body = documents[0]
        self.ended = True
        merge.after_end(self)

    def on_failure(self, failure: Failure) -> None:
        self._merge.fail(failure)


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
