"""Token ids to text, one at a time.

Each token stands for fixed bytes, and a stream's text is those bytes through an incremental UTF-8 decoder. So a
token costs the same wherever it comes, even after a long run of bytes that never form a character.
"""

import codecs
import json
import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Piece(NamedTuple):
    data: bytes
    text: str | None  # None when `data` is not whole characters
    special: bool

    @property
    def label(self) -> str:
        """How log-probabilities name it."""
        return self.text if self.text is not None else "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.data)


class Pieces(dict[int, Piece]):
    """What each token id stands for in the middle of a text. It fills as tokens are met."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        decoder = tokenizer.decoder
        steps = _step_names(json.loads(decoder.__getstate__())) if decoder else set()
        self._byte_level = "ByteLevel" in steps
        self._byte_fallback = "ByteFallback" in steps
        # SentencePiece marks the start of a text with a space, which its decoder takes off again.
        self.strips_first_space = bool(decoder and not self._byte_level and self._decode("\u2581a") == "a")

    def __missing__(self, token: int) -> Piece:
        if added := self._added.get(token):
            piece = Piece(added.content.encode(), added.content, added.special)
        elif (spelling := self._tokenizer.id_to_token(token)) is None:
            return Piece(b"", "", False)  # Models pad their vocabulary beyond the tokenizer's.
        else:
            data = self._bytes(spelling)
            try:
                piece = Piece(data, data.decode(), False)
            except UnicodeDecodeError:
                piece = Piece(data, None, False)
        self[token] = piece
        return piece

    def _bytes(self, spelling: str) -> bytes:
        if self._byte_level and all(character in _ALPHABET for character in spelling):
            return bytes(_ALPHABET[character] for character in spelling)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        # Decode the token between two others, so that no rule for a text's start or end applies.
        return self._decode("a", spelling, "a").removeprefix("a").removesuffix(self._decode("a", "a")[1:]).encode()

    def _decode(self, *spellings: str) -> str:
        decoder = self._tokenizer.decoder
        return str(decoder.decode(list(spellings))) if decoder else " ".join(spellings)


def _step_names(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*(_step_names(step) for step in decoder.get("decoders", ())))


class Detokenizer:
    """The bytes of a character that is never completed are dropped at the end, and are U+FFFD elsewhere."""

    __slots__ = ("_pieces", "_skip_special", "_kept", "_strip_space", "_pending")

    def __init__(
        self, pieces: Pieces, *, skip_special: bool = True, kept: Container[str | None] = (), starts_text: bool = False
    ) -> None:
        """`kept`: the special tokens that are never skipped."""
        self._pieces = pieces
        self._skip_special = skip_special
        self._kept = kept
        self._strip_space = starts_text and pieces.strips_first_space
        self._pending = b""

    def add(self, token: int) -> str:
        data, text, special = self._pieces[token]
        if special and self._skip_special and text not in self._kept:
            return ""
        if text is None or self._pending:
            data = self._pending + data
            text, used = codecs.utf_8_decode(data, "replace", False)
            self._pending = data[used:]
        if self._strip_space and text:
            self._strip_space = False
            return text.removeprefix(" ")
        return text

    def add_all(self, tokens: Sequence[int]) -> str:
        return "".join(map(self.add, tokens))
