"""The order of the coordinators in etcd, and whom a node should follow. No I/O."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from coordinator.cluster.etcd.client import KeyValue
from ipc.addresses import Endpoint


class Peer(Struct, frozen=True):
    """The value of `/fleet/<cluster>/coordinators/<node>`."""

    node: int
    url: Annotated[str, Meta(pattern=r"\Ahttps://[^/]+\Z")]
    boot_id: str = field(default="", name="life")


def read_order(entries: Iterable[KeyValue]) -> list[Peer]:
    """The oldest key first. Malformed entries are skipped."""
    order = []
    for entry in sorted(entries, key=lambda entry: entry.create_revision):
        try:
            peer = msgspec.json.decode(entry.value, type=Peer)
            Endpoint.of(peer.url)
        except (ValueError, RecursionError):
            continue
        order.append(peer)
    return order


def ahead_of(node: int, order: Sequence[Peer]) -> list[Peer]:
    """A node that is not in the order comes after all who are."""
    position = next((index for index, peer in enumerate(order) if peer.node == node), len(order))
    return list(order[:position])


def better_than(following: Peer | None, ahead: Sequence[Peer]) -> Sequence[Peer]:
    """Those of `ahead` that come before the peer being followed."""
    return ahead[: ahead.index(following)] if following in ahead else ahead
