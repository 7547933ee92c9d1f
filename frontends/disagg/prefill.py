"""Listens to a prefill worker, whose reply no client sees unless it is an error."""

from collections.abc import Callable

from frontends.api.errors import ApiError
from frontends.api.transcript import is_preamble
from frontends.disagg.replies import DONE, JsonReader, ReplyTooLarge, error_status, is_json
from frontends.proxy.ports import JSON_HEADERS, Failure, Fault
from frontends.proxy.reservation import outcome_of, outcome_of_fault
from frontends.proxy.response_writer import WholeReply, worker_header
from ipc.link import Outcome

PrefillError = Failure | WholeReply  # the latter is an error reply


def outcome_for(setback: PrefillError) -> Outcome:
    if isinstance(setback, Failure):
        return outcome_of_fault(setback.fault)
    return outcome_of(setback.status)


def reply_for(setback: PrefillError, worker_id: str) -> WholeReply:
    """What the client gets if nothing better follows."""
    if isinstance(setback, Failure):
        status, code = (504, "timeout") if setback.fault is Fault.TIMEOUT else (502, "worker_failed")
        message = f"Prefill worker {worker_id} failed: {setback.message.rstrip('.')}."
        setback = WholeReply.of(ApiError(status, message, code=code))
    return setback._replace(headers=setback.headers + worker_header(worker_id))


class PrefillListener:
    """A `Receiver`. It reports once, and after a setback its leg must be cancelled."""

    def __init__(self, on_done: Callable[[list[bytes]], None], on_setback: Callable[[PrefillError], None]) -> None:
        self.status = 0
        self._on_done = on_done
        self._on_setback = on_setback
        self._documents: list[bytes] = []
        self._whole = False  # its stream has shown that the prompt was read

    def on_head(self, status: int, headers: bytes, events: bool, length: int | None) -> None:
        self.status, self._headers, self._length = status, headers, length
        self._reply = JsonReader(events and status == 200)

    def on_body(self, data: bytes) -> None:
        try:
            self._take(self._reply.feed(data))
        except ReplyTooLarge as error:
            self._on_setback(Failure(Fault.BROKEN, str(error)))

    def on_end(self) -> None:
        documents = self._reply.end()
        if self.status >= 400:
            self._on_setback(WholeReply(self.status, self._headers, documents[0]))
        elif self.status != 200:
            self._on_setback(Failure(Fault.BROKEN, f"it answered {self.status}"))
        elif not self._take(documents):
            return
        elif self._reply.events and not self._whole:
            self._on_setback(Failure(Fault.BROKEN, "its stream ended early"))
        elif self._reply.events or self._length == 0 or is_json(documents[0]):
            self._on_done(self._documents)
        else:  # Taken for a success, it would leave a decode worker waiting for KV, and blamed.
            self._on_setback(Failure(Fault.BROKEN, "its reply is not JSON"))

    def on_failure(self, failure: Failure) -> None:
        self._on_setback(failure)

    def _take(self, documents: list[bytes]) -> bool:
        for document in documents:
            if status := error_status(document):
                self._on_setback(WholeReply(status, JSON_HEADERS, document))
                return False
            self._whole = self._whole or (self._reply.events and not is_preamble(document))
            if document != DONE:
                self._documents.append(document)
        return True
