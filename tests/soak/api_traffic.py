"""What clients do on the public port. Each scenario checks every reply."""

import base64
import json
import zlib
from functools import partial

import numpy as np
from websockets.sync.client import connect

from tests.soak.caller import TIMEOUT_SECONDS
from tests.soak.site import FAULT_HEADER, KEY, OPAQUE_ROUTES, SPENT_KEY
from tests.support.fleet import wait_until
from tests.support.http import Stream, post_bytes
from tests.support.media_engine import BLOCK
from tests.support.scripted_answers import documents
from tests.support.standins import expected_text
from tests.support.standins.model import tokenize
from tests.support.standins.pooling import VLLM_ROUTES, pooled
from tests.support.standins.tool_caller import APIS, CHAT, MESSAGES, RESPONSES, agent_request, answer_to, read_answer
from tests.support.task_engines import noise
from tests.support.tiny_model import WORDS

COMPLETIONS = "/v1/completions"
TOKENS = 6
FORM = {"content-type": "multipart/form-data; boundary=b0"}


def prompt_for(rng):
    """One of a fixed set. New prompts would take hours to fill the prefix index and the history of cache events."""
    return f"{rng.choice(WORDS[:8])} hills " * rng.choice((1, 8, 40))


def text_request(api, model, prompt, stream=False, tokens=TOKENS):
    request = {"model": model, "stream": stream, "temperature": 0}
    if api == RESPONSES:
        return request | {"input": prompt, "max_output_tokens": tokens}
    said = {"prompt": prompt} if api == COMPLETIONS else {"messages": [{"role": "user", "content": prompt}]}
    return request | said | {"max_tokens": tokens}


def response_text(response):
    return response["output"][0]["content"][0]["text"]


def text_in(api, stream, content):
    if not stream:
        reply = json.loads(content)
        if api in (CHAT, COMPLETIONS):
            choice = reply["choices"][0]
            return choice["message"]["content"] if api == CHAT else choice["text"]
        return response_text(reply) if api == RESPONSES else reply["content"][0]["text"]
    if api == RESPONSES:
        return response_text(documents(content)[-1]["response"])
    if api == MESSAGES:
        *events, last = documents(content)
        assert last["type"] == "message_stop", last
        return "".join(event["delta"]["text"] for event in events if event["type"] == "content_block_delta")
    assert Stream(content).is_whole, content[-300:]
    return Stream(content).text


def form_of(**fields):
    head = '--b0\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
    return ("".join(head.format(*field) for field in fields.items()) + "--b0--\r\n").encode()


def poll(caller, path, *statuses):
    def ended():
        job = caller.get(path)
        return job["status"] not in ("queued", "in_progress") and job

    job = wait_until(ended, f"{path} to end", TIMEOUT_SECONDS)
    assert job["status"] in statuses, job
    return job


def text(api, model, user, fault=None):
    prompt = prompt_for(user.rng)
    stream = fault is not None or user.rng.random() < 0.5
    headers = {FAULT_HEADER: json.dumps(fault)} if fault else {"x-session-id": prompt[:9]}
    content = user.api.read("POST", api, text_request(api, model, prompt, stream), headers=headers)
    is_sim = model.startswith("sim")
    expected = user.site.sim_text(api != COMPLETIONS, prompt, TOKENS) if is_sim else expected_text(prompt, TOKENS)
    assert text_in(api, stream, content) == expected


def large_prompt(user):
    prompt = "a long story " * 10_000
    reply = user.api.post(CHAT, text_request(CHAT, "stand-in", "Hello") | {"padding": prompt})
    assert reply["choices"][0]["message"]["content"] == expected_text("Hello", TOKENS)


def constrained(user):
    request = text_request(CHAT, "sim", prompt_for(user.rng), tokens=20) | {"guided_choice": ["fox", "dogs"]}
    assert user.api.post(CHAT, request)["choices"][0]["message"]["content"] in ("fox", "dogs")


def agent(api, user):
    prompt = prompt_for(user.rng)
    assert read_answer(api, user.api.read("POST", api, agent_request(api, prompt))) == answer_to(prompt)


def hang_up(model, user):
    api = user.rng.choice((COMPLETIONS, *APIS))
    reply = user.api.open("POST", api, text_request(api, model, "Hello", stream=True, tokens=60))
    assert reply.status == 200
    assert reply.readline()
    reply.close()
    user.api.hang_up()


def broken_requests(user):
    whole = post_bytes(CHAT, text_request(CHAT, "sim", "Hello"), b"authorization: Bearer %b\r\n" % KEY.encode())
    with user.raw_client() as client:
        client.send(whole[:-9])
    with user.raw_client() as client:
        assert client.send(b"no HTTP\r\n\r\n").read_reply()[0] == 400
    with user.raw_client() as client:
        assert client.send(whole * 3).read_reply()[0] == 200


def refusals(user):
    api = user.rng.choice((COMPLETIONS, *APIS))
    request = text_request(api, "sim", "Hello")
    for status, body, headers in (
        (400, b"{", {}),
        (400, text_request(api, "sim", "x" * 5000, tokens=10**6), {}),
        (401, request, {"authorization": "Bearer wrong"}),
        (404, request | {"model": f"model-{user.rng.random()}"}, {}),
        (415, request, {"content-encoding": "gzip"}),
    ):
        assert user.api.post(api, body, status=status, headers=headers)["error"]["message"]
    assert user.api.get(f"/no/such/{user.rng.random()}", status=404)["error"]["message"]
    assert user.api.post(f"{RESPONSES}/compact", {}, status=404)["error"]["message"]
    assert user.api.post(f"{RESPONSES}/input_tokens", {}, status=404)["error"]["message"]


def too_large(user):
    assert user.api.post(CHAT, bytes(2**20 + 1), status=413)["error"]["code"] == "too_large"


def over_the_limit(user):
    def is_refused():
        reply = user.api.open("POST", CHAT, text_request(CHAT, "sim", "Hi"), {"authorization": f"Bearer {SPENT_KEY}"})
        reply.read()
        assert reply.status in (200, 429)
        return reply.status == 429

    wait_until(is_refused, "the key to be spent", TIMEOUT_SECONDS)


def busy_engine(user):
    """Often enough to fill the frontends' records of failures in the warm-up."""
    for _ in range(6):
        assert user.api.post(CHAT, text_request(CHAT, "busy", "Hello"), status=503)["error"]["message"]


def listings(user):
    assert user.api.get("/health") == {"ready": True}
    assert "sim" in [card["id"] for card in user.api.get("/v1/models")["data"]]
    assert user.api.get("/v1/models/pair", headers={"anthropic-version": "1"})["display_name"] == "pair"


def token_counts(user):
    prompt = prompt_for(user.rng)
    tokens = user.api.post("/tokenize", {"model": "stand-in", "prompt": prompt})["tokens"]
    assert tokens == tokenize(prompt)
    assert user.api.post("/detokenize", {"model": "stand-in", "tokens": tokens})["prompt"] == prompt
    counted = user.api.post(f"{MESSAGES}/count_tokens", text_request(MESSAGES, "sim", prompt))["input_tokens"]
    assert counted == user.api.post(CHAT, text_request(CHAT, "sim", prompt, tokens=1))["usage"]["prompt_tokens"]


def pooling(user):
    request = {"model": "stand-in", "input": "a", "query": "a", "queries": "a", "documents": ["a b", "c"]}
    for path in VLLM_ROUTES:
        assert user.api.post(path, request) == pooled(path, request, "stand-in")


def opaque_routes(user):
    for path in OPAQUE_ROUTES:
        is_form = path.startswith("/v1/audio/trans")
        fields = {"model": "stand-in", "text": prompt_for(user.rng)}
        body = form_of(**fields) if is_form else json.dumps(fields).encode()
        assert user.api.post(path, body, headers=FORM if is_form else {}) == {"checksum": zlib.crc32(body)}


def embeddings(user):
    words = user.rng.sample(WORDS, 3)
    vectors = user.api.post("/v1/embeddings", {"model": "embed", "input": words})["data"]
    expected = [user.site.embeddings[word] for word in words]
    assert np.allclose([vector["embedding"] for vector in vectors], expected, atol=1e-5)


def stored_responses(user):
    """The first is left for the store's sweep."""
    prompt = prompt_for(user.rng)
    first = user.api.post(RESPONSES, text_request(RESPONSES, "stand-in", prompt))
    request = text_request(RESPONSES, "stand-in", "More") | {"previous_response_id": first["id"]}
    second = user.api.post(RESPONSES, request)
    assert response_text(second) == expected_text(f"{prompt}\n{response_text(first)}\nMore", TOKENS)
    path = f"{RESPONSES}/{second['id']}"
    assert user.api.get(path) == second
    assert user.api.get(f"{path}/input_items")["data"][0]["content"][0]["text"] == "More"
    assert user.api.delete(path)["deleted"]


def background_responses(user):
    prompt = prompt_for(user.rng)
    queued = user.api.post(RESPONSES, text_request(RESPONSES, "sim", prompt) | {"background": True})
    ended = poll(user.api, f"{RESPONSES}/{queued['id']}", "incomplete")
    assert response_text(ended) == user.site.sim_text(True, prompt, TOKENS)
    queued = user.api.post(RESPONSES, text_request(RESPONSES, "sim", prompt, tokens=40) | {"background": True})
    assert user.api.post(f"{RESPONSES}/{queued['id']}/cancel")["status"] in ("cancelled", "incomplete")


def generated_images(user):
    seed = user.rng.randrange(1000)
    reply = user.api.post("/v1/images/generations", {"model": "image", "prompt": "a", "seed": seed})
    assert base64.b64decode(reply["data"][0]["b64_json"]) == noise(seed)
    reply = user.api.post("/v1/images/edits", form_of(model="image", prompt="a", seed=seed, image="PNG"), headers=FORM)
    assert base64.b64decode(reply["data"][0]["b64_json"]) == b"PNG" + noise(seed)


def generated_video(user):
    seed = user.rng.randrange(1000)
    path = "/v1/videos/" + user.api.post("/v1/videos", {"model": "video", "prompt": "a", "seed": seed})["id"]
    poll(user.api, path, "completed")
    assert user.api.read("GET", f"{path}/content") == noise(seed)
    assert user.api.delete(path)["deleted"]


def engines_media(user):
    link = user.api.post("/v1/images/generations", {"model": "media", "prompt": "a"})["data"][0]["url"]
    assert user.api.read("GET", link[link.index("/v1/") :]) == BLOCK
    video = user.api.post("/v1/videos", form_of(model="media", prompt="a"), status=202, headers=FORM)["id"]
    user.site.media.jobs[video]["status"] = "completed"
    poll(user.api, f"/v1/videos/{video}", "completed")
    assert user.api.read("GET", f"/v1/videos/{video}/content") == BLOCK
    remix = user.api.post(f"/v1/videos/{video}/remix", {"prompt": "b"}, status=202)["id"]
    assert {video, remix} <= {job["id"] for job in user.api.get("/v1/videos")["data"]}
    for name in (video, remix):
        assert user.api.delete(f"/v1/videos/{name}")["deleted"]


def realtime(user):
    user.api.calls.append(("GET", "/v1/realtime"))
    url = f"ws://127.0.0.1:{user.api.port}/v1/realtime?model=stand-in"
    headers = {"authorization": f"Bearer {KEY}"}
    with connect(url, additional_headers=headers, proxy=None, open_timeout=TIMEOUT_SECONDS) as session:
        session.send(json.dumps({"type": "input_audio_buffer.append", "audio": "AAAA"}))
        session.send(json.dumps({"type": "input_audio_buffer.commit", "final": True}))
        *_, done = (json.loads(session.recv(TIMEOUT_SECONDS)) for _ in range(3))
        assert done["text"] == expected_text("AAAA", 1)


_MODELS = ("stand-in", "pair", "sim", "sim-pair")
SCENARIOS = (
    *(partial(text, api, model) for api in (COMPLETIONS, *APIS) for model in _MODELS),
    partial(text, CHAT, "either"),
    partial(text, CHAT, "stand-in", fault="cut"),
    partial(text, COMPLETIONS, "stand-in", fault=503),
    *(partial(agent, api) for api in APIS),
    *(partial(hang_up, model) for model in _MODELS),
    *(large_prompt, constrained, broken_requests, refusals, too_large, over_the_limit, busy_engine),
    *(listings, token_counts, pooling, opaque_routes, embeddings, stored_responses, background_responses),
    *(generated_images, generated_video, engines_media, realtime),
)
