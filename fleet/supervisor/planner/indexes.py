"""Numbers this machine's generators, so that each can take a device of its own."""

from collections.abc import Sequence
from itertools import count


def assign_indexes(names: Sequence[str], indexes: dict[str, int]) -> None:
    """Updates `indexes`. A generator keeps its number, as scaling does not restart it. A new one fills a gap."""
    for name in indexes.keys() - set(names):
        del indexes[name]
    for name in names:
        if name not in indexes:
            indexes[name] = next(index for index in count() if index not in indexes.values())
