"""Amounts of memory, written with a unit."""

import re

# As in systemd and Docker, a bare prefix is binary.
_UNITS = {
    unit: base**power
    for power, prefix in enumerate("kmgt", 1)
    for unit, base in ((prefix, 1024), (f"{prefix}i", 1024), (f"{prefix}ib", 1024), (f"{prefix}b", 1000))
}
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*([a-z]*)")
# A smaller number with no unit is surely not meant as bytes.
_LEAST_BARE_BYTES = 2**20


def parse_size(text: str) -> int | None:
    """The bytes in a text such as `8GiB`, `1.5 GB` or `512M`. None if it is no size."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match or (match[2] and match[2] not in _UNITS):
        return None
    size = round(float(match[1]) * _UNITS.get(match[2], 1))
    return size if (1 if match[2] else _LEAST_BARE_BYTES) <= size < 2**62 else None


def size_text(size: int) -> str:
    unit, scale = ("GiB", 2**30) if size >= 2**30 else ("MiB", 2**20)
    return f"{size / scale:.4g}{unit}"
