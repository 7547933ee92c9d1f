"""The control messages of a transfer, which has a connection of its own.

    decode          prefill
      Pull   ---->               which sequence, and how much of it decode holds
             <----  Accepted     once prefill has the same request
             <----  KeepAlive    while prefill queues or computes
             <----  PageSent     for each page, into a slot that decode has granted
      Grant  ---->               decode has copied a page out, and its slot is free
             <----  PullRefused  in place of any other message from prefill

The last page's `Grant` ends the transfer. A side that fails or is cancelled closes the connection.

Under `nixl` and `nccl`, a `LinkOffer` follows `Accepted`, and the pages go over the pair's link:

    decode               prefill
      Rendezvous   <--->             the communicator's set-up, once
      Fetch        ---->             for each page, after its `PageSent`
                   <---- FetchReply  and then the page, through the library
      PageReceived ---->             only under `nixl`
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


class LinkOffer(Struct, tag=True):
    """The pages are to be fetched over a link to this process, which accepts links on `port`."""

    peer: str
    port: int
    transfer: int


class Rendezvous(Struct, tag=True):
    """What a library has to tell its other side."""

    key: str
    value: bytes


class Fetch(Struct, tag=True):
    """Asks for the page in one slot of the transfer that a `LinkOffer` named."""

    transfer: int
    slot: int


class FetchReply(Struct, tag=True):
    """A page of this size follows. The size is 0 if its transfer has ended."""

    size: int


class PageReceived(Struct, tag=True):
    """Decode has read the page out of prefill's memory."""


_LinkMessage = Rendezvous | Fetch | FetchReply | PageReceived
Message = Pull | Accepted | KeepAlive | PageSent | Grant | PullRefused | LinkOffer | _LinkMessage


class PeerFailed(Exception):
    """The other side went away, fell silent, refused or broke the protocol. Any other error is this side's."""
