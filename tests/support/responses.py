"""The Responses API without a server: its translations, and runs on the request path's rig."""

import asyncio
import json
from functools import partial

from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from frontends.api.completions import CHAT
from frontends.api.translation import read_completion
from frontends.proxy.request import ProxyRequest
from frontends.responses.builder import ResponseBuilder
from frontends.responses.items import read_input
from frontends.responses.request import chat_request, new_response, read_request
from frontends.responses.run import Run
from tests.support.proxy_rig import MODEL, Client

_EVENT = TypeAdapter(ResponseStreamEvent)


def translate(**fields):
    """The chat request for a request with these fields, and the builder of its response."""
    request, options = read_request(json.dumps({"model": MODEL, "input": "Hi", **fields}).encode())
    chat, toolbox = chat_request(request, options, read_input(request.input, "resp_1"))
    return chat, ResponseBuilder(new_response(request, "resp_1", MODEL, 5), toolbox.tools, streaming=request.stream)


def to_chat(**fields):
    return translate(**fields)[0]


def new_builder(stream=True, **fields):
    return translate(stream=stream, **fields)[1]


def feed(builder, **choice):
    builder.feed(read_completion(json.dumps({"choices": [choice]}).encode()))


def checked_events(stream):
    """A stream's events, once they have passed the `openai` client's own types and its accumulator."""
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    events = []
    for number, block in enumerate(stream.decode().split("\n\n")[:-1]):
        name, data = block.split("\n")
        events.append(_EVENT.validate_json(data.removeprefix("data: ")))
        assert (name, events[-1].sequence_number) == (f"event: {events[-1].type}", number)
        state.handle_event(events[-1])
    return events


class ResponsesClient(Client):
    """Asks the rig for a response that is not stored, by default as a stream."""

    def __init__(self, rig, **fields):
        super().__init__()
        chat, builder = translate(**{"stream": True, "store": False, **fields})
        body = json.dumps(chat).encode()
        request = ProxyRequest(rig.next_id(), CHAT, "/v1/responses", b"POST", CHAT.path, b"", b"", body)
        count_failure = partial(rig.proxy.telemetry.count_refusal, request)
        self.run = Run(
            None, None, builder, partial(rig.proxy.open, request), lambda _: self, count_failure, request.claim
        )
        self.exchange = self.run
        self.task = asyncio.create_task(self.run.execute())

    def kinds(self):
        return [event["type"].removeprefix("response.") for event in self.events()]
