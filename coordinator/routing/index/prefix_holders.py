"""Names the workers of a large pool that may hold a prefix, so that a selection searches only their indexes."""

from msgspec import Struct

from coordinator.routing.index.recent_map import RecentMap

_REMEMBERED_BLOCKS = 2**15
_BLOCKS_CONSULTED = 2


class Holders(Struct, gc=False, array_like=True, frozen=True):
    """The ids of the latest workers to get a prefix. Not a tuple, thousands of which would slow garbage collection."""

    first: str
    second: str = ""
    third: str = ""


class PrefixHolders:
    """Remembers the holders of a prompt's first, second and every fourth block."""

    def __init__(self) -> None:
        self.by_block: RecentMap[Holders] = RecentMap(_REMEMBERED_BLOCKS)

    def find(self, blocks: list[int]) -> list[str]:
        """The holders of the deepest known prefixes. An id may be repeated, empty or no longer in the pool."""
        found: list[str] = []
        consulted = 0
        for block in reversed(_remembered(blocks)):
            if holders := self.by_block.get(block):
                found += (holders.first, holders.second, holders.third)
                consulted += 1
                if consulted == _BLOCKS_CONSULTED:
                    break
        return found

    def add(self, blocks: list[int], worker_id: str) -> None:
        alone = Holders(worker_id)
        for block in _remembered(blocks):
            holders = self.by_block.get(block)
            if holders is None:
                holders = alone
            elif worker_id not in (holders.first, holders.second, holders.third):
                holders = Holders(worker_id, holders.first, holders.second)
            self.by_block.set(block, holders)


def _remembered(blocks: list[int]) -> list[int]:
    return blocks[:2] + blocks[3::4]
