"""What routing knows of a prompt: its size and a chain of hashes, each naming one of its prefixes."""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Sequence

from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

BYTES_PER_TOKEN = 4


def _ladder() -> tuple[int, ...]:
    ends = list(range(256, 2049, 256))
    while ends[-1] < 2**26:
        ends += [ends[-1] + step * ends[-1] // 8 for step in range(1, 9)]
    return tuple(ends)


# Where the blocks of a text end. They widen with depth, eight to each doubling, so that a match is known
# to within an eighth of its length while a 128 KB prompt takes 56 hashes rather than 512.
TEXT_BLOCK_ENDS = _ladder()
_TEXT_BLOCKS = tuple(map(slice, (0, *TEXT_BLOCK_ENDS), TEXT_BLOCK_ENDS))
# One call that copies the small blocks is quicker than a view of each. The list is by a text's blocks.
_SMALL_BLOCKS = 32
_SMALL_FORMATS = [f"{block.stop - block.start}s" for block in _TEXT_BLOCKS[:_SMALL_BLOCKS]]
_COPY_BLOCKS = [struct.Struct("".join(_SMALL_FORMATS[:count])).unpack_from for count in range(len(_TEXT_BLOCKS) + 1)]


class RoutingKey(Struct, array_like=True, gc=False):
    num_tokens: int = 0
    block_hashes: list[int] = []
    conversation_id: str | None = None
    # The tokens per block. 0: the blocks share `num_tokens` evenly.
    block_tokens: int = 0
    # True when the blocks end at `TEXT_BLOCK_ENDS` and `num_tokens` is an estimate from the text's size.
    from_text: bool = False
    # True for a key of tokens that the worker's cache events are not expected to repeat, as when it has media.
    approximate: bool = False

    def tokens_in(self, blocks: int) -> int:
        """How many of the prompt's tokens its first `blocks` blocks cover."""
        if not blocks:
            return 0
        if self.from_text:
            return min(self.num_tokens, TEXT_BLOCK_ENDS[blocks - 1] // BYTES_PER_TOKEN)
        return blocks * self.block_tokens or self.num_tokens * blocks // len(self.block_hashes)


def namespace(model: str, lora: str = "", cache_salt: str = "") -> int:
    """The first link of a chain. Prompts in different namespaces share no hash."""
    return xxh3_64_intdigest(f"{model}\0{lora}\0{cache_salt}".encode(errors="surrogatepass"))


def text_key(seed: int, text: bytes | memoryview | Raw) -> RoutingKey:
    size = len(text)
    count = bisect_right(TEXT_BLOCK_ENDS, size)
    hashes = []
    for block in _COPY_BLOCKS[count](text):
        seed = xxh3_64_intdigest(block, seed)
        hashes.append(seed)
    if count > _SMALL_BLOCKS:
        view = memoryview(text)
        for span in _TEXT_BLOCKS[_SMALL_BLOCKS:count]:
            seed = xxh3_64_intdigest(view[span], seed)
            hashes.append(seed)
    return RoutingKey(size // BYTES_PER_TOKEN + 1, hashes, None, 0, True)


def token_hashes(parent: int, tokens: Sequence[int], block_tokens: int) -> list[int]:
    """One hash per whole block, chained from `parent`: a namespace, or the hash of the block before."""
    packed = memoryview(array("q", tokens))
    hashes = []
    for end in range(block_tokens, len(packed) + 1, block_tokens):
        parent = xxh3_64_intdigest(packed[end - block_tokens : end], parent)
        hashes.append(parent)
    return hashes


def token_key(seed: int, tokens: Sequence[int], block_tokens: int) -> RoutingKey:
    return RoutingKey(len(tokens), token_hashes(seed, tokens, block_tokens), None, block_tokens)
