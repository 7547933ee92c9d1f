"""What a stream has told its client so far. Events are kept raw, and parsed only when an answer is needed."""

from operator import attrgetter

from frontends.api.chunks import Chunk, Json, read_chunk, read_chunks, read_text_choices

_MAX_RAW_BYTES = 32 * 2**10
# The beginnings of the event types of APIs whose streams have a final event.
_TYPED_FAMILIES = ("message_", "content_block_", "transcript.", "speech.", "image_", "response.")
_finish_reason_of = attrgetter("finish_reason")
_NO_EVENTS: frozenset[str] = frozenset()
_PLAIN_FIELDS = ("role", "reasoning_content", "reasoning")


def _has_output(chunk: Chunk[Json]) -> bool:
    if chunk.choices is None:
        return bool(chunk.meta_info) or chunk.type == "content_block_delta" or str(chunk.type).endswith(".delta")
    return any(
        choice.text or any(value for name, value in (choice.delta or {}).items() if name != "role")
        for choice in chunk.choices
    )


class Transcript:
    """Knows whether a stream has reached its API's true end."""

    __slots__ = ("events", "_output_events", "_final_events", "_recording", "_raw", "_raw_bytes", "_open", "_finished")

    def __init__(self, final_events: frozenset[str]) -> None:
        """`final_events` has the types that end a stream of typed events."""
        self.events = 0
        self._output_events = 0
        self._final_events = final_events
        self._recording = True
        self._raw: list[bytes] = []
        self._raw_bytes = 0
        # The choices that have begun, and those that have ended.
        self._open: set[int] = set()
        self._finished: set[int] = set()

    @property
    def size(self) -> int:
        return self._raw_bytes

    def output_events(self, exact: bool) -> int:
        """About how many events held output. Unless `exact`, the events of one read count as one."""
        if exact:
            self.parse_buffered()
        return self._output_events + len(self._raw)

    def add(self, events: bytes) -> None:
        if self._recording:
            self._raw.append(events)
            self._raw_bytes = size = self._raw_bytes + len(events)
            if size > _MAX_RAW_BYTES:
                self.parse_buffered()

    def add_last(self, events: bytes) -> None:
        """For the events that end a stream. Nothing is resumed from them, so a long tool call is only counted."""
        if len(events) <= _MAX_RAW_BYTES:
            self.add(events)
        elif self._recording:
            count = events.count(b"data:")
            self.events += count
            self._output_events += count

    def parse_buffered(self) -> None:
        events = b"".join(self._raw)
        self._raw = []
        self._raw_bytes = 0
        if events:
            self._parse(events)

    def _parse(self, events: bytes) -> None:
        chunks = read_chunks(events)
        self.events += len(chunks)
        for chunk in chunks:
            self._output_events += _has_output(chunk)
            self._note(chunk)

    def forget_output(self) -> None:
        """Frees what only a resumption would need."""
        self.parse_buffered()

    def stop_recording(self) -> None:
        """For a stream that resumes from its tokens and always ends in `[DONE]`."""
        self.forget_output()
        self._recording = False

    def is_finished(self, choices: int, clean_eof: bool) -> bool:
        """Whether every choice has ended. A stream of an unknown kind is judged by its HTTP end."""
        if not self._recording:
            return False
        self.parse_buffered()
        if self._open or self._finished:
            return self._open <= self._finished and len(self._finished) >= choices
        return clean_eof and self.events > 0

    def _note(self, chunk: Chunk[Json]) -> None:
        if chunk.choices:
            for choice in chunk.choices:
                (self._finished if choice.finish_reason else self._open).add(choice.index)
        elif chunk.choices is not None:
            if not self._finished:
                self._open.add(0)
        elif chunk.meta_info:
            (self._finished if chunk.meta_info.finish_reason else self._open).add(chunk.index)
        elif isinstance(chunk.type, str):
            if chunk.type in self._final_events:
                self._finished.add(0)
            elif chunk.type.startswith(_TYPED_FAMILIES):
                self._open.add(0)


class TextTranscript(Transcript):
    """Also keeps a chat's or a completion's reasoning and text, from which another engine can go on."""

    __slots__ = ("identity", "reasoning", "text", "content_events", "reported_tokens", "is_plain")

    def __init__(self, final_events: frozenset[str] = _NO_EVENTS) -> None:
        Transcript.__init__(self, final_events)
        self.identity: Json = {}  # the first event's id, time and model
        self.reasoning = bytearray()
        self.text = bytearray()
        self.content_events = 0
        self.reported_tokens: int | None = None  # the engine's own count of the output, where it gave one
        self.is_plain = True  # All the output is `reasoning`, and then `text`.

    @property
    def size(self) -> int:
        return self._raw_bytes + len(self.reasoning) + len(self.text)

    def as_chat(self) -> "TextTranscript":
        """The transcript of a chat stream that has given the same output."""
        self.parse_buffered()
        chat = TextTranscript()
        chat._open.add(0)
        for name in ("events", "_output_events", *TextTranscript.__slots__):
            setattr(chat, name, getattr(self, name))
        return chat

    def parse_buffered(self) -> None:
        super().parse_buffered()
        if not self.is_plain:
            self.reasoning.clear()
            self.text.clear()

    def forget_output(self) -> None:
        self.is_plain = False
        self.parse_buffered()

    def _parse(self, events: bytes) -> None:
        choices = read_text_choices(events)
        if not choices:
            super()._parse(events)
            return
        texts = [text for choice in choices if (text := choice.delta.content)]
        thoughts = [text for choice in choices if (text := choice.delta.reasoning_content or choice.delta.reasoning)]
        if texts and thoughts:  # Their order matters.
            super()._parse(events)
            return
        if not self.identity:
            self._note_identity(read_chunk(events.partition(b"data:")[2].partition(b"\n")[0]))
        self.events += len(choices)
        self._output_events += len(texts) + len(thoughts)
        self._open.add(0)
        if any(map(_finish_reason_of, choices)):
            self._finished.add(0)
        self._note_output("".join(thoughts), "".join(texts), len(texts))

    def _note_identity(self, chunk: Chunk[Json]) -> None:
        names = {"id": chunk.id, "created": chunk.created, "model": chunk.model}
        self.identity = {name: value for name, value in names.items() if value is not None}

    def _note(self, chunk: Chunk[Json]) -> None:
        if not chunk.choices:
            super()._note(chunk)
        if chunk.choices is None:
            self.is_plain = False
            return
        if not self.identity:
            self._note_identity(chunk)
        for choice in chunk.choices:
            (self._finished if choice.finish_reason else self._open).add(choice.index)
            text = choice.text
            reasoning = None
            if delta := choice.delta:
                text = delta.pop("content", None) or text
                if delta:
                    reasoning = delta.get("reasoning_content") or delta.get("reasoning")
                    self.is_plain &= not any(value for name, value in delta.items() if name not in _PLAIN_FIELDS)
            self._note_output(reasoning, text)
        if chunk.usage:
            self.reported_tokens = chunk.usage.completion_tokens

    def _note_output(self, reasoning: object, text: object, events: int = 1) -> None:
        if reasoning:
            if isinstance(reasoning, str) and not self.text:
                self.reasoning += reasoning.encode()
            else:
                self.is_plain = False
        if text:
            if isinstance(text, str):
                self.text += text.encode()
                self.content_events += events
                self.reported_tokens = None
            else:
                self.is_plain = False
