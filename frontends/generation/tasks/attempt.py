"""An attempt whose one stream brings pieces of a result, rather than tokens."""

from abc import abstractmethod

from frontends.generation.attempts import GeneratorAttempt
from frontends.memory.budget import Claim
from frontends.proxy.request import Receiver
from ipc.generation.messages import Delta, End, Submit
from ipc.generation.proxies import Proxies
from ipc.workers import Worker


class TaskAttempt(GeneratorAttempt):
    """It is its stream's listener. The pieces say when the result is whole, so a normal end means nothing."""

    def __init__(self, proxies: Proxies, worker: Worker, submit: Submit, receiver: Receiver, claim: Claim) -> None:
        super().__init__(receiver, claim)
        self._streams[0] = proxies.open(worker.spec, submit, self)

    @abstractmethod
    def on_piece(self, data: bytes) -> None: ...

    def on_delta(self, delta: Delta) -> None:
        if delta.data:
            self.on_piece(delta.data)
        elif delta.end is not End.STOP:
            self.on_error(delta)
