"""Images and videos: requests run one at a time, and their results wait in shared memory until they are fetched."""

import time
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

import msgspec

from fleet.generator.task_engine import Refusal, Renderer
from fleet.generator.tasks.core import Report, Step, TaskRunner
from ipc.generation.messages import End
from ipc.generation.server import ServerStream
from ipc.generation.shared_file import create_shared_file
from ipc.generation.tasks import Rendered, RenderPiece, RenderProgress, RenderRequest, ResultBytes

_MAX_REQUESTS = 256
_MAX_REQUEST_BYTES = 256 * 2**20  # of all requests together
MAX_RESULT_BYTES = 256 * 2**20
_PROGRESS_SECONDS = 1.0
FETCH_SECONDS = 60.0  # how long a result waits for a frontend that takes none of it
_PIECE_BYTES = 32 * 2**10  # With a stream's credit, 8 MiB can be under way to another node.
_PIECES_PER_TURN = 512  # keeps a message to one frontend far below the proxy's limit

_decode = msgspec.msgpack.Decoder(RenderRequest).decode
_encode = msgspec.msgpack.Encoder().encode


class _Cancelled(BaseException):
    """Breaks a pipeline off. It is no `Exception`, so that nothing on the way catches it."""


class _Job:
    def __init__(self, stream: ServerStream, request: RenderRequest) -> None:
        self.stream = stream
        self.request = request
        self.progress = RenderProgress(started=False, percent=0)
        self.result: BinaryIO | None = None
        self.sent_at = 0.0

    def send(self, piece: RenderPiece, now: float) -> None:
        self.stream.emit_data(_encode(piece))
        self.sent_at = now


class RenderRunner(TaskRunner):
    """Runs requests by priority, and then in the order of their arrival."""

    def __init__(self, renderer: Renderer, clock: Callable[[], float] = time.monotonic) -> None:
        self._renderer = renderer
        self._clock = clock
        self._jobs: dict[ServerStream, _Job] = {}

    @property
    def idle(self) -> bool:
        return not self._jobs

    def add(self, stream: ServerStream) -> None:
        held_bytes = sum(len(each.submit.payload) for each in (stream, *self._jobs))
        if len(self._jobs) >= _MAX_REQUESTS or held_bytes > _MAX_REQUEST_BYTES:
            raise Refusal("The generator's queue is full.", End.BUSY)
        request = _decode(stream.submit.payload)
        self._renderer.check(request)
        job = self._jobs[stream] = _Job(stream, request)
        self._send_progress(job)

    def remove(self, stream: ServerStream) -> None:
        job = self._jobs.pop(stream, None)
        if job and job.result:
            job.result.close()

    def plan(self) -> Step | None:
        waiting = [job for job in self._jobs.values() if not job.progress.started]
        if not waiting:
            return None
        job = min(waiting, key=lambda each: each.stream.submit.priority)
        self._advance(job, 0.0)
        return Step([job.stream], 1, partial(self._compute, job))

    def tick(self) -> None:
        now = self._clock()
        pieces_left = _PIECES_PER_TURN
        for job in list(self._jobs.values()):
            if job.result is None:
                if now - job.sent_at >= _PROGRESS_SECONDS:
                    self._send_progress(job)
            elif now - job.sent_at > FETCH_SECONDS:
                self._end(job, End.FAILED, "Its result was not fetched in time.")
            elif not job.request.is_local:
                pieces_left -= self._send_bytes(job, job.result, pieces_left)

    def _compute(self, job: _Job, report: Report) -> Callable[[], None]:
        def on_step(done: float) -> None:
            if job.stream.ended:
                raise _Cancelled
            report(partial(self._advance, job, done))

        try:
            media = self._renderer.render(job.request, on_step)
            if sum(map(len, media.files)) > MAX_RESULT_BYTES:
                raise Refusal(f"The result is over the limit of {MAX_RESULT_BYTES} bytes.")
        except _Cancelled:
            return lambda: None
        except Refusal as refusal:
            return partial(self._end, job, refusal.end, str(refusal))
        file, shared = create_shared_file()
        file.writelines(media.files)
        file.seek(0)
        file_sizes = [len(each) for each in media.files]
        rendered = Rendered(file_sizes, media.size, media.seconds, shared if job.request.is_local else None)
        return partial(self._offer, job, file, rendered)

    def _advance(self, job: _Job, done: float) -> None:
        # Decoding follows the last step, so 100 is left for the result itself.
        job.progress = RenderProgress(started=True, percent=min(int(100 * done), 99))
        self._send_progress(job)

    def _send_progress(self, job: _Job) -> None:
        # Keep the last credit for `Rendered`.
        if job.stream.credit > 1:
            job.send(job.progress, self._clock())

    def _offer(self, job: _Job, file: BinaryIO, rendered: Rendered) -> None:
        if job.stream.ended:
            file.close()
        else:
            job.result = file
            job.send(rendered, self._clock())

    def _send_bytes(self, job: _Job, result: BinaryIO, most_pieces: int) -> int:
        """Returns how many pieces it sent."""
        sent = 0
        while sent < most_pieces and job.stream.writable:
            data = result.read(_PIECE_BYTES)
            if not data:
                self._end(job, End.STOP)
                break
            job.send(ResultBytes(data), self._clock())
            sent += 1
        return sent

    def _end(self, job: _Job, end: End, error: str = "") -> None:
        job.stream.finish(end, error)
        self.remove(job.stream)
