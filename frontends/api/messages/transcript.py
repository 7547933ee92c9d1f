"""What a Messages stream has told its client so far."""

from frontends.api.chunks import Chunk, Json
from frontends.api.transcript import TextTranscript, Transcript

FINAL_EVENTS = frozenset({"message_stop"})


class MessagesTranscript(TextTranscript):
    """Also knows the latest block, in which a translated chat stream can go on."""

    __slots__ = ("blocks", "open_block")

    def __init__(self) -> None:
        super().__init__(FINAL_EVENTS)
        self.blocks = 0
        self.open_block = ""  # its type

    def _note(self, chunk: Chunk[Json]) -> None:
        if chunk.type == "content_block_delta" and isinstance(delta := chunk.delta, dict):
            self._note_output(delta.get("thinking"), delta.get("text"))
            return
        Transcript._note(self, chunk)
        if chunk.type == "content_block_start" and isinstance(block := chunk.content_block, dict):
            self.blocks += 1
            self.open_block = str(block.get("type"))
            self.is_plain &= self.open_block in ("text", "thinking")
            self._note_output(block.get("thinking"), block.get("text"))
        elif chunk.type == "content_block_stop":
            self.open_block = ""
        elif chunk.type not in ("message_start", "ping"):
            self.is_plain = False
