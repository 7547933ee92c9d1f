"""Requests for images and videos, as JSON and as forms."""

import httpx
import pytest

from frontends.api.errors import ApiError
from frontends.api.registry import IMAGE_EDITS, IMAGE_GENERATIONS, VIDEOS
from frontends.generation.tasks.render_request import read_render_request
from frontends.proxy.request import ProxyRequest


def read(endpoint, **content):
    sent = httpx.Request("POST", "http://fleet", **content)
    headers = b"content-type: %b\r\n" % sent.headers["content-type"].encode()
    return read_render_request(ProxyRequest(1, endpoint, endpoint.route, b"POST", b"", b"", headers, sent.read()))


def test_a_form_and_json_mean_the_same():
    fields = {"prompt": "é\r\n--", "seed": 5, "size": "64x32", "seconds": "4", "fps": 8, "guidance_scale": 0.5}
    from_json = read(VIDEOS, json=fields | {"num_frames": None, "unknown": [1]})
    assert (from_json.prompt, from_json.size, from_json.seconds, from_json.guidance_scale) == (
        "é\r\n--",
        (64, 32),
        4,
        0.5,
    )
    assert read(VIDEOS, files={name: (None, str(value)) for name, value in fields.items()}) == from_json


def test_a_seed_that_is_left_out_is_random():
    assert len({read(IMAGE_GENERATIONS, json={"prompt": "a", "seed": seed}).seed for seed in (None, None, -1, -1)}) == 4


@pytest.mark.parametrize(
    ("endpoint", "fields", "param"),
    [
        (IMAGE_GENERATIONS, {"prompt": None}, "prompt"),
        (IMAGE_GENERATIONS, {"prompt": "a" * 32_001}, "prompt"),
        (IMAGE_GENERATIONS, {"n": 11}, "n"),
        (IMAGE_GENERATIONS, {"size": "big"}, "size"),
        (IMAGE_GENERATIONS, {"size": "auto\n"}, "size"),
        (IMAGE_GENERATIONS, {"size": "0x64"}, "size"),
        (IMAGE_GENERATIONS, {"size": "65x64"}, "size"),
        (IMAGE_GENERATIONS, {"size": "8192x64"}, "size"),
        (IMAGE_GENERATIONS, {"guidance_scale": "nan"}, "guidance_scale"),
        (IMAGE_GENERATIONS, {"output_format": "svg"}, "output_format"),
        (IMAGE_GENERATIONS, {"response_format": "url"}, "response_format"),
        (IMAGE_GENERATIONS, {"background": "transparent"}, "background"),
        (IMAGE_GENERATIONS, {"stream": True}, "stream"),
        (IMAGE_EDITS, {"images": [{"file_id": "a"}]}, "image"),
        (VIDEOS, {"seconds": "long"}, "seconds"),
        (VIDEOS, {"input_reference": {"image_url": "a"}}, "input_reference"),
    ],
)
def test_a_bad_parameter_is_named(endpoint, fields, param):
    with pytest.raises(ApiError) as error:
        read(endpoint, json={"prompt": "a", **fields})
    assert (error.value.status, error.value.param) == (400, param)


@pytest.mark.parametrize(
    ("endpoint", "files", "cause"),
    [
        (IMAGE_EDITS, {"image": bytes(2**25)}, "a form of up to"),
        (IMAGE_EDITS, {"image": b"a", "mask": b""}, "`mask` is empty"),
        (IMAGE_GENERATIONS, {"image": b"a"}, "take files only on /v1/images/edits"),
        (VIDEOS, {"input_reference[file_id]": (None, "a")}, "only as the file"),
    ],
    ids=["too large", "empty", "wrong route", "not a file"],
)
def test_a_bad_form_is_refused(endpoint, files, cause):
    with pytest.raises(ApiError, match=cause):
        read(endpoint, data={"prompt": "a"}, files=files)
