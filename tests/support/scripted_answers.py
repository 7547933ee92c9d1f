"""A model with one fixed answer, as the rig's workers play it, and strict readers of what a client gets.

A token is a character, and the chat template marks reasoning with `<t>` and `</t>`.
"""

import json
from typing import NamedTuple

from frontends.http.sse import data_of, split_events
from frontends.proxy.request import Fault

PROMPT_TOKENS = 50


class Answer(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()  # of a name and its arguments

    @property
    def marked(self):
        """What the model writes before any tool call."""
        return f"<t>{self.reasoning}</t>{self.text}" if self.reasoning else self.text


def pieces(text, size=4):
    return [text[start : start + size] for start in range(0, len(text), size)]


def compact(document):
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()


def chat_events(answer, stream_id="c", prompt_tokens=PROMPT_TOKENS, tokens=None):
    deltas = [{"role": "assistant"}]
    deltas += [{"reasoning": piece} for piece in pieces(answer.reasoning)]
    deltas += [{"content": piece} for piece in pieces(answer.text)]
    for index, (name, arguments) in enumerate(answer.calls):
        deltas.append({"tool_calls": [{"index": index, "id": f"{stream_id}{index}", "function": {"name": name}}]})
        parts = pieces(json.dumps(arguments))
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": part}}]} for part in parts]
    choices = [{"delta": delta} for delta in deltas]
    choices.append({"delta": {}, "finish_reason": "tool_calls" if answer.calls else "stop"})
    chunks = [{"id": stream_id, "choices": [choice]} for choice in choices]
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(answer.marked) if tokens is None else tokens}
    chunks.append({"id": stream_id, "choices": [], "usage": usage})
    return [b"data: %b\n\n" % compact(chunk) for chunk in chunks] + [b"data: [DONE]\n\n"]


def message_event(kind, **fields):
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), compact({"type": kind, **fields}))


def message_events(answer, stream_id="m"):
    blocks = []
    if answer.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(answer.reasoning)]
        blocks.append(({"type": "thinking", "thinking": ""}, [*deltas, {"type": "signature_delta", "signature": "s"}]))
    if answer.text:
        blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": t} for t in pieces(answer.text)]))
    for index, (name, arguments) in enumerate(answer.calls):
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in pieces(json.dumps(arguments))]
        blocks.append(({"type": "tool_use", "id": f"{stream_id}{index}", "name": name, "input": {}}, deltas))
    events = [message_event("message_start", message={"id": stream_id, "usage": {"input_tokens": PROMPT_TOKENS}})]
    for index, (block, deltas) in enumerate(blocks):
        events.append(message_event("content_block_start", index=index, content_block=block))
        events += [message_event("content_block_delta", index=index, delta=delta) for delta in deltas]
        events.append(message_event("content_block_stop", index=index))
    stop = {"stop_reason": "tool_use" if answer.calls else "end_turn"}
    usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": len(answer.marked)}
    return [*events, message_event("message_delta", delta=stop, usage=usage), message_event("message_stop")]


def _written(request):
    """The output that ends a chat's prompt."""
    if ids := request.get("kv_transfer_params", {}).get("prompt_token_ids"):
        return "".join(map(chr, ids[PROMPT_TOKENS:]))
    if not request.get("continue_final_message"):
        return ""
    reply = request["messages"][-1]
    written = Answer(reply.get("reasoning_content", ""), reply["content"]).marked
    return written if reply["content"] else written.removesuffix("</t>")


def answer_token_route(path, question):
    """`/tokenize`, `/detokenize` and `/apply-template`."""
    if path == "/apply-template":
        return {"prompt": "P" * PROMPT_TOKENS + _written(question)}
    if path == "/detokenize":
        return {"prompt": "".join(map(chr, question["tokens"]))}
    text = question.get("prompt") or question.get("content") or "P" * PROMPT_TOKENS
    if question.get("add_generation_prompt") is False:
        reply = question["messages"][-1]
        text += Answer(reply["reasoning"], reply["content"]).marked + "<end>"
    return {"tokens": list(map(ord, text))}


def events_for(sent, answer, stream_id):
    """The stream with which an engine answers that request. It goes on from any output that ends the prompt."""
    if sent.path == "/v1/messages":
        return message_events(answer, stream_id)
    request = sent.json()
    written = _written(request)
    assert answer.marked.startswith(written)
    reasoning, _, text = written.removeprefix("<t>").partition("</t>") if answer.reasoning else ("", "", written)
    assert not (text and "response_format" in request), "a grammar would start again"
    rest = Answer(answer.reasoning[len(reasoning) :], answer.text[len(text) :], answer.calls)
    return chat_events(rest, stream_id, PROMPT_TOKENS + len(written), len(answer.marked) - len(written))


async def play(rig, answer, *cuts):
    """Answers the rig's one request. Each attempt dies after the next of `cuts` bytes, and the last is whole.

    Returns the uncut length of the first attempt's stream.
    """
    lengths = []
    cuts = list(cuts)
    await rig.settle()
    while rig.running:
        (sent,) = rig.running
        if sent.path == "/v1/messages" and sent.worker.startswith("chat-only"):
            sent.reply({"detail": "Not Found"}, 404)
        else:
            events = events_for(sent, answer, f"s{len(lengths)}-")
            lengths.append(sum(map(len, events)))
            if cuts:
                sent.send(*split_events(b"".join(events)[: cuts.pop(0)]))
                if sent in rig.running:
                    sent.fail(Fault.BROKEN)
            else:
                sent.send(*events)
                sent.end()
        await rig.settle()
    return lengths[0]


def documents(body):
    return [json.loads(data) for event in split_events(body) if (data := data_of(event)) and data != b"[DONE]"]


def read_chat(body):
    """The answer, the finish reason and the usage. Fails unless the stream is one whole reply."""
    chunks = documents(body)
    assert not [chunk for chunk in chunks if "error" in chunk]
    assert len({chunk["id"] for chunk in chunks}) == 1
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    deltas = [choice["delta"] for choice in choices]
    assert sum("role" in delta for delta in deltas) == 1
    (finish_reason,) = (choice["finish_reason"] for choice in choices if choice.get("finish_reason"))
    calls = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
        call = calls.setdefault(part["index"], {"name": "", "arguments": ""})
        for name, value in part["function"].items():
            call[name] += value
    answer = Answer(
        "".join(delta.get("reasoning", "") for delta in deltas),
        "".join(delta.get("content", "") for delta in deltas),
        tuple((call["name"], json.loads(call["arguments"])) for call in calls.values()),
    )
    usage = chunks[-1].get("usage")
    return answer, finish_reason, usage and (usage["prompt_tokens"], usage["completion_tokens"])


def read_message(body):
    """The answer, the stop reason and the usage. Fails unless the stream is one whole message."""
    start, *events, delta, stop = (event for event in documents(body) if event["type"] != "ping")
    assert (start["type"], delta["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")
    blocks = []
    is_open = False
    for event in events:
        if event["type"] == "content_block_start":
            assert not is_open
            blocks.append({"partial_json": "", "signature": "", **event["content_block"]})
        else:
            assert is_open and event["type"] in ("content_block_delta", "content_block_stop")
        assert event["index"] == len(blocks) - 1
        is_open = event["type"] != "content_block_stop"
        for name in event.get("delta", {}).keys() - {"type"}:
            blocks[-1][name] += event["delta"][name]
    assert not is_open
    reasoning = blocks.pop(0)["thinking"] if blocks and blocks[0]["type"] == "thinking" else ""
    text = blocks.pop(0)["text"] if blocks and blocks[0]["type"] == "text" else ""
    calls = tuple((block["name"], json.loads(block["partial_json"])) for block in blocks)
    usage = delta["usage"]
    return (
        Answer(reasoning, text, calls),
        delta["delta"]["stop_reason"],
        (usage["input_tokens"], usage["output_tokens"]),
    )
