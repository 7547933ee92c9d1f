"""Prometheus's text format.

prometheus_client makes an object of each sample and escapes its labels anew. With 100 models that takes a fifth of
a second, and the collector's pauses hold up selections. Here a series' labels are written once, and a line is a string.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate

from prometheus_client.utils import floatToGoString

from ipc.metrics import Kind

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_number = lru_cache(maxsize=4096)(floatToGoString)


class Family:
    """One metric's lines. Labels are written in alphabetical order."""

    def __init__(self, kind: Kind, name: str, help: str, labels: Sequence[str] = ()) -> None:
        self._name = name
        self._labels = labels
        self._lines = [f"# HELP {name} {help}\n# TYPE {name} {kind}\n"]

    def add(self, labels: Sequence[str], value: float) -> None:
        self._lines.append(f"{self._name}{_braced(self._pairs(labels))} {_number(value)}\n")

    def add_histogram(self, labels: Sequence[str], bounds: Sequence[float], values: Sequence[float]) -> None:
        """`values` are laid out as `Metric.width` says."""
        pairs = self._pairs(labels)
        rest = "".join(f",{pair}" for pair in pairs)
        counts = list(accumulate(values[:-1]))
        self._lines += [
            f'{self._name}_bucket{{le="{_number(bound)}"{rest}}} {_number(count)}\n'
            for bound, count in zip((*bounds, float("inf")), counts, strict=True)
        ]
        self._lines.append(f"{self._name}_count{_braced(pairs)} {_number(counts[-1])}\n")
        self._lines.append(f"{self._name}_sum{_braced(pairs)} {_number(values[-1])}\n")

    def encode(self) -> bytes:
        return "".join(self._lines).encode()

    def _pairs(self, values: Sequence[str]) -> list[str]:
        return [f'{name}="{_escaped(value)}"' for name, value in sorted(zip(self._labels, values, strict=True))]


def gauge(name: str, help: str, value: float) -> Family:
    family = Family("gauge", name, help)
    family.add((), value)
    return family


def encode(families: Iterable[Family]) -> bytes:
    return b"".join(family.encode() for family in families)


def _braced(pairs: list[str]) -> str:
    return f"{{{','.join(pairs)}}}" if pairs else ""


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
