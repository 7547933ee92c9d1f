"""Divides the count that a model needs among the groups that can run it, on this node and on others.

Every node works out the same order of the groups. Earlier groups start replicas first, and later ones stop them first.
"""

from collections.abc import Sequence

from ipc.replicas import GroupStatus


def own_count(own: GroupStatus, peers: Sequence[GroupStatus], outside: int, rise_to: int, fall_to: int) -> int:
    """`outside` counts the model's healthy servers that are in no group."""
    starts_earlier = [peer for peer in peers if _start_order(peer) < _start_order(own)]
    elsewhere = sum(peer.replicas for peer in peers if peer.state != "failed")
    at_least = rise_to - outside - elsewhere - sum(peer.spare for peer in starts_earlier)
    kept_elsewhere = sum(
        min(peer.ready, peer.replicas if (peer.node, peer.name) < (own.node, own.name) else peer.min_replicas)
        for peer in peers
    )
    at_most = fall_to - outside - kept_elsewhere
    return max(at_least, min(own.replicas, at_most))


def _start_order(group: GroupStatus) -> tuple[bool, int, str]:
    """A group that need stop no other model goes first."""
    return not group.has_room, group.node, group.name
