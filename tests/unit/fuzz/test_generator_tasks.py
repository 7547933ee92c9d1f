"""Damaged requests for embeddings, ranks, images and videos."""

import msgspec
import pytest

from fleet.generator.task_engine import Refusal
from frontends.api.errors import ApiError
from frontends.api.registry import IMAGE_EDITS, IMAGE_GENERATIONS, VIDEOS
from frontends.generation.tasks.render_request import read_render_request
from frontends.http.messages import JSON_HEADERS
from frontends.proxy.request import ProxyRequest
from ipc.generation.tasks import MAX_SIDE
from tests.support.encoder_rig import EncoderRig
from tests.support.fuzzing import bad_json, damaged, fuzz, mutated, odd_value
from tests.support.tiny_encoder import write_tiny_encoder
from tests.unit.fuzz.test_http import FORM_HEADERS, form_of
from tests.unit.fuzz.test_translators import assert_is_clear

EMBEDDINGS = {"input": ["fox", "old dogs"], "encoding_format": "float", "dimensions": 8, "truncate_prompt_tokens": 9}
RERANK = {"query": "fox", "documents": ["a", {"text": "b"}], "top_n": 1, "max_tokens_per_doc": 9}
RENDER = {"prompt": "a", "size": "64x32", "seed": 1, "n": 1, "guidance_scale": 0.5, "num_inference_steps": 2}
VIDEO = {"seconds": "4", "fps": 8}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    return [EncoderRig(write_tiny_encoder(tmp_path_factory.mktemp("model"), reranker=bool(kind))) for kind in (0, 1)]


def odd_text_or_value(rng):
    return rng.choice(("\ud83d", "a" * 3000, float("nan"), [[5, 6]], [-1], *(odd_value(rng) for _ in range(9))))


@fuzz
def test_a_damaged_request_to_an_encoder_is_refused_with_a_reason_or_answered(encoders, rng):
    rig, sample, results = rng.choice([(encoders[0], EMBEDDINGS, "data"), (encoders[1], RERANK, "results")])
    fields = mutated(rng, sample, odd_text_or_value)
    try:
        request = rig.prepare(**(fields if isinstance(fields, dict) else {}))
    except ApiError as error:
        assert_is_clear(error, (400,))
        return
    try:
        reply = rig.send(request)
    except Refusal as refusal:  # A generator's loop makes this a 400.
        assert str(refusal)
    else:
        assert rig.finish(reply)[results]


@fuzz
def test_a_damaged_request_to_a_renderer_is_refused_with_a_reason_or_fits_a_message(rng):
    endpoint = rng.choice((IMAGE_GENERATIONS, IMAGE_EDITS, VIDEOS))
    sample = RENDER | VIDEO if endpoint is VIDEOS else RENDER
    headers = JSON_HEADERS
    body = bad_json(rng, sample)
    if endpoint is IMAGE_EDITS or rng.random() < 0.3:
        headers = FORM_HEADERS
        fields = {name.encode(): str(value).encode() for name, value in sample.items()}
        fields[rng.choice(list(fields))] = rng.choice((b"nan", b"inf", b"9" * 5000, b"\xff", "²x²".encode(), b"1", b""))
        body = form_of(fields | ({b"image": b"PNG"} if endpoint is IMAGE_EDITS else {}))
        body = damaged(rng, body) if rng.random() < 0.3 else body
    try:
        request = read_render_request(ProxyRequest(1, endpoint, endpoint.route, b"POST", b"", b"", headers, body))
    except ApiError as error:
        assert_is_clear(error, (400,))
    else:
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=type(request)) == request
        assert all(0 < side <= MAX_SIDE for side in request.size or ())
