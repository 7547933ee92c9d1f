"""Which blocks of a prompt the index keeps: all of the first 64, then 32 each time that the length doubles.

A depth, here and in the rest of routing, is a number of leading sampled blocks.
"""

from ipc.routing_key import BYTES_PER_TOKEN, TEXT_BLOCK_ENDS, RoutingKey

DENSE_BLOCKS = 64
_TEXT_TOKENS = (0, *(end // BYTES_PER_TOKEN for end in TEXT_BLOCK_ENDS))


def is_sampled(position: int) -> bool:
    """Whether the index keeps a chain's `position`-th block, counting from 1."""
    return position % (1 << ((position - 1) // DENSE_BLOCKS).bit_length()) == 0


def sampled_blocks(key: RoutingKey) -> list[int]:
    """The key's hashes that the index keeps. A text's blocks widen with depth already, so all are kept."""
    hashes = key.block_hashes
    if key.from_text or len(hashes) <= DENSE_BLOCKS:
        return hashes
    kept = hashes[:DENSE_BLOCKS]
    start = DENSE_BLOCKS
    stride = 2
    while start < len(hashes):
        kept += hashes[start + stride - 1 : 2 * start : stride]
        start *= 2
        stride *= 2
    return kept


def tokens_in(key: RoutingKey, depth: int) -> int:
    """How many tokens the key's first `depth` sampled blocks cover."""
    if key.from_text:
        return _TEXT_TOKENS[depth]
    if depth > DENSE_BLOCKS:
        doublings, rest = divmod(depth - DENSE_BLOCKS, DENSE_BLOCKS // 2)
        depth = (DENSE_BLOCKS + 2 * rest) << doublings
    return min(key.num_tokens, key.tokens_in(depth))
