"""Gives the memory of a burst back to the system, which glibc would otherwise keep for the next one."""

import ctypes

from frontends.memory.budget import MemoryBudget

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
# A block this large is a mapping of its own, which is returned when it is freed. Smaller ones reuse warm pages.
_MAPPED_BYTES = 4 * 2**20
_SPARE_BYTES = 16 * 2**20


class Heap:
    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._peak = 0  # since the last trim
        self._libc = ctypes.CDLL(None)
        self._libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES)
        self._libc.mallopt(_M_TRIM_THRESHOLD, _SPARE_BYTES)
        self._libc.mallopt(_M_ARENA_MAX, 1)  # A trim leaves the spare end of each thread's own heap alone.

    def tick(self, now: float) -> None:
        """Returns the free pages inside the heap once requests hold much less than they did, or nothing."""
        held = self._budget.held
        self._peak = max(self._peak, held)
        if not held or self._peak - held > _SPARE_BYTES:
            self._peak = held
            self._libc.malloc_trim(ctypes.c_size_t(0))
