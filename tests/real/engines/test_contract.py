"""What Fleet relies on in vLLM and SGLang. Each check runs on the real engine and on its stand-in, with no Fleet."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.engine_contract import assert_alike
from tests.support.fleet import wait_until
from tests.support.http import CHAT, COMPLETIONS, Stream
from tests.support.real_engines import MODEL, REPLY_SECONDS
from tests.support.real_requests import (
    GENERATE,
    MESSAGES,
    STREAM,
    OpenStream,
    answer,
    counting,
    finish_reasons,
    post_unmerged,
    text_of,
)
from tests.support.standins import Sglang, Vllm

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]
only_vllm = pytest.mark.parametrize("engine", ["vllm"], indirect=True)
only_sglang = pytest.mark.parametrize("engine", ["sglang"], indirect=True)
LONG = 500  # tokens, for a reply that is interrupted long before its end


@pytest.fixture
def stand_in(engine):
    server = {"vllm": Vllm, "sglang": Sglang}[engine.name]()
    server.model = MODEL
    server.token_seconds = 0.01
    with server, httpx.Client(base_url=server.url, timeout=REPLY_SECONDS, trust_env=False) as server.http:
        yield server


@pytest.fixture(params=["real", "stand-in"])
def server(request, engine, stand_in):
    return engine if request.param == "real" else stand_in


def stays_silent(server, method, path, body=None):
    """No byte of a reply comes within a time that would be ample for one token."""
    with pytest.raises(httpx.ReadTimeout):
        server.http.request(method, path, json=body, timeout=2)
    return True


REQUESTS = {
    "completion": (COMPLETIONS, counting(COMPLETIONS, 2)),
    "completion stream": (COMPLETIONS, counting(COMPLETIONS, 2, **STREAM)),
    "chat": (CHAT, counting(CHAT, 2)),
    "chat stream": (CHAT, counting(CHAT, 2, stream=True)),
    "chat stream with usage": (CHAT, counting(CHAT, 2, **STREAM)),
    "message": (MESSAGES, counting(MESSAGES, 2)),
    "message stream": (MESSAGES, counting(MESSAGES, 2, stream=True)),
    "batch": (COMPLETIONS, counting(COMPLETIONS, 2, prompt=["1, 2,", "3, 4,"])),
    "samples": (COMPLETIONS, counting(COMPLETIONS, 2, n=2, temperature=1, top_k=1)),
    "prompt logprobs": (COMPLETIONS, counting(COMPLETIONS, 2, echo=True, logprobs=1)),
    "default limit": (COMPLETIONS, {"model": MODEL, "prompt": "1, 2, 3, 4,", "temperature": 0}),
    "no model": (COMPLETIONS, {"prompt": "1, 2,", "max_tokens": 1, "temperature": 0}),
    "unknown model": (COMPLETIONS, counting(COMPLETIONS, 1, model="other")),
    "unknown adapter": (COMPLETIONS, counting(COMPLETIONS, 1, model=f"{MODEL}:other")),
    "minimum above the limit": (COMPLETIONS, counting(COMPLETIONS, 1, min_tokens=2)),
    "stream options alone": (COMPLETIONS, counting(COMPLETIONS, 1, stream_options={"include_usage": True})),
    "tokenize": ("/tokenize", {"model": MODEL, "prompt": "Hello"}),
    "detokenize": ("/detokenize", {"model": MODEL, "tokens": [72, 105]}),
}
SGLANG_REQUESTS = {
    "generate": (GENERATE, counting(GENERATE, 2)),
    "generate stream": (GENERATE, counting(GENERATE, 2, stream=True)),
    "generate batch": (GENERATE, counting(GENERATE, 2, text=["1, 2,", "3, 4,"])),
    "generate logprobs": (GENERATE, counting(GENERATE, 2, return_logprob=True, logprob_start_len=0)),
    "score": ("/v1/score", {"model": MODEL, "query": "1, 2,", "items": [" 3", " 4"], "label_token_ids": [28, 30]}),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_replies_have_the_same_shape(engine, stand_in, name):
    path, body = REQUESTS[name]
    assert_alike(stand_in.http.post(path, json=body), post_unmerged(engine.http, path, body))


@only_sglang
@pytest.mark.parametrize("name", SGLANG_REQUESTS)
def test_sglangs_own_routes_have_the_same_shape(engine, stand_in, name):
    path, body = SGLANG_REQUESTS[name]
    assert_alike(stand_in.http.post(path, json=body), post_unmerged(engine.http, path, body))


def test_the_routes_that_fleet_probes_answer_alike(engine, stand_in):
    own = ["/version", "/load", "/is_sleeping"] if engine.name == "vllm" else ["/model_info", "/get_model_info"]
    for path in ("/v1/models", "/props", *own):
        assert_alike(stand_in.http.get(path), engine.http.get(path))
    for path in ("/health", "/health_generate", "/ready", "/version"):
        assert stand_in.http.get(path).status_code == engine.http.get(path).status_code, path
    path, fields = ("/version", ["version"])
    if engine.name == "sglang":
        path, fields = ("/server_info", ["version", "dp_size", "attn_dp_size", "disaggregation_mode"])
    ours = stand_in.http.get(path).json()
    theirs = engine.http.get(path).json()
    assert [ours[name] for name in fields] == [theirs[name] for name in fields]


def test_a_rank_that_is_out_of_range_is_refused(engine, stand_in):
    request = {"json": counting(COMPLETIONS, 1), "headers": {"x-data-parallel-rank": "1"}}
    refusal = engine.http.post(COMPLETIONS, **request)
    assert refusal.status_code == 400
    assert_alike(stand_in.http.post(COMPLETIONS, **request), refusal)


def test_a_chat_goes_on_from_its_last_message(server):
    begun = text_of(answer(server.http, CHAT, counting(CHAT, 2)))
    body = counting(CHAT, 3, continue_final_message=True, add_generation_prompt=False)
    body["messages"].append({"role": "assistant", "content": begun})
    assert begun + text_of(answer(server.http, CHAT, body)) == text_of(answer(server.http, CHAT, counting(CHAT, 5)))


def test_echo_gives_a_logprob_for_each_token_but_the_first(server):
    reply = answer(server.http, COMPLETIONS, counting(COMPLETIONS, 2, echo=True, logprobs=1))
    logprobs = reply["choices"][0]["logprobs"]
    assert "".join(logprobs["tokens"]) == text_of(reply)
    assert [value is None for value in logprobs["token_logprobs"]] == [True] + [False] * 12


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_an_aborted_stream_ends_tidily(server, path):
    opened = OpenStream(server.http, path, counting(path, LONG), events=2)
    server.abort_all()
    stream = opened.finish()
    assert stream.is_whole
    assert finish_reasons(stream.events) == ["abort"]
    assert 0 < stream.usage["completion_tokens"] < LONG
    # SGLang's last event of a completion still has a token.
    last = stream.events[-2]["choices"][0]
    assert bool(last.get("text") or last.get("delta", {}).get("content")) == (
        (server.name, path) == ("sglang", COMPLETIONS)
    )


def test_an_aborted_message_has_no_stop_reason_on_vllm_and_looks_whole_on_sglang(server):
    opened = OpenStream(server.http, MESSAGES, counting(MESSAGES, LONG))
    server.abort_all()
    events = opened.finish().events
    assert events[-1] == {"type": "message_stop"}
    assert finish_reasons(events) == [{"vllm": None, "sglang": "end_turn"}[server.name]]


def test_an_aborted_reply_that_does_not_stream_is_a_200(server):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.http.post, COMPLETIONS, json=counting(COMPLETIONS, LONG))
        OpenStream(server.http, COMPLETIONS, counting(COMPLETIONS, 4)).finish()  # By now the other has begun.
        server.abort_all()
        assert (reply.result().status_code, finish_reasons([reply.result().json()])) == (200, ["abort"])


@only_vllm
def test_a_paused_vllm_looks_healthy_and_refuses_requests(engine, stand_in):
    def replies(server):
        opened = OpenStream(server.http, COMPLETIONS, counting(COMPLETIONS, LONG), events=1)
        with server.paused():
            assert finish_reasons(opened.finish().events) == ["abort"]
            assert server.http.get("/health").status_code == 200
            posts = [server.http.post(CHAT, json=counting(CHAT, 1, stream=stream)) for stream in (False, True)]
            return server.http.get("/health_generate"), *posts

    probe, whole, stream = real = replies(engine)
    assert (probe.status_code, probe.json()["reason"]) == (503, "sleeping")
    assert (whole.status_code, stream.status_code, Stream(stream.content).events[0]["error"]["code"]) == (503, 200, 503)
    for ours, theirs in zip(replies(stand_in), real, strict=True):
        assert_alike(ours, theirs)


@only_vllm
def test_a_sleeping_vllm_looks_healthy_and_holds_requests(server):
    with server.asleep():
        assert server.http.get("/health").status_code == 200
        probe = server.http.get("/health_generate")
        assert (probe.status_code, probe.json()["reason"]) == (503, "sleeping")
        assert stays_silent(server, "POST", COMPLETIONS, counting(COMPLETIONS, 1))
    assert server.http.get("/health_generate").status_code == 200


@only_vllm
def test_a_hung_vllm_fails_only_the_probe_that_generates(server):
    with server.hung():
        assert server.http.get("/health").status_code == 200
        probe = server.http.get("/health_generate", params={"timeout_s": 0.5})
        assert (probe.status_code, probe.json()["reason"], probe.json()["engine_ranks"]) == (503, "probe_timeout", [0])
    assert server.http.get("/health_generate").status_code == 200


@only_sglang
def test_a_paused_sglang_is_not_ready_and_holds_requests(server):
    opened = OpenStream(server.http, GENERATE, counting(GENERATE, LONG), events=1)
    with server.paused():
        assert finish_reasons(opened.finish().events) == ["abort"]
        assert server.http.get("/ready").status_code == 503
        assert stays_silent(server, "POST", COMPLETIONS, counting(COMPLETIONS, 1))
        assert stays_silent(server, "GET", "/health")
    wait_until(lambda: server.http.get("/health").status_code == server.http.get("/ready").status_code == 200)


@only_sglang
def test_a_hung_sglang_is_still_ready_and_its_health_waits(server):
    with server.hung():
        assert server.http.get("/ready").status_code == 200
        assert stays_silent(server, "GET", "/health_generate")
    assert server.http.get("/health_generate").status_code == 200


def test_an_adapter_is_listed_with_its_parent(engine, stand_in, adapter_path):
    with engine.adapter("sql", adapter_path), stand_in.adapter("sql"):
        cards = engine.http.get("/v1/models")
        assert [(card["id"], card["parent"]) for card in cards.json()["data"]] == [(MODEL, None), ("sql", MODEL)]
        assert_alike(stand_in.http.get("/v1/models"), cards)


def test_an_adapters_own_name_gets_the_base_model_on_sglang(server, adapter_path):
    def text(**fields):
        return text_of(answer(server.http, COMPLETIONS, counting(COMPLETIONS, 2, **fields)))

    with server.adapter("sql", adapter_path):
        if server.name == "vllm":
            assert text(model="sql") != text()
        else:
            assert text(model="sql") == text() != text(model=f"{MODEL}:sql") == text(lora_path="sql")
