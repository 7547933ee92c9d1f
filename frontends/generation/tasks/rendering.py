"""Images and videos on generators. An attempt takes the whole result first, so no failure can cut its reply short."""

import base64
import io
import logging
import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import msgspec
from msgspec.structs import replace

from frontends.api import video_events
from frontends.generation.tasks.attempt import TaskAttempt
from frontends.generation.tasks.render_request import read_render_request
from frontends.http.messages import JSON_HEADERS
from frontends.http.sse import DONE, event_of
from frontends.memory.offload import offload
from frontends.proxy.request import Attempt, Fault, ProxyRequest, Receiver
from ipc.generation.messages import Delta, End
from ipc.generation.proxies import Proxies
from ipc.generation.shared_file import SharedFile, open_shared_file
from ipc.generation.tasks import VIDEO, Rendered, RenderPiece, RenderProgress, RenderRequest, task_submit
from ipc.routing_key import RoutingKey
from ipc.workers import Worker

# What is read of the result at a time. As a multiple of 3, its base64 needs no padding.
_CHUNK_BYTES = 3 * 2**16
_UPLOAD_COPIES = 3  # the request's payload, its message, and ZMQ's copy of that
_EVENT_HEADERS = b"content-type: %b\r\n" % video_events.CONTENT_TYPE

_decode_piece = msgspec.msgpack.Decoder(RenderPiece).decode
_encode = msgspec.json.Encoder().encode
log = logging.getLogger(__name__)


class PipelineModel(NamedTuple):
    """A model that draws. Its generators tokenize for themselves, so a frontend reads nothing more of it."""

    name: str
    task: str


async def rendering_request(request: ProxyRequest, model: PipelineModel, proxies: Proxies) -> ProxyRequest:
    """The request as generators take it. Raises `ApiError`."""

    def read() -> tuple[RenderRequest, list[bytes]]:
        render = read_render_request(request)
        return replace(render, images=[], mask=None), [render.mask or b"", *render.images]

    render, files = await offload(read, RenderRequest, request.claim, request.body)
    request.claim.require(_UPLOAD_COPIES * sum(map(len, files)))
    render.mask = files[0] or None
    render.images = files[1:]
    return replace(request, key=RoutingKey(1), tokenized=_Rendering(proxies, model, render))


class _Rendering(NamedTuple):
    """The proxy's `TokenizedRequest`. Each attempt starts afresh, from the same seed."""

    proxies: Proxies
    model: PipelineModel
    render: RenderRequest
    output_tokens: int = 0

    def send(self, request: ProxyRequest, worker: Worker, receiver: Receiver) -> Attempt:
        kind = _VideoAttempt if self.model.task == VIDEO else _ImageAttempt
        return kind(self, request, worker, receiver)


class _RenderAttempt(TaskAttempt):
    def __init__(self, rendering: _Rendering, request: ProxyRequest, worker: Worker, receiver: Receiver) -> None:
        # Only another node's generator has a URL.
        self._render = replace(rendering.render, is_local=not worker.spec.url)
        self._model = rendering.model
        self._rendered: Rendered | None = None
        self._file: BinaryIO = io.BytesIO()
        self._file_bytes = 0  # claimed
        submit = task_submit(self._model.task, self._render, request.id, request.priority)
        super().__init__(rendering.proxies, worker, submit, receiver, request.claim)

    @abstractmethod
    def _on_progress(self, progress: RenderProgress) -> None: ...

    @abstractmethod
    def _start_reply(self, rendered: Rendered) -> Iterator[bytes]:
        """Returns the rest of the body, which it reads from `_file`."""

    def on_piece(self, data: bytes) -> None:
        piece: RenderPiece = _decode_piece(data)
        if isinstance(piece, RenderProgress):
            self._on_progress(piece)
        elif isinstance(piece, Rendered):
            if not self._grow(sum(piece.file_sizes)):
                return
            self._file_bytes = sum(piece.file_sizes)
            self._rendered = piece
            if piece.shared and self._render.is_local:
                self._open(piece.shared, piece)
        else:
            assert self._rendered
            self._file.write(piece.data)
            if self._file.tell() >= sum(self._rendered.file_sizes):
                self._file.seek(0)
                self._on_whole(self._rendered)

    def cancel(self) -> None:
        super().cancel()
        self._file.close()
        self._claim.shrink(self._file_bytes)
        self._file_bytes = 0

    def _open(self, shared: SharedFile, rendered: Rendered) -> None:
        try:
            self._file = open_shared_file(shared)
        except OSError as error:
            log.warning("cannot open a generator's result: %s", error)
            self._drop_streams()
            self._fail(Fault.BROKEN, "its result could not be opened")
        else:
            self._on_whole(rendered)

    def _on_whole(self, rendered: Rendered) -> None:
        self._drop_streams()  # This lets the generator close its copy.
        self._send_rest(self._start_reply(rendered))

    def _read_file(self, size: int) -> Iterator[bytes]:
        for start in range(0, size, _CHUNK_BYTES):
            yield self._file.read(min(_CHUNK_BYTES, size - start))


class _ImageAttempt(_RenderAttempt):
    def _on_progress(self, progress: RenderProgress) -> None:
        pass

    def _start_reply(self, rendered: Rendered) -> Iterator[bytes]:
        self._receiver.on_head(200, JSON_HEADERS, False, None)
        return self._body(rendered)

    def _body(self, rendered: Rendered) -> Iterator[bytes]:
        render = self._render
        fields = {
            "created": int(time.time()),
            "model": self._model.name,
            "output_format": render.format,
            "size": _size_text(rendered.size),
        }
        yield _encode(fields).removesuffix(b"}") + b',"data":['
        for index, size in enumerate(rendered.file_sizes):
            yield b'%b{"seed":%d,"b64_json":"' % (b"," if index else b"", render.seed + index)
            yield from map(base64.b64encode, self._read_file(size))
            yield b'"}'
        yield b"]}"


class _VideoAttempt(_RenderAttempt):
    """Its reply is a stream of `video_events`, which the proxy resumes after a failure as it does any stream."""

    def on_error(self, delta: Delta) -> None:
        if delta.end is End.REJECTED and self._head_sent:
            self._drop_streams()
            self._end(_event(video_events.Refused(delta.error)) + event_of(DONE))
        else:
            super().on_error(delta)

    def _on_progress(self, progress: RenderProgress) -> None:
        events = _event(video_events.Progress(progress.started, progress.percent))
        if not self._head_sent:
            self._head_sent = True
            self._receiver.on_head(200, _EVENT_HEADERS, True, None)
            events = _event(self._accepted()) + events
        if not self._cancelled:
            self._receiver.on_body(events)

    def _start_reply(self, rendered: Rendered) -> Iterator[bytes]:
        for data in self._read_file(rendered.file_sizes[0]):
            yield _event(video_events.Content(data))
        yield _event(video_events.Completed(_size_text(rendered.size), f"{rendered.seconds:g}")) + event_of(DONE)

    def _accepted(self) -> video_events.Accepted:
        render = self._render
        size = _size_text(render.size) if render.size else "auto"
        seconds = f"{render.seconds:g}" if render.seconds else "auto"
        return video_events.Accepted(self._model.name, render.prompt, render.seed, size, seconds)


def _size_text(size: tuple[int, int]) -> str:
    return f"{size[0]}x{size[1]}"


def _event(event: video_events.VideoEvent) -> bytes:
    return event_of(_encode(event))
