"""An engine whose model reasons, talks and calls two tools, and how an agent asks it in each API.

The answer is a function of the prompt, so a wrong continuation shows. As a process:
`python -m tests.support.standins.tool_caller PORT KIND SECONDS_BETWEEN_EVENTS`.
"""

import json
import sys
import threading
import uuid
from types import SimpleNamespace

from tests.support.engine import LAST_CHUNK, SSE_HEAD, Engine, Visit, chunk, expected_text
from tests.support.scripted_answers import Answer, answer_token_route, documents, events_for, read_chat, read_message

MODEL = "coder"
CHAT, MESSAGES, RESPONSES = APIS = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
_TOOLS = ("read", "write")


def answer_to(prompt):
    calls = tuple((name, {"path": expected_text(name + prompt, 2)}) for name in _TOOLS)
    return Answer(expected_text(f"why {prompt}", 4), expected_text(prompt, 6), calls)


def agent_request(api, prompt):
    request = {"model": MODEL, "stream": True, "temperature": 0}
    if api == RESPONSES:
        tools = [{"type": "function", "name": name, "parameters": _SCHEMA} for name in _TOOLS]
        return request | {"input": prompt, "tools": tools}
    if api == MESSAGES:
        tools = [{"name": name, "input_schema": _SCHEMA} for name in _TOOLS]
    else:
        tools = [{"type": "function", "function": {"name": name, "parameters": _SCHEMA}} for name in _TOOLS]
    return request | {"messages": [{"role": "user", "content": prompt}], "tools": tools, "max_tokens": 999}


def read_answer(api, stream):
    """Fails unless the stream is one whole reply."""
    if api != RESPONSES:
        return (read_chat if api == CHAT else read_message)(stream)[0]
    events = documents(stream)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == "response.completed"

    def joined(kind):
        return "".join(event["delta"] for event in events if event["type"] == f"response.{kind}.delta")

    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    calls = tuple((item["name"], json.loads(item["arguments"])) for item in items if item["type"] == "function_call")
    return Answer(joined("reasoning_text"), joined("output_text"), calls)


class _Visit(Visit):
    def do_POST(self):
        self.body = self.rfile.read(int(self.headers["content-length"]))
        request = json.loads(self.body)
        is_vllm = self.engine.owner == "vllm"
        if is_vllm and self.path in ("/tokenize", "/detokenize"):
            self.send_json(answer_token_route(self.path, request))
        elif self.path != CHAT and not (is_vllm and self.path == MESSAGES):
            self.send_json({"detail": "Not Found"}, 404)
        elif request.get("stream"):
            self._stream(request)
        else:  # a health check
            self.generate()

    def _stream(self, request):
        sent = SimpleNamespace(path=self.path, json=lambda: request)
        self.send(SSE_HEAD)
        for event in events_for(sent, answer_to(request["messages"][0]["content"]), uuid.uuid4().hex[:12]):
            if self.wait_for_hang_up(self.engine.gap):
                return
            self.send(chunk(event))
        self.send(LAST_CHUNK)


def tool_caller(kind, port=0, gap=0.0):
    """The kind `vllm` has /v1/messages and goes on from token ids. Fleet does not know the kind `chat-only`."""
    return Engine(MODEL, port=port, owner=kind, gap=gap, visit=_Visit)


if __name__ == "__main__":
    with tool_caller(sys.argv[2], int(sys.argv[1]), float(sys.argv[3])):
        threading.Event().wait()
