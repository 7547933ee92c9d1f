"""The states of a request, and the steps between them. Every state but the last has a deadline."""

from enum import IntEnum, auto


class State(IntEnum):
    PREPARING = auto()  # The request is being read, and perhaps tokenized.
    SELECTING = auto()  # A worker has been asked for; the request may be in the admission queue.
    WAITING_FOR_WORKER = auto()  # No worker can take the request, but one is expected.
    EDITING = auto()  # A worker is reserved. A heavy request, or one for the rest of a stream, is being made for it.
    AWAITING_OUTPUT = auto()  # An attempt has been sent.
    STREAMING = auto()  # The attempt's output is going to the client.
    CLOSED = auto()


# Module constants, because reading a member from the class is slow for the hot path.
PREPARING, SELECTING, WAITING_FOR_WORKER, EDITING, AWAITING_OUTPUT, STREAMING, CLOSED = State

TRANSITIONS: dict[State, frozenset[State]] = {
    PREPARING: frozenset({PREPARING, SELECTING, WAITING_FOR_WORKER, CLOSED}),
    SELECTING: frozenset({PREPARING, SELECTING, WAITING_FOR_WORKER, EDITING, AWAITING_OUTPUT, CLOSED}),
    WAITING_FOR_WORKER: frozenset({PREPARING, SELECTING, CLOSED}),
    EDITING: frozenset({AWAITING_OUTPUT, CLOSED}),
    AWAITING_OUTPUT: frozenset({PREPARING, SELECTING, WAITING_FOR_WORKER, STREAMING, CLOSED}),
    STREAMING: frozenset({PREPARING, SELECTING, WAITING_FOR_WORKER, CLOSED}),
    CLOSED: frozenset(),
}
