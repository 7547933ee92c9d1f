"""Reads the images that clients upload, and encodes what pipelines make."""

import io
from typing import Any

import av
from PIL import Image, ImageOps

from fleet.generator.task_engine import Refusal
from ipc.generation.tasks import MAX_SIDE

# Pillow has dozens of other decoders, and some of them start programs.
_UPLOAD_FORMATS = ("PNG", "JPEG", "WEBP")
_MIN_SIDE = 16


def open_upload(file: bytes, name: str) -> Any:
    """Reads only the header. `name` is the parameter, for the `Refusal`."""
    try:
        image = Image.open(io.BytesIO(file), formats=_UPLOAD_FORMATS)
    except Exception:  # Pillow's parsers raise errors of any kind on a damaged file.
        raise Refusal(f"`{name}` must be a PNG, JPEG or WebP file of up to {MAX_SIDE} pixels a side.") from None
    if min(image.size) < _MIN_SIDE or max(image.size) > MAX_SIDE:
        raise Refusal(f"`{name}` is {image.width}x{image.height}; a side must be from {_MIN_SIDE} to {MAX_SIDE}.")
    return image


def read_image(file: bytes, name: str) -> Any:
    return _decode(file, name).convert("RGB")


def read_mask(file: bytes) -> Any:
    """White where the image is to be painted: where the file is transparent, or else where it is white."""
    mask = _decode(file, "mask")
    if mask.has_transparency_data:
        alpha = mask.convert("RGBA").getchannel("A")
        if alpha.getextrema() != (255, 255):
            return ImageOps.invert(alpha)
    return mask.convert("L")


def encode_image(image: Any, file_format: str, quality: int) -> bytes:
    file = io.BytesIO()
    image.convert("RGB").save(file, file_format, quality=quality)
    return file.getvalue()


def encode_video(frames: list[Any], fps: int) -> bytes:
    """H.264 in MP4, in the pixel format that browsers play."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={"crf": "18"})
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return file.getvalue()


def _decode(file: bytes, name: str) -> Any:
    image = open_upload(file, name)
    try:
        image = ImageOps.exif_transpose(image)
    except Exception:
        raise Refusal(f"`{name}` is damaged or cut short.") from None
    # Pillow would clip 16-bit grey to 8 bits, rather than scale it.
    return image.point(lambda level: level / 257).convert("L") if image.mode.startswith("I") else image
