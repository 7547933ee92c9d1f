"""Conversation items as chat messages, in an order that strict chat templates take. No I/O.

Such a template wants one system message, at the start; no role twice in a row; a call's results straight after it;
and images only from the user.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from frontends.api.chunks import Json
from frontends.api.errors import ApiError
from frontends.responses.items import shown
from frontends.responses.tools import chat_call, search_result

_IMAGE_FOLLOWS = "The image is in the next user message."


@dataclass(slots=True)
class _Message:
    role: str
    contents: list[str | list[Json]] = field(default_factory=list)  # one for each item that was joined
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str | None = None

    def as_json(self) -> Json:
        message: Json = {"role": self.role, "content": self._content()}
        if self.calls:
            message["tool_calls"] = self.calls
        if self.reasoning:
            message["reasoning_content"] = "".join(self.reasoning)
        if self.call_id is not None:
            message["tool_call_id"] = self.call_id
        return message

    def _content(self) -> str | list[Json] | None:
        texts = [content for content in self.contents if isinstance(content, str)]
        # Every engine takes a string; not all take parts.
        if len(texts) == len(self.contents):
            return "\n\n".join(filter(None, texts)) if texts else None
        groups = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in self.contents)
        return [part for group in groups for part in group]


class _Conversation:
    def __init__(self, answered: set[str]) -> None:
        """`answered`: the ids of the calls whose results are anywhere in the conversation."""
        self.messages: list[_Message] = []
        self._answered = answered
        self._reasoning: list[str] = []
        self._calls: set[str] = set()
        self._unanswered: set[str] = set()
        self._postponed: list[str | list[Json]] = []  # the user's content that waits for the results of calls

    def add(self, item: Json) -> None:
        match item["type"]:
            case "message":
                self.add_message(item["role"], _chat_content(item["content"]))
            case "reasoning":
                self._reasoning += (part["text"] for part in item["content"] if part["text"])
            case "function_call" | "custom_tool_call" | "tool_search_call":
                self._add_call(item)
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item["call_id"], _chat_content(item["output"]))
            case "tool_search_output":
                self._add_result(item["call_id"], search_result(item))

    def add_message(self, role: str, content: str | list[Json]) -> None:
        if role == "assistant":
            self._assistant().contents.append(content)
            return
        self._reasoning = []
        is_at_start = not self.messages or self.messages[-1].role == "system"
        if role != "user" and is_at_start and isinstance(content, str):
            self._last("system").contents.append(content)
        else:
            # A later instruction stays in its place. In the first message, it would change the cached prefix.
            self._postponed.append(content)
            if not self._unanswered:
                self.end_results()

    def end_results(self) -> None:
        self._unanswered.clear()
        if self._postponed:
            self._last("user").contents += self._postponed
            self._postponed = []

    def _add_call(self, item: Json) -> None:
        message = self._assistant()
        message.calls.append(chat_call(item))
        # Reasoning models need the thoughts behind a call again; their templates drop all others.
        message.reasoning += self._reasoning
        self._reasoning = []
        self._calls.add(item["call_id"])
        self._unanswered.add(item["call_id"])

    def _add_result(self, call_id: str, content: str | list[Json]) -> None:
        if call_id not in self._calls:
            message = f"No call with the call_id {shown(call_id)} comes before its output."
            raise ApiError(400, message, code="invalid_value", param="input")
        if not isinstance(content, str):
            self._postponed.append([part for part in content if "text" not in part])
            content = "\n".join([*(part["text"] for part in content if "text" in part), _IMAGE_FOLLOWS])
        self.messages.append(_Message("tool", [content], call_id=call_id))
        self._unanswered.discard(call_id)
        if not self._unanswered:
            self.end_results()

    def _assistant(self) -> _Message:
        """The assistant's turn. A new turn gives up on any result that is still missing."""
        if self._unanswered & self._answered and self.messages[-1].role == "assistant":
            return self.messages[-1]
        if self._postponed:
            self.end_results()
        if self.messages and self.messages[-1].role != "assistant":
            self._unanswered.clear()
        return self._last("assistant")

    def _last(self, role: str) -> _Message:
        if not self.messages or self.messages[-1].role != role:
            self.messages.append(_Message(role))
        return self.messages[-1]


def chat_messages(instructions: str | None, items: Sequence[Json]) -> list[Json]:
    conversation = _Conversation({item["call_id"] for item in items if item["type"].endswith("_output")})
    if instructions:
        conversation.add_message("system", instructions)
    for item in items:
        conversation.add(item)
    conversation.end_results()
    return [message.as_json() for message in conversation.messages]


def _chat_content(content: str | list[Json]) -> str | list[Json]:
    """Parts only if there is an image."""
    if isinstance(content, str):
        return content
    parts = [_chat_part(part) for part in content]
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _chat_part(part: Json) -> Json:
    if part["type"] != "input_image":
        return {"type": "text", "text": part["refusal" if part["type"] == "refusal" else "text"]}
    detail = "high" if part["detail"] == "original" else part["detail"]  # Chat has no "original".
    return {"type": "image_url", "image_url": {"url": part["image_url"], "detail": detail}}
