"""The models of other nodes' generators that this node's frontends cannot tokenize for yet. No I/O."""

from collections.abc import Callable, Iterable

from ipc.child import NeedsTokenizers, ProcessTable


class MissingTokenizers:
    """Asks the supervisor for the tokenizers that are needed and not loaded."""

    def __init__(self, loaded: Iterable[str], request: Callable[[NeedsTokenizers], None]) -> None:
        self.missing: tuple[str, ...] = ()
        self._loaded = frozenset(loaded)
        self._configured = self._loaded
        self._request = request
        self._old_frontends: set[int] = set()

    def configure(self, models: Iterable[str], table: ProcessTable) -> None:
        """New settings reach us before any frontend, so `models` count as loaded once today's frontends drain."""
        self._configured = frozenset(models)
        self._old_frontends = _accepting_frontends(table)

    def update(self, needed: set[str], table: ProcessTable) -> bool:
        """True when `missing` has changed."""
        if self._old_frontends.isdisjoint(_accepting_frontends(table)):
            self._loaded = self._configured
        missing = tuple(sorted(needed - self._loaded))
        if missing == self.missing:
            return False
        self.missing = missing
        self._request(NeedsTokenizers(missing))
        return True


def _accepting_frontends(table: ProcessTable) -> set[int]:
    return {p.pid for p in table.processes if p.role == "frontend" and p.pid and p.state != "draining"}
