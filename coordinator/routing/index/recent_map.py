"""A bounded map of what was set most recently."""

from typing import Generic, TypeVar

V = TypeVar("V")


class RecentMap(Generic[V]):
    """Keeps at least the last `size` keys and at most twice as many. The older half goes in one step."""

    __slots__ = ("_size", "young", "old")

    def __init__(self, size: int) -> None:
        self._size = size
        self.young: dict[int, V] = {}
        self.old: dict[int, V] = {}

    def get(self, key: int) -> V | None:
        value = self.young.get(key)
        return self.old.get(key) if value is None else value

    def set(self, key: int, value: V) -> None:
        self.young[key] = value
        if len(self.young) >= self._size:
            self.old = self.young
            self.young = {}
