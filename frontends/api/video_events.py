"""The events in which a generator's attempt tells a video job how it goes. They never reach a client."""

from msgspec import Struct

CONTENT_TYPE = b"application/x-fleet-video-events"


class Accepted(Struct, tag="video.accepted"):
    """A generator has queued the request. After a failure, the next generator's events start with another."""

    model: str
    prompt: str
    seed: int
    size: str  # These two are `auto` if the request left them to the model.
    seconds: str


class Progress(Struct, tag="video.progress"):
    started: bool
    percent: int


class Content(Struct, tag="video.content"):
    """The next part of the file."""

    data: bytes


class Completed(Struct, tag="video.completed"):
    size: str
    seconds: str


class Refused(Struct, tag="video.refused"):
    """The request turned out to be at fault."""

    reason: str


VideoEvent = Accepted | Progress | Content | Completed | Refused
