"""The tasks other than generating text: which one a model does, and the messages of each.

A request is the `payload` of a `Submit`, and each piece of its result is the `data` of a `Delta`.
"""

import json
import re
from pathlib import Path
from typing import Any, Final, Literal

import msgspec
from msgspec import Struct

from ipc.generation.messages import GENERATE, Sampling, Submit
from ipc.generation.shared_file import SharedFile

EMBED: Final = "embed"
RERANK: Final = "rerank"
IMAGE: Final = "image"
VIDEO: Final = "video"

# The files that list the parts of a diffusers pipeline, and of a sentence-transformers model.
PIPELINE_INDEX = "model_index.json"
MODULES = "modules.json"

# The bounds of an image or a video. Each side is a multiple of the step.
MAX_SIDE = 4096
SIZE_STEP = 8
MAX_FRAMES = 1024

_ENCODER_TYPES = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")
_VIDEO_CLASS = re.compile(r"Video|3D|Motion|Temporal")


def task_of(directory: Path) -> str:
    """What the model in this folder does. A file that cannot be read is left for the model's loader to report."""
    if (directory / PIPELINE_INDEX).exists():
        index = _read_json(directory / PIPELINE_INDEX, dict)
        classes = [index.get(part) for part in ("_class_name", "transformer", "unet", "motion_adapter")]
        return VIDEO if _VIDEO_CLASS.search(str(classes)) else IMAGE
    if "Pooling" in str(_read_json(directory / MODULES, list)):
        return EMBED
    config = _read_json(directory / "config.json", dict)
    if "ForSequenceClassification" in str(config.get("architectures")):
        return RERANK
    return EMBED if config.get("model_type") in _ENCODER_TYPES else GENERATE


def _read_json(path: Path, kind: type) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return kind()
    return content if isinstance(content, kind) else kind()


def task_submit(task: str, request: Struct, request_id: int, priority: int) -> Submit:
    payload = msgspec.msgpack.encode(request)
    no_sampling = Sampling(max_tokens=0)
    return Submit(
        stream=0, request_id=request_id, prompt=[], sampling=no_sampling, priority=priority, task=task, payload=payload
    )


class _Message(Struct, array_like=True, gc=False):
    pass


class EncoderInput(_Message):
    """A text, or a query and a document, with the model's special tokens."""

    tokens: list[int]
    second_segment: int = 0  # how many of the last tokens have the token type 1


class EncodeRequest(_Message):
    """The request of `EMBED` and `RERANK`."""

    inputs: list[EncoderInput]
    dimensions: int | None = None  # the leading part of each embedding that is wanted


class Encoded(_Message):
    """The results of the next few inputs, in little-endian float32: each an embedding, or one score."""

    rows: list[bytes]


class RenderRequest(_Message, kw_only=True):
    """The request of `IMAGE` and `VIDEO`. None leaves a value to the pipeline."""

    prompt: str
    seed: int  # of the first image; each further one has the next
    format: Literal["png", "jpeg", "webp", "mp4"]
    count: int = 1
    quality: int = 100  # of JPEG and WebP
    negative_prompt: str | None = None
    size: tuple[int, int] | None = None  # width and height
    steps: int | None = None
    guidance_scale: float | None = None
    strength: float | None = None
    frames: int | None = None
    seconds: float | None = None
    fps: int | None = None
    images: list[bytes] = []  # files to start from
    mask: bytes | None = None
    is_local: bool = False  # The frontend is on the generator's machine.


class RenderProgress(_Message, tag=1):
    """Sent when a request is taken, after each step, and every second between."""

    started: bool
    percent: int


class Rendered(_Message, tag=2):
    """Describes the result, which is its files one after another.

    A local frontend opens `shared`, and then cancels the stream. Any other gets the bytes in `ResultBytes`.
    """

    file_sizes: list[int]
    size: tuple[int, int]
    seconds: float  # a video's length
    shared: SharedFile | None


class ResultBytes(_Message, tag=3):
    """The next part of the result."""

    data: bytes


RenderPiece = RenderProgress | Rendered | ResultBytes
