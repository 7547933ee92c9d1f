"""The requests that cost a frontend most. Each is made for a size, which is that of its body or of its reply."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec import Raw
from msgspec.json import encode

from tests.benchmarks.memory.client import Call, Result
from tests.benchmarks.memory.upstream import Script

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
_HELLO = [{"role": "user", "content": "Hello"}]
_TOOL = {"name": "write", "parameters": {"type": "object"}}


class Setting(NamedTuple):
    model: str
    size: int
    send: Callable[[Call], Result]  # for a case that must store something first


class Case(NamedTuple):
    model: str
    make: Callable[[Setting], Call]
    status: int = 200  # what the request gets on an idle frontend with the default budget
    burst: int = 24  # how many are sent at once


def _text(size: int) -> str:
    return "word " * (size // 5)


def _list_of(value: object, size: int) -> Raw:
    entry = encode(value)
    return Raw(b"[%b%b]" % ((entry + b",") * (size // (len(entry) + 1)), entry))


def _json(path: str, setting: Setting, script: Script | None = None, **fields: object) -> Call:
    script = script or Script(stream=bool(fields.get("stream")))
    return Call(path, encode({"model": setting.model, **fields}), script)


def small_chat(model: str, **fields: object) -> bytes:
    return encode({"model": model, "messages": _HELLO, "max_tokens": 1, **fields})


# Large bodies.


def _long_chat(setting: Setting, path: str = CHAT, **fields: object) -> Call:
    return _json(
        path, setting, None, messages=[{"role": "user", "content": _text(setting.size)}], max_tokens=1, **fields
    )


def _many_messages(setting: Setting, path: str = CHAT, share: int = 1) -> Call:
    return _json(
        path, setting, messages=_list_of({"role": "user", "content": "a"}, setting.size // share), max_tokens=1
    )


def _many_values(setting: Setting, path: str = CHAT, field: str = "extra") -> Call:
    return _json(path, setting, None, messages=_HELLO, max_tokens=1, **{field: _list_of([], setting.size)})


def _many_fields(setting: Setting) -> Call:
    fields = b"".join(b'"%x":0,' % number for number in range(setting.size // 40))
    return Call(CHAT, b"{" + fields + small_chat(setting.model)[1:])


def _tiny_chunks(setting: Setting) -> Call:
    start, _, end = _json(CHAT, setting, messages=[{"role": "user", "content": "FILL"}]).body.partition(b"FILL")
    middle = b"2\r\na \r\n" * (setting.size // 16)
    return Call(
        CHAT, b"%x\r\n%b\r\n%b%x\r\n%b\r\n0\r\n\r\n" % (len(start), start, middle, len(end), end), is_chunked=True
    )


def _form(setting: Setting, path: str, file: str, share: int = 1) -> Call:
    values = {"model": setting.model.encode(), "prompt": b"a fox", file: bytes(setting.size // share)}
    part = b'--cut\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    body = b"".join(part % (name.encode(), value) for name, value in values.items()) + b"--cut--\r\n"
    return Call(path, body, content_type="multipart/form-data; boundary=cut")


# Large replies, which the client is slow to read.


def _large_reply(setting: Setting, path: str = CHAT, share: int = 1, **kind: bool) -> Call:
    script = Script(size=setting.size // share, **kind)
    fields: dict[str, object] = {"input": "Hello"} if path == RESPONSES else {"messages": _HELLO, "max_tokens": 9999}
    if script.tool_call:
        fields["tools"] = [{"type": "function", **(_TOOL if path == RESPONSES else {"function": _TOOL})}]
    return _slowly_read(_json(path, setting, script, stream=script.stream, **fields))


def _slowly_read(call: Call) -> Call:
    return call._replace(read_after=0.5)


def _many_samples(setting: Setting) -> Call:
    return _json(CHAT, setting, Script(size=setting.size // 128, logprobs=True), messages=_HELLO, n=128)


# The Responses API.


def _long_response(setting: Setting, **fields: object) -> Call:
    return _json(RESPONSES, setting, None, input=_text(setting.size), **fields)


def _background_response(setting: Setting) -> Call:
    return _long_response(setting, background=True)._replace(script=Script(wait=1))


def _many_items(setting: Setting) -> Call:
    return _json(RESPONSES, setting, input=_list_of({"role": "user", "content": "a"}, setting.size // 8))


def _stored(setting: Setting, call: Call) -> str:
    result = setting.send(call)
    assert result.status == 200, result
    return str(json.loads(result.start.partition(b",")[0] + b"}")["id"])


def _next_turn(setting: Setting) -> Call:
    return _json(RESPONSES, setting, input="More", previous_response_id=_stored(setting, _long_response(setting)))


def _reference(setting: Setting) -> Call:
    item = _stored(setting, _long_response(setting)).replace("resp_", "msg_") + "_i0"
    return _json(RESPONSES, setting, input=[{"type": "item_reference", "id": item}], store=False)


def _read_response(setting: Setting) -> Call:
    name = _stored(setting, _large_reply(setting, RESPONSES, logprobs=True))
    return _slowly_read(Call(f"{RESPONSES}/{name}", method="GET"))


def _read_items(setting: Setting) -> Call:
    return _slowly_read(Call(f"{RESPONSES}/{_stored(setting, _long_response(setting))}/input_items", method="GET"))


# Generators.


def _full_context(setting: Setting) -> Call:
    return _long_chat(setting._replace(size=setting.size // 100))


def _digits(setting: Setting) -> Call:
    """Each character is a token."""
    return _json("/tokenize", setting, prompt="1," * (setting.size // 500), return_token_strs=True)


def _call_arguments(setting: Setting) -> Call:
    call = {"function": {"name": "write", "arguments": _list_of([], setting.size // 8)}}
    return _json(CHAT, setting, messages=[{"role": "assistant", "tool_calls": [call]}], max_tokens=1)


def _token_prompts(setting: Setting) -> Call:
    return _json("/v1/completions", setting, prompt=[1000] * (setting.size // 2000), n=128, max_tokens=1)


def _all_logprobs(setting: Setting, **fields: object) -> Call:
    options = {"n": 128, "logprobs": True, "top_logprobs": 20, "ignore_eos": True, "temperature": 0}
    call = _json(CHAT, setting, None, messages=_HELLO, **options, **fields)
    return _slowly_read(call)


def _many_embeddings(setting: Setting) -> Call:
    return _slowly_read(_json("/v1/embeddings", setting, input=["a"] * min(2048, setting.size // 30_000)))


def _long_documents(setting: Setting) -> Call:
    documents = [_text(setting.size // 64)] * 64
    return _slowly_read(_json("/v1/rerank", setting, query="a", documents=documents, truncate=True))


def _large_picture(setting: Setting, path: str) -> Call:
    side = min(4096, int((setting.size / 3) ** 0.5) // 8 * 8)
    return _slowly_read(_json(path, setting, prompt="a fox", size=f"{side}x{side}"))


CASES = {
    "relay/long-body": Case("http", _long_chat),
    "relay/long-body-streamed": Case("http", partial(_long_chat, stream=True)),
    "relay/tiny-chunks": Case("http", _tiny_chunks, burst=3),
    "relay/many-values": Case("http", _many_values),
    "relay/many-fields": Case("http", _many_fields, burst=8),
    "relay/embeddings": Case("http", lambda setting: _json("/v1/embeddings", setting, input=_text(setting.size))),
    "relay/audio": Case("http", partial(_form, path="/v1/audio/transcriptions", file="file")),
    "relay/large-reply": Case("http", _large_reply, burst=48),
    "relay/long-stream": Case("http", partial(_large_reply, share=4, stream=True)),
    "relay/long-tool-call": Case("http", partial(_large_reply, share=4, stream=True, tool_call=True)),
    "messages/long-body": Case("http", partial(_long_chat, path="/v1/messages")),
    "messages/many-messages": Case("http", partial(_many_messages, path="/v1/messages", share=8), burst=8),
    "messages/large-reply": Case("http", partial(_large_reply, path="/v1/messages", share=8), burst=96),
    "responses/long-body": Case("http", _long_response),
    "responses/background": Case("http", _background_response),
    "responses/many-items": Case("http", _many_items, burst=8),
    "responses/next-turn": Case("http", _next_turn),
    "responses/reference": Case("http", _reference),
    "responses/large-reply": Case("http", partial(_large_reply, path=RESPONSES, logprobs=True)),
    "responses/long-stream": Case("http", partial(_large_reply, path=RESPONSES, share=4, stream=True, logprobs=True)),
    "responses/tool-call": Case("http", partial(_large_reply, path=RESPONSES, share=4, stream=True, tool_call=True)),
    "responses/read-back": Case("http", _read_response),
    "responses/read-items": Case("http", _read_items),
    "pair/long-body": Case("vllm-pair", _long_chat),
    "pair/long-body-at-once": Case("sglang-pair", _long_chat),
    "pair/many-values": Case("vllm-pair", partial(_many_values, field="echo"), status=400, burst=8),
    "pair/many-fields": Case("vllm-pair", _many_fields, status=400, burst=8),
    "pair/many-legs": Case("sglang-pair", lambda each: _long_chat(each._replace(size=each.size // 32), n=128), burst=3),
    "pair/merged-reply": Case("sglang-pair", _many_samples, burst=6),
    "jobs/image-upload": Case("http", partial(_form, path="/v1/images/edits", file="image")),
    "jobs/large-image": Case("http", partial(_large_reply, path="/v1/images/generations"), burst=48),
    "jobs/video-upload": Case("http", partial(_form, path="/v1/videos", file="input_reference")),
    "other/unknown-route": Case("http", partial(_long_chat, path="/v1/none"), status=404),
    "generator/long-body": Case("text", _long_chat, status=400),
    "generator/long-messages-body": Case("text", partial(_long_chat, path="/v1/messages"), status=400),
    "generator/many-values": Case("text", _many_values),
    "generator/many-messages": Case("text", partial(_many_messages, share=16), status=400, burst=6),
    "generator/call-arguments": Case("text", _call_arguments, status=400, burst=6),
    "generator/full-context": Case("text", _full_context, burst=8),
    "generator/digits": Case("text", _digits, burst=8),
    "generator/token-prompts": Case("text", _token_prompts, burst=2),
    "generator/logprobs": Case("scores", _all_logprobs, burst=2),
    "generator/logprobs-streamed": Case("scores", partial(_all_logprobs, stream=True), burst=2),
    "generator/embeddings": Case("embed", _many_embeddings, burst=12),
    "generator/rerank": Case("rerank", _long_documents),
    "generator/image-upload": Case("image", partial(_form, path="/v1/images/edits", file="image", share=2)),
    "generator/large-image": Case("image", partial(_large_picture, path="/v1/images/generations")),
    "generator/video-upload": Case("video", partial(_form, path="/v1/videos", file="input_reference", share=2)),
    "generator/large-video": Case("video", partial(_large_picture, path="/v1/videos"), burst=8),
}
