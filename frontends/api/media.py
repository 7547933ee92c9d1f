"""Finds images, audio, video and PDFs in a request's JSON, and estimates what they cost a model.

Searching every byte would slow every request. So inline media is found by a look at one spot in each 8 KB, which
finds all base64 that is longer than that. Shorter base64 counts as text, and so as two images at most.
"""

import re

from xxhash import xxh3_64_hexdigest

from ipc.routing_key import BYTES_PER_TOKEN

PROBE_BYTES = 8192
_BASE64_RUN = rb"[A-Za-z0-9+/\\]{48}"
# It matches up to the first probe that hits base64. A counted repeat of any byte skips, and reads nothing.
find_base64 = re.compile(rb"(?:.{%d})+?(?=%b)" % (PROBE_BYTES - 128, _BASE64_RUN), re.DOTALL).match

_DATA_URL = re.compile(rb'(?<!"text)(?<!"content)"\s*:\s*"data:[\w.+/\\;=-]*;base64,')
_DATA_FIELD = re.compile(rb'data"\s*:\s*"' + _BASE64_RUN)
_LINK = re.compile(rb'"url"\s*:\s*"\w+://')
_KIND = re.compile(rb"image|audio|video|pdf")
# How far from the media its type is named, by a data URL, a `media_type` or the part's own fields.
_NEARBY_BYTES = 96
_LINK_SEARCH_BYTES = 2**14

# Models take from 256 to a few thousand tokens for an image, and sample a fixed number of a video's frames.
_TOKENS = {b"image": 1024, b"audio": 750, b"video": 8192, b"pdf": 4096}
# 25 tokens for a second of speech, which is about 25 KB of base64; 1,500 for a page of about 60 KB.
_BYTES_PER_TOKEN = {b"audio": 1000, b"pdf": 40}


def with_stand_ins(text: bytes) -> bytes:
    """Replaces each piece of inline media by a digest of it, repeated to the length of text that costs as much."""
    pieces: list[bytes] = []
    copied = searched = 0
    while probe := find_base64(text, searched):
        start = text.rfind(b'"', searched, probe.end()) + 1
        end = text.find(b'"', probe.end())
        if end < 0:
            break
        searched = end
        if start and end - start > PROBE_BYTES and (kind := _inline_kind(text, start, end)):
            digest = xxh3_64_hexdigest(memoryview(text)[start:end]).encode()
            length = min(end - start, _cost(kind, end - start) * BYTES_PER_TOKEN)
            pieces += (text[copied:start], digest * (length // len(digest) + 1))
            copied = end
    return b"".join((*pieces, text[copied:])) if pieces else text


def linked_tokens(text: bytes) -> int:
    """The cost of the media that the end of the text gives by URL."""
    links = _LINK.finditer(text, max(0, len(text) - _LINK_SEARCH_BYTES))
    return sum(_cost(kind) for link in links if (kind := _kind_before(text, link.start())))


def _cost(kind: bytes, base64_bytes: int = 0) -> int:
    if base64_bytes and kind in _BYTES_PER_TOKEN:
        return base64_bytes // _BYTES_PER_TOKEN[kind]
    return _TOKENS[kind]


def _inline_kind(text: bytes, start: int, end: int) -> bytes | None:
    """None for a string that a model would read as text."""
    window = (max(0, start - 16), start + _NEARBY_BYTES)
    if url := _DATA_URL.search(text, *window):
        return _kind_before(text, url.end())
    if not _DATA_FIELD.search(text, *window):
        return None
    after = _KIND.search(text, end, end + _NEARBY_BYTES)
    return _kind_before(text, start) or (after[0] if after else None)


def _kind_before(text: bytes, position: int) -> bytes | None:
    kinds: list[bytes] = _KIND.findall(text, max(0, position - _NEARBY_BYTES), position)
    return kinds[-1] if kinds else None
