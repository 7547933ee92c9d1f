"""Listens to a prefill worker, whose reply no client sees unless it is an error."""

from typing import Protocol

from frontends.api.endpoint import Endpoint
from frontends.api.engine_errors import error_in
from frontends.api.errors import ApiError
from frontends.disagg.replies import JsonReader, ReplyTooLarge, is_json
from frontends.http.headers import worker_header
from frontends.http.messages import WholeReply
from frontends.http.sse import DONE
from frontends.memory.budget import Claim
from frontends.proxy.request import Failure, Fault
from frontends.proxy.retry import failure_reply, outcome_of_fault, outcome_of_status
from ipc.link import Outcome

PrefillError = Failure | WholeReply  # The reply is an error reply.


def outcome_for(error: PrefillError) -> Outcome:
    return outcome_of_fault(error.fault) if isinstance(error, Failure) else outcome_of_status(error.status)


def reply_for(error: PrefillError, worker_id: str) -> WholeReply:
    """What the client gets if nothing better follows."""
    if isinstance(error, Failure):
        return failure_reply(error.fault, f"Prefill worker {worker_id} failed: {error.message.rstrip('.')}.", worker_id)
    return error._replace(headers=error.headers + worker_header(worker_id))


class PrefillOwner(Protocol):
    def on_prefill_done(self, documents: list[bytes]) -> None: ...

    def on_prefill_error(self, error: PrefillError) -> None:
        """The owner must cancel the leg."""

    def fail(self, reply: WholeReply) -> None: ...


class PrefillListener:
    """A `Receiver` that reports to its owner once."""

    def __init__(self, endpoint: Endpoint, owner: PrefillOwner, claim: Claim) -> None:
        self.status = 0
        self.owner: PrefillOwner | None = owner  # None once nobody needs the report
        self._endpoint = endpoint
        self._claim = claim
        self._documents: list[bytes] = []
        self._has_output = False  # The stream has shown that the prompt was read.

    def on_head(self, status: int, headers: bytes, events: bool, length: int | None) -> None:
        self.status = status
        self._headers = headers
        self._length = length
        self._reply = JsonReader(events and status == 200)

    def on_body(self, data: bytes) -> None:
        try:
            self._claim.grow(len(data))
            self._take(self._reply.feed(data))
        except ApiError as error:
            self.fail(error.reply())
        except ReplyTooLarge as error:
            self._report(Failure(Fault.BROKEN, str(error)))

    def on_end(self) -> None:
        documents = self._reply.end()
        if self.status >= 400:
            self._report(WholeReply(self.status, self._headers, documents[0]))
        elif self.status != 200:
            self._report(Failure(Fault.BROKEN, f"it answered {self.status}"))
        elif not self._take(documents):
            return
        elif self._reply.events and not self._has_output:
            self._report(Failure(Fault.BROKEN, "its stream ended early"))
        elif not (self._reply.events or self._length == 0 or is_json(documents[0])):
            # Treat this reply as an error. As a success, it would leave the decode worker waiting for KV.
            self._report(Failure(Fault.BROKEN, "its reply is not JSON"))
        elif self.owner:
            self.owner.on_prefill_done(self._documents)

    def on_failure(self, failure: Failure) -> None:
        self._report(failure)

    def fail(self, reply: WholeReply) -> None:
        if self.owner:
            self.owner.fail(reply)

    def _take(self, documents: list[bytes]) -> bool:
        """Keeps the documents. Returns False if one of them is an error."""
        for document in documents:
            if error := error_in(document):
                self._report(error.reply())
                return False
            self._has_output = self._has_output or (self._reply.events and not self._endpoint.is_preamble(document))
            if document != DONE:
                self._documents.append(document)
        return True

    def _report(self, error: PrefillError) -> None:
        if self.owner:
            self.owner.on_prefill_error(error)
