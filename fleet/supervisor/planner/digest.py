"""The digests by which the supervisor tells whether a running process is still the one that is wanted."""

import hashlib

import msgspec

from fleet.schema.settings import Settings
from fleet.supervisor.core.specs import ProcessSpec
from ipc.child import ProcessRole

_encode = msgspec.msgpack.Encoder(order="deterministic").encode


def digest_of(value: object) -> str:
    return hashlib.sha256(_encode(value)).hexdigest()[:16]


def child_spec(settings: Settings, role: ProcessRole, slot: int, name: str, own: object, fixed: object) -> ProcessSpec:
    """The spec of one of Fleet's own processes, which gets the settings `own` and is replaced when `fixed` changes."""
    return ProcessSpec(
        role=role,
        slot=slot,
        name=name,
        digest=digest_of(fixed),
        settings=_encode(own),
        silence_timeout=settings.hang_timeout,
    )
