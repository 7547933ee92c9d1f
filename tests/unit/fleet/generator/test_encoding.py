"""Embeddings and reranking from a request's JSON to its reply, on a tiny encoder, a step at a time."""

import base64
import json
import random

import numpy as np
import pytest
from msgspec.structs import replace

from fleet.generator.errors import ModelError
from fleet.generator.task_engine import Refusal
from fleet.generator.tasks import encoding
from frontends.api.errors import ApiError
from ipc.generation.messages import End
from ipc.generation.tasks import task_of
from tests.support.encoder_rig import EncoderRig
from tests.support.task_engines import write_pipeline_index
from tests.support.tiny_encoder import CLS, MAX_TOKENS, SEP, WIDTH, write_tiny_encoder
from tests.support.tiny_model import WORDS, write_tiny_model


def text(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


@pytest.fixture
def rig(tmp_path):
    return EncoderRig(write_tiny_encoder(tmp_path / "embedder"), step_tokens=100)


@pytest.fixture
def reranker(tmp_path):
    return EncoderRig(write_tiny_encoder(tmp_path / "reranker", reranker=True))


def test_the_files_say_what_a_model_does(tmp_path):
    assert task_of(write_tiny_model(tmp_path / "chat")) == task_of(tmp_path / "nothing") == "generate"
    assert [task_of(write_pipeline_index(tmp_path / task, task)) for task in ("image", "video")] == ["image", "video"]
    assert task_of(write_tiny_encoder(tmp_path / "reranker", reranker=True)) == "rerank"
    assert task_of(write_tiny_encoder(tmp_path / "decoder", model_type="qwen3")) == "embed"
    assert task_of(write_tiny_encoder(tmp_path / "bare", reranker=True, architectures=["BertModel"])) == "embed"


def test_an_embedding_does_not_depend_on_what_shares_its_batch(tmp_path):
    rig = EncoderRig(write_tiny_encoder(tmp_path), step_tokens=4096)
    texts = [text(words, seed) for seed, words in enumerate([1, 62, 0, 30, *[2] * 20])]
    replies = [rig.send(rig.prepare(input=each)) for each in texts]
    assert (rig.step(), rig.runner.idle) == (len(texts), True)
    together = [rig.finish(reply)["data"][0]["embedding"] for reply in replies]
    np.testing.assert_allclose(together, [rig.embed(each)[0] for each in texts], atol=1e-5)
    assert not np.allclose(together[0], together[1], atol=1e-2)


def test_a_short_request_does_not_wait_for_a_long_one_unless_that_has_priority(rig):
    long = rig.send(rig.prepare(input=[text(8)] * 100))
    assert rig.step() == 10
    short = rig.send(rig.prepare(input=text(8)))
    rig.step()
    assert (short.ended, long.ended) == (True, False)
    short = rig.send(replace(rig.prepare(input=text(8)), priority=1))
    while not long.ended:
        assert not short.ended
        rig.step()
    assert rig.finish(short)


def test_a_request_with_no_credit_waits_and_a_cancelled_one_is_dropped(rig):
    held, cancelled = (rig.send(rig.prepare(input=["fox"] * 3)) for _ in range(2))
    rig.streams[0].writable = False
    cancelled.attempt.cancel()
    assert rig.step() == 0
    rig.streams[0].writable = True
    assert (rig.step(), held.ended, rig.runner.idle) == (3, True, True)


def test_another_attempt_asks_only_for_the_results_that_are_missing(rig):
    texts = [text(8, seed) for seed in range(15)]
    request = rig.prepare(input=texts)
    first = rig.send(request)
    assert rig.step() == 10
    first.attempt.cancel()
    second = rig.send(request)
    assert rig.step() == 5
    np.testing.assert_allclose([each["embedding"] for each in rig.finish(second)["data"]], rig.embed(texts), atol=1e-5)


def test_a_full_queue_answers_as_busy_until_it_has_room(rig, monkeypatch):
    monkeypatch.setattr(encoding, "_MAX_QUEUED_TOKENS", 50)
    first = rig.send(rig.prepare(input="fox"))
    with pytest.raises(Refusal) as refusal:
        rig.send(rig.prepare(input="fox"))
    assert refusal.value.end is End.BUSY
    assert rig.finish(first) and rig.embed("fox")


def test_each_form_of_input_and_output(rig):
    reply = rig.ask(input=["the fox", "a"])
    assert reply["usage"] == {"prompt_tokens": 7, "total_tokens": 7}
    assert [(each["object"], each["index"]) for each in reply["data"]] == [("embedding", 0), ("embedding", 1)]
    (expected,) = rig.embed("the fox")
    tokens = [CLS, *rig.model.tokenize("the fox")[0], SEP]
    assert rig.embed(tokens) == rig.embed([tokens]) == [expected]
    (packed,) = rig.embed("the fox", encoding_format="base64")
    assert np.frombuffer(base64.b64decode(packed), "<f4").tolist() == expected
    np.testing.assert_allclose(rig.embed("the fox", dimensions=4)[0], expected[:4] / np.linalg.norm(expected[:4]), 1e-5)


@pytest.mark.parametrize("extra_words", [1, 10**6])
def test_a_text_that_is_too_long_is_refused_unless_the_request_truncates(rig, extra_words):
    fitting = text(MAX_TOKENS - 2)
    too_long = fitting + " fox" * extra_words
    with pytest.raises(ApiError, match=rf"`input\[1\]` .* the model takes {MAX_TOKENS}") as error:
        rig.prepare(input=[fitting, too_long])
    assert (error.value.status, error.value.code) == (400, "context_length_exceeded")
    assert rig.embed(too_long, truncate=True) == rig.embed(too_long, truncate_prompt_tokens=-1) == rig.embed(fitting)
    assert rig.embed(too_long, truncate_prompt_tokens=5) == rig.embed(text(3))


def test_a_long_text_of_few_tokens_fits(rig):
    assert rig.embed("the" + " " * 50_000 + "fox") == rig.embed("the fox")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a", 5]}, "input"),
        ({"input": [-1]}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": [[0] * 2**20] * 2}, "input"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ({"input": "a", "truncate_prompt_tokens": MAX_TOKENS + 1}, "truncate_prompt_tokens"),
        ({"input": "a", "truncation_side": "left"}, "truncation_side"),
        ({"input": "a", "prompt_name": "query"}, "prompt_name"),
    ],
)
def test_a_bad_parameter_is_named(rig, body, param):
    with pytest.raises(ApiError) as error:
        rig.prepare(**body)
    assert (error.value.status, error.value.param) == (400, param)


@pytest.mark.parametrize(
    ("body", "cause"),
    [({"input": [10**6]}, "vocabulary"), ({"input": [[]]}, "0 tokens"), ({"input": "a", "dimensions": 33}, f"{WIDTH}")],
)
def test_the_generator_refuses_what_only_it_can_check(rig, body, cause):
    with pytest.raises(Refusal, match=cause):
        rig.ask(**body)
    assert rig.runner.idle


def test_documents_come_back_best_first(reranker):
    documents = [text(5, seed) for seed in range(6)]
    scores = reranker.scores("the fox", documents)
    assert len(set(scores)) == 6 and all(0 < score < 1 for score in scores)
    best = sorted(range(6), key=lambda index: -scores[index])[:2]
    reply = reranker.ask(query="the fox", documents=[{"text": each} for each in documents], top_n=2)
    assert reply["results"] == [
        {"index": index, "relevance_score": scores[index], "document": {"text": documents[index]}} for index in best
    ]
    assert reply["usage"]["total_tokens"] == 6 * 10
    assert "document" not in reranker.ask(query="a", documents=["b"], return_documents=False)["results"][0]


def test_a_pair_that_is_too_long_is_refused_unless_the_request_truncates(reranker):
    with pytest.raises(ApiError, match=r"`documents\[1\]` with the query has 65 tokens"):
        reranker.prepare(query=text(2), documents=[text(59), text(60)])
    assert reranker.scores(text(2), [text(60)], truncate=True) == reranker.scores(text(2), [text(59)])
    assert reranker.scores(text(2), [text(9000)], max_tokens_per_doc=7) == reranker.scores(text(2), [text(7)])


@pytest.mark.parametrize(
    ("options", "engine", "cause"),
    [
        ({"model_type": "deberta-v2"}, "onnx", "the model type 'deberta-v2'.*--engine transformers"),
        ({"position_embedding_type": "relative_key"}, "onnx", "kind of attention"),
        ({"reranker": True, "id2label": {"0": "no", "1": "yes"}}, "onnx", "classifier with 2 labels"),
        ({}, "sim", "the sim engine cannot run this model"),
        ({}, "json:JSONDecoder", "not an engine for the task 'embed'"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(tmp_path, options, engine, cause):
    with pytest.raises(ModelError, match=cause):
        EncoderRig(write_tiny_encoder(tmp_path, **options), engine)


def test_an_unknown_module_is_refused(tmp_path):
    modules = write_tiny_encoder(tmp_path) / "modules.json"
    modules.write_text(json.dumps([*json.loads(modules.read_text()), {"type": "their.Code", "path": "3_Code"}]))
    with pytest.raises(ModelError, match="the module 'Code'"):
        EncoderRig(tmp_path)
