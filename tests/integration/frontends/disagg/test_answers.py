"""Every dialect gives the answers that one engine would, through stand-ins that check each hand-off."""

import json
from collections import defaultdict

import pytest

from tests.support.disagg_fleet import DIALECTS, events_of, outcomes, transfer_id
from tests.support.fleet import wait_until
from tests.support.standins import STOPS_AT_ONCE, LightllmMaster, Sglang, Trtllm, Vllm, expected_text

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)
BOTH = (False, True)


@every_dialect
def test_chat_and_completions_are_prefilled_remotely(deployment, dialect):
    deployment.start(dialect)
    for stream in BOTH:
        for chat in BOTH:
            texts, usage = deployment.complete(stream, chat, prompt="héllo", max_tokens=5, min_tokens=3, stop=["x"])
            assert texts == [expected_text("héllo", 5)]
            assert (usage["prompt_tokens"], usage["completion_tokens"]) == (6, 5)
    assert [seen.transferred for seen in deployment.decodes[0].requests] == [True] * 4
    assert [seen.outcome for seen in deployment.prefills[0].requests] == ["answered"] * 4
    deployment.wait_prefills(remote=4)


@every_dialect
def test_samples_and_batches_each_get_their_own_kv(deployment, dialect):
    deployment.start(dialect)
    for stream in BOTH:
        texts, usage = deployment.complete(stream, prompt=["ab", "cde"], n=3, seed=7, max_tokens=4)
        assert texts == [expected_text(prompt, 4, seed) for prompt in ("ab", "cde") for seed in (7, 8, 9)]
        assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (5, 24, 29)
        texts, usage = deployment.complete(stream, chat=True, prompt="ab", n=2, seed=1, max_tokens=4)
        assert texts == [expected_text("ab", 4, 1), expected_text("ab", 4, 2)]
        for prompt, wanted in (([[97], [98, 99]], ["a", "bc"]), ([97, 98], ["ab"]), (["ab"], ["ab"])):
            texts, _ = deployment.complete(stream, prompt=prompt, max_tokens=2)
            assert texts == [expected_text(each, 2) for each in wanted]
    assert all(seen.transferred for seen in deployment.decodes[0].requests)


@every_dialect
def test_legs_that_share_a_large_body_each_get_all_of_it(deployment, dialect):
    deployment.start(dialect)
    # The first is read on the event loop, and the second in a forked process.
    for user in ("é" * 20_000, "é" * 400_000):
        texts, _ = deployment.complete(prompt=["ab", "cde"], n=2, seed=7, max_tokens=4, user=user)
        assert texts == [expected_text(prompt, 4, seed) for prompt in ("ab", "cde") for seed in (7, 8)]
        for server in (*deployment.prefills, *deployment.decodes):
            assert server.requests[-1].body["user"] == user


def test_a_request_whose_legs_would_be_slow_to_make_is_refused(deployment):
    deployment.start("sglang")
    for fields, cause in [
        ({f"field{number}": 0 for number in range(300)}, "at most 256 fields"),
        ({"echo": [[]] * 20_000}, "`echo` is over the limit"),
        ({"prompt": ["a"] * 200, "n": 100}, "at most 16384"),
    ]:
        reply = deployment.post(**{"prompt": "a"} | fields)
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text


@every_dialect
def test_a_request_that_ends_during_prefill_has_its_text_reason_and_usage(deployment, dialect):
    deployment.start(dialect)
    for stream in BOTH:
        for chat in BOTH:
            texts, usage = deployment.complete(stream, chat, prompt=STOPS_AT_ONCE, max_tokens=9)
            assert texts == [expected_text(STOPS_AT_ONCE, 1)]
            assert (deployment.finish_reasons, usage["completion_tokens"]) == (["stop"], 1)
        texts, _ = deployment.complete(stream, prompt=["go on", STOPS_AT_ONCE], max_tokens=3)
        assert texts == [expected_text("go on", 3), expected_text(STOPS_AT_ONCE, 1)]
    reply = deployment.post(prompt=STOPS_AT_ONCE, stream=True)
    assert [len(event["choices"]) for event in events_of(reply.text)] == [1]
    assert "disaggregated_params" not in reply.text + deployment.post(prompt=STOPS_AT_ONCE).text


@every_dialect
def test_a_clients_transfer_fields_are_stripped_and_the_rest_survives(deployment, dialect):
    deployment.start(dialect)
    theirs = {
        "kv_transfer_params": {"do_remote_prefill": True, "remote_host": "evil"},
        "disaggregated_params": {"request_type": "generation_only", "ctx_info_endpoint": "evil"},
        "bootstrap_host": "evil",
        "bootstrap_room": 5,
        "routed_dp_rank": 9,
    }
    headers = {"x-override-bootstrap-room": "5", "x-data-parallel-rank": "9", "traceparent": "00-1"}
    kept = {"seed": 2**63 - 1, "top_p": None, "user": {"deep": [1.0, None, "\ud83d"]}}
    body = json.dumps({"model": deployment.model, "prompt": "a", "max_tokens": 2, **theirs, **kept})
    reply = deployment.fleet.http.post(
        "/v1/completions", content=body.replace("bootstrap_h", r"bootstrap_\u0068"), headers=headers
    )
    assert reply.json()["choices"][0]["text"] == expected_text("a", 2, 2**63 - 1)
    for seen in (*deployment.prefills[0].requests, *deployment.decodes[0].requests):
        assert "evil" not in json.dumps(seen.body)
        assert {name: seen.body[name] for name in kept} == kept
        assert seen.headers.keys() & headers.keys() == {"traceparent"}


@pytest.mark.parametrize("options", [{}, {"engine": "other", "dialect": "vllm"}])
def test_transfer_fields_do_not_reach_a_plain_engine_that_would_obey_them(deployment, options):
    engine = deployment.add(Vllm(), **options)
    reply = deployment.ready().post(prompt="a", kv_transfer_params={"do_remote_prefill": True}, other=None)
    assert reply.status_code == 200
    assert engine.requests[0].body == {"model": deployment.model, "prompt": "a", "other": None}


def test_routes_and_requests_that_have_no_prefill_leg_go_to_decode_alone(deployment):
    deployment.start("nixl")
    assert deployment.post("/v1/embeddings", input="a", kv_transfer_params={"x": 1}).json()["data"]
    assert deployment.post(prompt="a", prompt_logprobs=0).status_code == 200
    assert deployment.post(prompt="a", use_beam_search=True, n=2).status_code == 200
    assert len(deployment.post(prompt="a", n=200, max_tokens=1).json()["choices"]) == 200
    assert not deployment.prefills[0].requests
    assert not any("kv_transfer_params" in seen.body for seen in deployment.decodes[0].requests)
    deployment.wait_prefills(local=3)


def test_a_missing_ticket_is_counted_as_a_fallback(deployment):
    deployment.start("nixl").prefills[0].gives_tickets = False
    assert deployment.complete(prompt="a", max_tokens=3)[0] == [expected_text("a", 3)]
    deployment.wait_prefills(fallback=1)


@pytest.mark.parametrize("dialect", ["context_first", "generation_first"])
def test_trtllm_gets_the_snowflake_as_its_transfer_id(deployment, dialect):
    reply = deployment.start(dialect).post(prompt="a")
    legs = (*deployment.prefills[0].requests, *deployment.decodes[0].requests)
    assert [transfer_id(seen) for seen in legs] == [int(reply.headers["x-fleet-request-id"])] * 2
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == (2 if dialect == "context_first" else 0)


@pytest.mark.parametrize("dialect", ["context_first", "generation_first"])
def test_trtllm_serves_a_response_whose_optional_fields_it_would_refuse(deployment, dialect):
    tools = [{"type": "function", "name": "f", "parameters": {}}]
    hints = {"prompt_cache_key": "session", "text": {"verbosity": "low"}, "parallel_tool_calls": True}
    reply = deployment.start(dialect).post("/v1/responses", input="a", tools=tools, store=False, **hints)
    assert reply.status_code == 200, reply.text
    assert deployment.decodes[0].requests[0].transferred


def test_trtllm_refuses_a_wrong_auth_key(deployment):
    for role in ("prefill", "decode"):
        deployment.add(Trtllm(role, auth_key="right"), internal_auth_key="wrong")
    reply = deployment.ready().post(prompt="a")
    assert (reply.status_code, "authentication" in reply.text) == (400, True)


@pytest.mark.parametrize("version", ["0.5.9", "0.5.10", "1.0.1"])
def test_sglang_ranks_are_pinned_with_the_field_that_the_version_reads(deployment, version):
    prefill = deployment.add(Sglang("prefill", version, dp_size=4), "@2")
    decode = deployment.add(Sglang("decode", version, dp_size=2), "@1")
    texts, _ = deployment.ready().complete(prompt=["a", "b", "c"], max_tokens=2)
    assert texts == [expected_text(prompt, 2) for prompt in "abc"]
    assert (prefill.requests[0].rank, decode.requests[0].rank) == (2, 1)
    assert decode.requests[0].body["bootstrap_host"] == ["127.0.0.1"] * 3


@pytest.mark.parametrize("dialect", ["nixl", "mooncake", "sglang"])
def test_discovered_ranks_are_workers_of_their_own(deployment, dialect):
    make, options = DIALECTS[dialect]
    servers = [deployment.add(make(role, dp_size=2), dp_aware=True, **options) for role in ("prefill", "decode")]
    deployment.ready(workers=4)
    for prompt in map(str, range(12)):
        assert deployment.complete(prompt=prompt, max_tokens=2)[0] == [expected_text(prompt, 2)]
    assert [{seen.rank for seen in server.requests} for server in servers] == [{0, 1}, {0, 1}]


@pytest.mark.parametrize("engine", [Vllm, Sglang])
def test_a_rank_is_pinned_without_disaggregation_too(deployment, engine):
    server = deployment.add(engine(dp_size=4), "@3")
    reply = deployment.ready().post(prompt="a", routed_dp_rank=0, headers={"x-data-parallel-rank": "0"})
    assert (reply.status_code, server.requests[0].rank) == (200, 3)


def test_sglang_spreads_rooms_over_the_ranks_of_an_unpinned_prefill(deployment):
    prefill = deployment.add(Sglang("prefill", dp_size=2))
    deployment.add(Sglang("decode"))
    deployment.ready()
    for _ in range(30):
        deployment.complete(prompt="a", max_tokens=1)
    assert {transfer_id(seen) % 2 for seen in prefill.requests} == {0, 1}


def test_sglang_prompt_logprobs_come_from_prefill(deployment):
    def generate(text, stream):
        body = {"return_logprob": True, "top_logprobs_num": 1, "sampling_params": {"max_new_tokens": 3}}
        reply = deployment.post("/generate", text=text, stream=stream, **body)
        return events_of(reply.text) if stream else reply.json()

    def prompt_of(item):
        meta = item["meta_info"]
        assert len(meta["input_top_logprobs"]) == len(meta["input_token_logprobs"])
        assert len(meta["output_token_logprobs"]) == meta["completion_tokens"]
        return bytes(token for _, token, _ in meta["input_token_logprobs"]).decode()

    deployment.start("sglang")
    for deployment.prefills[0].token_seconds in (0, 0.05):  # Its reply comes before, or after, the decode worker's.
        assert prompt_of(generate("abc", False)) == "abc"
        assert list(map(prompt_of, generate("abc", True))) == ["abc"] * 3
        assert list(map(prompt_of, generate(["ab", "c"], False))) == ["ab", "c"]
        assert sorted(map(prompt_of, generate(["ab", "c"], True))) == ["ab"] * 3 + ["c"] * 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("prompt", "samples"), [("abc", 1), (["ab", "c"], 1), ("abc", 2)])
def test_sglang_echoes_a_completions_prompt_logprobs_once(deployment, stream, prompt, samples):
    deployment.start("sglang")
    reply = deployment.post(prompt=prompt, n=samples, max_tokens=3, echo=True, logprobs=1, stream=stream)
    texts = defaultdict(str)
    tokens = defaultdict(list)
    for document in events_of(reply.text) if stream else [reply.json()]:
        for choice in document["choices"]:
            texts[choice["index"]] += choice["text"]
            tokens[choice["index"]] += choice["logprobs"]["tokens"]
            assert len(choice["logprobs"]["token_logprobs"]) == len(choice["logprobs"]["tokens"])
    prompts = prompt if isinstance(prompt, list) else [prompt] * samples
    assert texts == {index: each + expected_text(each, 3) for index, each in enumerate(prompts)}
    assert {index: "".join(each) for index, each in tokens.items()} == texts


def test_sglang_native_samples_are_split_and_merged(deployment):
    body = {"text": ["a", "b"], "rid": ["1", "2"], "sampling_params": {"n": 2, "max_new_tokens": 2, "sampling_seed": 5}}
    wanted = [expected_text(prompt, 2, seed) for prompt in "ab" for seed in (5, 6)]
    deployment.start("sglang")
    assert [item["text"] for item in deployment.post("/generate", **body).json()] == wanted
    events = events_of(deployment.post("/generate", stream=True, **body).text)
    assert {event["index"]: event["text"] for event in events} == dict(enumerate(wanted))


def test_sglang_keeps_a_prefill_reply_open_that_trails_the_decode_reply(deployment):
    prefill = deployment.start("sglang").prefills[0]
    prefill.token_seconds = 0.3
    assert deployment.complete(stream=True, prompt="a", max_tokens=6)[0] == [expected_text("a", 6)]
    assert wait_until(lambda: prefill.requests[0].outcome, "the prefill leg to end") == "answered"


def test_what_sglang_cannot_pair_is_refused_with_the_cause(deployment):
    deployment.start("sglang")
    too_many = deployment.post(prompt="a", n=129)
    assert (too_many.status_code, too_many.json()["error"]["param"]) == (400, "n")
    body = f'{{"model": "{deployment.model}", "text": "a", "return_logprob": {"1" * 5000}}}'
    assert deployment.fleet.http.post("/generate", content=body).status_code == 400


@every_dialect
def test_a_message_is_prefilled_remotely(deployment, dialect):
    deployment.start(dialect)
    reply = deployment.post("/v1/messages", messages=[{"role": "user", "content": "ab"}], max_tokens=3)
    assert reply.json()["content"] == [{"type": "text", "text": expected_text("ab", 3)}]
    assert [seen.transferred for seen in deployment.decodes[0].requests] == [True]


def test_a_lightllm_master_is_an_ordinary_upstream(deployment):
    master = deployment.add(LightllmMaster(), role="any")
    assert deployment.ready().complete(stream=True, prompt="a", max_tokens=3)[0] == [expected_text("a", 3)]
    assert deployment.worker(master)["engine"] == "lightllm"
    master.faults.append(417)  # its internal error
    assert outcomes(deployment, deployment.post(prompt="a")) == [("any", "failed")]
