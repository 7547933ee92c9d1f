"""The control messages of a transfer, which has a connection of its own.

    decode                         prefill
      Pull     ----------------->            which sequence, and how much of it decode holds
               <-----------------  Accepted  once it has the same request
               <-----------------  KeepAlive   while it queues or computes
               <-----------------  PageSent  for each page, into a slot that decode has granted
      Grant    ----------------->            decode has copied a page out, and its slot is free
               <-----------------  PullRefused   in place of any of its messages

The last page's `Grant` ends it. A side that fails or is cancelled closes the connection.
"""

from msgspec import Struct

from fleet.generator.kv.identity import KvIdentity

VERSION = 1


class Pull(Struct, tag=True, kw_only=True):
    version: int = VERSION
    identity: KvIdentity
    transfer: tuple[int, int]  # id and part
    tokens_hash: int
    start: int
    end: int
    slots: int  # granted to begin with


class Accepted(Struct, tag=True):
    pass


class KeepAlive(Struct, tag="Waiting"):
    pass


class PageSent(Struct, tag=True):
    start: int
    size: int


class Grant(Struct, tag=True):
    pass


class PullRefused(Struct, tag="Refusal"):
    reason: str


Message = Pull | Accepted | KeepAlive | PageSent | Grant | PullRefused


class PeerFailed(Exception):
    """The other side went away, fell silent, refused or broke the protocol. Any other error is this side's."""
