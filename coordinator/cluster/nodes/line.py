"""The line of coordinators in etcd, and whom a node should follow. No I/O."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from coordinator.cluster.etcd.client import KeyValue
from ipc.addresses import Endpoint


class Place(Struct, frozen=True):
    """The value of `/fleet/<cluster>/coordinators/<node>`."""

    node: int
    url: Annotated[str, Meta(pattern=r"\Ahttps://[^/]+\Z")]
    life: str = ""


def read_line(entries: Iterable[KeyValue]) -> list[Place]:
    line = []
    for entry in sorted(entries, key=lambda entry: entry.create_revision):
        try:
            place = msgspec.json.decode(entry.value, type=Place)
            Endpoint.of(place.url)
        except (ValueError, RecursionError):
            continue
        line.append(place)
    return line


def ahead_of(node: int, line: Sequence[Place]) -> list[Place]:
    """A node that is not in the line comes after all who are."""
    position = next((index for index, place in enumerate(line) if place.node == node), len(line))
    return list(line[:position])


def better_than(following: Place | None, ahead: Sequence[Place]) -> Sequence[Place]:
    return ahead[: ahead.index(following)] if following in ahead else ahead
