"""Reads a request for images or a video, which is JSON or a multipart form."""

import secrets
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from frontends.api import multipart
from frontends.api.errors import ApiError, unreadable_body
from frontends.api.registry import IMAGE_EDITS, VIDEOS
from frontends.generation.fields import invalid
from frontends.http import json_body
from frontends.http.headers import value_in
from frontends.proxy.request import ProxyRequest
from ipc.generation.tasks import MAX_FRAMES, MAX_SIDE, SIZE_STEP, RenderRequest

_MAX_UPLOAD_BYTES = 32 * 2**20  # with room to spare in a message to the generator
_MAX_IMAGES = 16
_FILE_FIELDS = {b"image": "image", b"image[]": "image", b"mask": "mask", b"input_reference": "input_reference"}

_Text = Annotated[str, Meta(max_length=32_000)]


class _Fields(Struct, kw_only=True):
    """Null is the same as leaving a field out."""

    prompt: _Text
    negative_prompt: _Text | None = None
    size: Annotated[str, Meta(pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})\Z")] | None = None
    seed: Annotated[int, Meta(ge=-1, le=2**63 - 1)] | None = None
    num_inference_steps: Annotated[int, Meta(ge=1, le=500)] | None = None
    guidance_scale: Annotated[float, Meta(ge=0, le=100)] | None = None
    strength: Annotated[float, Meta(gt=0, le=1)] | None = None
    stream: bool | None = None


class _ImageFields(_Fields, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=10)] | None = None
    output_format: Literal["png", "jpeg", "webp"] | None = None
    output_compression: Annotated[int, Meta(ge=0, le=100)] | None = None
    response_format: Literal["b64_json", "url"] | None = None
    background: str | None = None


class _VideoFields(_Fields, kw_only=True):
    seconds: Annotated[float, Meta(gt=0, le=MAX_FRAMES)] | None = None
    num_frames: Annotated[int, Meta(ge=1, le=MAX_FRAMES)] | None = None
    fps: Annotated[int, Meta(ge=1, le=120)] | None = None
    input_reference: Raw = Raw(b"null")


Fields = TypeVar("Fields", bound=_Fields)
_Files = dict[str, list[bytes]]


def read_render_request(request: ProxyRequest) -> RenderRequest:
    """Raises `ApiError`."""
    return _video_request(request) if request.endpoint is VIDEOS else _image_request(request)


def _image_request(request: ProxyRequest) -> RenderRequest:
    fields, files = _read(request, _ImageFields)
    if fields.response_format == "url":
        raise _unsupported("response_format", "give images only as `b64_json`")
    if fields.background == "transparent":
        raise _unsupported("background", "make only opaque images")
    render = _common(fields, fields.output_format or "png")
    render.count = fields.n or 1
    if fields.output_compression is not None:
        render.quality = fields.output_compression
    if request.endpoint is IMAGE_EDITS:
        render.images = files.get("image", [])
        render.mask = files["mask"][0] if "mask" in files else None
        if not 1 <= len(render.images) <= _MAX_IMAGES:
            raise invalid("image", f"`image` must be 1 to {_MAX_IMAGES} files in a multipart form.")
    elif files:
        raise _unsupported(next(iter(files)), f"take files only on {IMAGE_EDITS.route}")
    return render


def _video_request(request: ProxyRequest) -> RenderRequest:
    fields, files = _read(request, _VideoFields)
    if bytes(fields.input_reference) != b"null" or set(files) - {"input_reference"}:
        raise _unsupported("input_reference", "take an image only as the file `input_reference` of a multipart form")
    render = _common(fields, "mp4")
    render.seconds = fields.seconds
    render.frames = fields.num_frames
    render.fps = fields.fps
    render.images = files.get("input_reference", [])[:1]
    return render


def _common(fields: _Fields, file_format: Literal["png", "jpeg", "webp", "mp4"]) -> RenderRequest:
    if fields.stream:
        raise _unsupported("stream", "do not stream images or videos")
    return RenderRequest(
        prompt=fields.prompt,
        seed=secrets.randbits(32) if fields.seed is None or fields.seed == -1 else fields.seed,
        format=file_format,
        negative_prompt=fields.negative_prompt or None,
        size=_read_size(fields.size),
        steps=fields.num_inference_steps,
        guidance_scale=fields.guidance_scale,
        strength=fields.strength,
    )


def _read_size(size: str | None) -> tuple[int, int] | None:
    if size is None or "x" not in size:
        return None
    width, height = map(int, size.split("x"))
    if not all(0 < side <= MAX_SIDE and side % SIZE_STEP == 0 for side in (width, height)):
        raise invalid("size", f"Each side of `size` must be a multiple of {SIZE_STEP}, up to {MAX_SIDE}.")
    return width, height


def _read(request: ProxyRequest, kind: type[Fields]) -> tuple[Fields, _Files]:
    """Numbers may be given as text, as a form must give them."""
    body = request.body
    content_type = value_in(request.headers, b"content-type")
    files: _Files = {}
    if multipart.is_form(content_type):
        body, files = _split_form(body, content_type)
    try:
        return json_body.decode(msgspec.json.Decoder(kind, strict=False), body), files
    except (ValueError, RecursionError) as error:
        if "missing required field `prompt`" in str(error):
            raise invalid("prompt", "`prompt` is required.", "missing_required_parameter") from None
        raise unreadable_body(error, body, "invalid_value") from None


def _split_form(body: bytes, content_type: bytes) -> tuple[bytes, _Files]:
    """The text fields as a JSON object, and the files."""
    if len(body) > _MAX_UPLOAD_BYTES:
        raise ApiError(413, f"Generators take a form of up to {_MAX_UPLOAD_BYTES} bytes.", code="too_large")
    texts = {}
    files: _Files = {}
    for name, span in multipart.parts(body, content_type):
        if name in _FILE_FIELDS:
            if span.start == span.stop:
                raise invalid(_FILE_FIELDS[name], f"The file `{_FILE_FIELDS[name]}` is empty.")
            files.setdefault(_FILE_FIELDS[name], []).append(body[span])
        else:
            # A form writes the members of an object as `name[member]`.
            texts[name.partition(b"[")[0].decode(errors="replace")] = body[span].decode(errors="replace")
    return msgspec.json.encode(texts), files


def _unsupported(param: str, limit: str) -> ApiError:
    return invalid(param, f"Generators {limit}.", "unsupported_value")
