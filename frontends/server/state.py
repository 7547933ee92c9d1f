"""What all of a frontend's client connections share."""

import time
from email.utils import formatdate

from frontends.api.errors import ApiError
from frontends.http.writes import WriteBatch
from frontends.memory.budget import MemoryBudget
from ipc.settings.frontend import HttpSettings

# A budget always has room for one body of the largest size, with its head and its objects.
_HEAD_ROOM_BYTES = 2**18


class ServerState:
    def __init__(self, settings: HttpSettings, slot: int) -> None:
        self.max_body_bytes = settings.max_body_bytes
        self.budget = MemoryBudget(max(settings.body_budget_bytes, self.max_body_bytes + _HEAD_ROOM_BYTES))
        self.writes = WriteBatch()
        self.draining = False
        self.common_headers = b""
        self._slot = slot
        self.refresh_date()

    def refresh_date(self) -> None:
        date = formatdate(time.time(), usegmt=True).encode()
        self.common_headers = b"date: %b\r\nx-fleet-frontend: %d\r\n" % (date, self._slot)

    def body_refusal(self, size: int) -> ApiError:
        if size > self.max_body_bytes:
            message = f"The request body is over the limit of {self.max_body_bytes} bytes."
            return ApiError(413, message, code="too_large")
        return self.budget.refusal(size)
