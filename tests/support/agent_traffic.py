"""Conversations in the shape of a coding agent's, as requests to each of the three APIs.

The shapes follow what Claude Code 2.1 and Codex CLI 0.177 send. The text is random words.
"""

import json
import uuid
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

Json = dict[str, Any]

_SENTENCE = "the test of a file is to read each line and write it back with no error in its name or type for this run"
_WORDS = _SENTENCE.split()
_MARK = {"cache_control": {"type": "ephemeral"}}


def prose(random: Random, size: int) -> str:
    return " ".join(random.choices(_WORDS, k=size // 3))[:size]


class Agent:
    """A program: all of its sessions have the same tools and system text."""

    def __init__(self, random: Random, tool_bytes: int = 30_000, system_bytes: int = 7000, tools: int = 20) -> None:
        self.system = prose(random, system_bytes)
        schema = {"type": "object", "properties": {"path": {"type": "string"}}}
        self.tools = [
            {"name": f"tool_{number}", "description": prose(random, tool_bytes // tools), "parameters": schema}
            for number in range(tools)
        ]


class Turn(NamedTuple):
    """A reply of the model's, and the answer to it: its call's result, or the user's next words."""

    call_id: str | None
    said: str
    answer: str


class Session:
    def __init__(self, agent: Agent, random: Random, result_bytes: int = 2000) -> None:
        """`result_bytes` is the median size of a tool's result."""
        self.agent = agent
        self.random = random
        self.id = str(uuid.UUID(int=random.getrandbits(128)))
        self.task = prose(random, random.randrange(result_bytes // 20, result_bytes))
        self.environment = prose(random, result_bytes // 2)
        self.turns: list[Turn] = []
        self._result_bytes = result_bytes

    def add_turn(self) -> None:
        random = self.random
        said = prose(random, self._result_bytes // 10)
        if random.random() < 0.15:
            self.turns.append(Turn(None, said, prose(random, self._result_bytes // 5)))
        else:
            size = round(self._result_bytes * min(random.lognormvariate(0, 1), 15)) + 10
            self.turns.append(Turn(f"call_{random.getrandbits(48):x}", said, prose(random, size)))


def chat_body(session: Session, model: str) -> Json:
    messages: list[Json] = [
        {"role": "system", "content": session.agent.system},
        {"role": "user", "content": [_text(session.environment), _text(session.task)]},
    ]
    for call_id, said, answer in session.turns:
        if call_id:
            function = {"name": "tool_0", "arguments": json.dumps({"path": said})}
            call = {"id": call_id, "type": "function", "function": function}
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call_id, "content": answer})
        else:
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": answer}]
    tools = [{"type": "function", "function": tool} for tool in session.agent.tools]
    return {"model": model, "messages": messages, "tools": tools}


def messages_body(session: Session, model: str) -> Json:
    """The billing block is new each time. The cache mark is on the last turn, which it makes a list of parts."""
    messages: list[Json] = [
        {"role": "user", "content": [_text("Mind the project's rules."), _text(session.task)]},
        {"role": "system", "content": session.environment},
    ]
    for call_id, said, answer in session.turns:
        if call_id:
            call = {"type": "tool_use", "id": call_id, "name": "tool_0", "input": {"path": said}}
            result = {"tool_use_id": call_id, "type": "tool_result", "content": answer}
            messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        else:
            messages += [{"role": "assistant", "content": [_text(said)]}, {"role": "user", "content": answer}]
    last = messages[-1]["content"]
    messages[-1]["content"] = [(_text(last) if isinstance(last, str) else last[0]) | _MARK]
    billing = f"x-anthropic-billing-header: cc_version=2.1.0; cch={session.id[:3]}{len(session.turns):02x};"
    system = [_text(billing), _text("You are a coding agent.") | _MARK, _text(session.agent.system) | _MARK]
    tools = [
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
        for tool in session.agent.tools
    ]
    return {"model": model, "messages": messages, "system": system, "tools": tools}


def responses_body(session: Session, model: str) -> Json:
    items = [_item("developer", session.agent.system), _item("user", session.environment), _item("user", session.task)]
    for call_id, said, answer in session.turns:
        if call_id:
            arguments = json.dumps({"path": said})
            items.append({"type": "function_call", "name": "tool_0", "arguments": arguments, "call_id": call_id})
            items.append({"type": "function_call_output", "call_id": call_id, "output": answer})
        else:
            items += [_item("assistant", said), _item("user", answer)]
    tools = [{"type": "function", **tool} for tool in session.agent.tools]
    return {"model": model, "input": items, "tools": tools, "store": False}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _item(role: str, text: str) -> Json:
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return {"type": "message", "role": role, "content": [part]}


class Api(NamedTuple):
    path: str
    session_header: str
    limit_field: str
    body: Callable[[Session, str], Json]


APIS = {
    "chat": Api("/v1/chat/completions", "x-session-id", "max_tokens", chat_body),
    "messages": Api("/v1/messages", "x-claude-code-session-id", "max_tokens", messages_body),
    "responses": Api("/v1/responses", "session-id", "max_output_tokens", responses_body),
}
