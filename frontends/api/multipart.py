"""Finds the fields of a multipart form in place, so that the body can be relayed byte for byte."""

import re
from collections.abc import Iterator

from frontends.api.errors import ApiError

_BOUNDARY = re.compile(rb';\s*boundary=(?:"([^"]+)"|([^\s;]+))', re.IGNORECASE)
_NAME = re.compile(rb'^content-disposition:[^\r\n]*?;\s*name=(?:"([^"]*)"|([^\s;]+))', re.IGNORECASE | re.MULTILINE)
_MAX_PARTS = 1000
_MAX_PART_HEAD_BYTES = 8192


def is_form(content_type: bytes) -> bool:
    return content_type.lower().startswith(b"multipart/form-data")


def field_spans(body: bytes, content_type: bytes) -> dict[bytes, slice]:
    """Where each field's last value lies in `body`."""
    return dict(parts(body, content_type))


def parts(body: bytes, content_type: bytes) -> Iterator[tuple[bytes, slice]]:
    """Each part's name, and where its value lies in `body`."""
    delimiter = _delimiter(content_type)
    start = body.find(delimiter[2:]) - 2
    for _ in range(_MAX_PARTS):
        head = start + len(delimiter)
        if start >= -2 and body[head : head + 2] == b"--":
            return
        end = body.find(delimiter, head)
        head_end = body.find(b"\r\n\r\n", head, min(end + 2, head + _MAX_PART_HEAD_BYTES))
        if start < -2 or head_end < 0 or end < 0:
            raise ApiError(400, "The multipart body is cut short or does not use its boundary.")
        if name := _NAME.search(body[head:head_end]):
            yield name[1] or name[2] or b"", slice(min(head_end + 4, end), end)
        start = end
    raise ApiError(400, f"The multipart body has more than {_MAX_PARTS} parts.")


def with_field(body: bytes, content_type: bytes, name: bytes, value: bytes) -> bytes:
    """The form with that value in the field, which becomes the first if the form lacks it."""
    if span := field_spans(body, content_type).get(name):
        # A part may lack a value altogether, and then its head's blank line shares a line end with the delimiter.
        blank_line = b"" if body.endswith(b"\r\n\r\n", 0, span.start) else b"\r\n"
        return body[: span.start] + blank_line + value + body[span.stop :]
    opening = _delimiter(content_type)[2:]
    part = b'%b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n' % (opening, name, value)
    return part + body[body.find(opening) :]


def _delimiter(content_type: bytes) -> bytes:
    boundary = _BOUNDARY.search(content_type)
    if not boundary:
        raise ApiError(400, "The multipart content type names no boundary.")
    return b"\r\n--" + (boundary[1] or boundary[2])
