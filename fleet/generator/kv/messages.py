"""The control messages of a transfer, which has a connection of its own.

    decode          prefill
      Pull   ---->               which sequence, and how much of it decode holds
             <----  Accepted     once prefill has the same request
             <----  KeepAlive    while prefill queues or computes
             <----  PageSent     for each page, into a slot that decode has granted
      Grant  ---->               decode has copied a page out, and its slot is free
             <----  PullRefused  in place of any other message from prefill

The last page's `Grant` ends the transfer. A side that fails or is cancelled closes the connection.
"""

from msgspec import Struct

from fleet.generator.kv.identity import KvIdentity

VERSION = 1


class Pull(Struct, tag=True, kw_only=True):
    """Asks for the KV of the tokens from `start` up to `end`."""

    version: int = VERSION
    identity: KvIdentity
    transfer: tuple[int, int]  # id and part
    tokens_hash: int
    start: int
    end: int
    slots: int  # granted to begin with


class Accepted(Struct, tag=True):
    """Prefill has the same request, and will send its pages."""


class KeepAlive(Struct, tag="Waiting"):
    """Prefill is alive, and has no page to send yet."""


class PageSent(Struct, tag=True):
    """The next slot holds the page that begins at token `start`."""

    start: int
    size: int


class Grant(Struct, tag=True):
    """Decode has freed one slot."""


class PullRefused(Struct, tag="Refusal"):
    """Prefill cannot serve the pull."""

    reason: str


Message = Pull | Accepted | KeepAlive | PageSent | Grant | PullRefused


class PeerFailed(Exception):
    """The other side went away, fell silent, refused or broke the protocol. Any other error is this side's."""
