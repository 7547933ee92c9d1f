"""A bounded map of what was set most recently."""

from typing import Generic, TypeVar

V = TypeVar("V")


class RecentMap(Generic[V]):
    """Keeps at least the last `size` keys and at most twice as many. The older half goes in one step."""

    __slots__ = ("_size", "_young", "_old")

    def __init__(self, size: int) -> None:
        self._size = size
        self._young: dict[int, V] = {}
        self._old: dict[int, V] = {}

    def get(self, key: int) -> V | None:
        value = self._young.get(key)
        return self._old.get(key) if value is None else value

    def set(self, key: int, value: V) -> None:
        self._young[key] = value
        if len(self._young) >= self._size:
            self._old = self._young
            self._young = {}
