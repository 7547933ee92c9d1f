"""One budget for all that a frontend holds for its requests. No I/O.

New work is admitted up to the limit. Past it, running work gives up what it holds only as a precaution, and may take
an eighth more for what it cannot do without. `subprocess` has a quarter more, so the sum stays under 1.5 limits.
"""

import io
import sys
from weakref import WeakSet

from frontends.api.errors import ApiError

# What an open request takes beside its head and body: its objects, its connections, and copies of a small body.
REQUEST_BYTES = 16 * 2**10
UNCOUNTED_BYTES = REQUEST_BYTES // 4  # That covers a copy of a body, or a part of a reply, up to this size.
# Smaller claims come and go too quickly to tell which of them a forked process shares.
_LARGE_BYTES = 2**20


class MemoryBudget:
    __slots__ = ("limit", "ceiling", "held", "arriving", "shared_with_fork", "_kept_by_fork")

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.ceiling = limit + limit // 8  # for running work
        self.held = 0
        self.arriving: WeakSet[io.BytesIO] = WeakSet()  # bodies that are not whole yet; a forked process frees them
        self.shared_with_fork = 0  # the most that a running forked process may yet keep of what the frontend frees
        self._kept_by_fork = 0

    @property
    def room(self) -> int:
        """What new work may still take. It is negative while running work overdraws the budget."""
        return self.limit - self.held

    def keep_for_fork(self, freed: int) -> None:
        """Goes on counting freed memory, whose pages a forked process keeps until it ends."""
        kept = min(freed, self.shared_with_fork)
        self.shared_with_fork -= kept
        self._kept_by_fork += kept
        self.held += kept

    def end_fork(self) -> None:
        self.held -= self._kept_by_fork
        self._kept_by_fork = 0
        self.shared_with_fork = 0

    def refusal(self, needed: int) -> ApiError:
        """For a request that needs that many bytes in all."""
        if needed > self.limit:
            message = f"The request needs more memory than the {self.limit} bytes of `http.body_budget_bytes`."
            return ApiError(413, message, code="too_large")
        message = "The frontend's memory for requests (`http.body_budget_bytes`) is used up."
        return ApiError(503, message, code="overloaded", retry_after=1)


class Claim:
    """One holder's part of the budget. A released claim takes nothing more, so a late step cannot leak."""

    __slots__ = ("budget", "size", "_beside", "_is_open")

    def __init__(self, budget: MemoryBudget, beside: int = 0) -> None:
        """`beside` is what the same request holds in another claim, which tells whether it could ever fit."""
        self._beside = beside
        self.budget = budget
        self.size = 0
        self._is_open = True

    def require(self, size: int) -> None:
        """Takes more for new work. Raises `ApiError`."""
        budget = self.budget
        if budget.held + size > budget.limit:
            raise budget.refusal(self._beside + self.size + size)
        if self._is_open:
            budget.held += size
            self.size += size

    def grow(self, size: int) -> None:
        """Takes more for running work. Raises `ApiError`."""
        if self.budget.held + size > self.budget.ceiling:
            raise self.budget.refusal(self._beside + self.size + size)
        self.resize(self.size + size)

    def shrink(self, size: int) -> None:
        self.resize(max(self.size - size, 0))

    def resize(self, size: int) -> None:
        """Counts memory that is already taken, so it never refuses."""
        if self._is_open:
            if self.size - size > _LARGE_BYTES:
                self.budget.keep_for_fork(self.size - size)
            self.budget.held += size - self.size
            self.size = size

    def drop_arriving(self, size: int) -> None:
        """Gives back a body that was still arriving. No forked process keeps it, so it makes room at once."""
        if self._is_open:
            self.budget.held -= size
            self.size -= size

    def transfer(self) -> "Claim":
        """A new claim that owns these bytes, for work that outlives this claim's holder."""
        successor = Claim(self.budget)
        successor.size = self.size
        self.size = 0
        return successor

    def release(self) -> None:
        if self.size > _LARGE_BYTES:
            self.budget.keep_for_fork(self.size)
        self.budget.held -= self.size
        self.size = 0
        self._is_open = False


def unlimited_claim() -> Claim:
    """For a request that no client sent."""
    return Claim(MemoryBudget(sys.maxsize // 2))
