"""The models of other nodes' generators that this node's frontends cannot tokenize for yet. No I/O."""

from collections.abc import Callable, Iterable

from ipc.child import NeedsTokenizers, ProcessTable


class MissingTokenizers:
    def __init__(self, loaded: Iterable[str], ask: Callable[[NeedsTokenizers], None]) -> None:
        self.missing: tuple[str, ...] = ()
        self._loaded = self._coming = frozenset(loaded)
        self._ask = ask
        self._outdated: set[int | None] = set()

    def configure(self, models: Iterable[str], process_table: ProcessTable) -> None:
        """New settings reach us before they reach any frontend, so they count once today's frontends have gone."""
        self._coming, self._outdated = frozenset(models), _accepting(process_table)

    def update(self, needed: set[str], process_table: ProcessTable) -> None:
        if self._outdated.isdisjoint(_accepting(process_table)):
            self._loaded = self._coming
        if (missing := tuple(sorted(needed - self._loaded))) != self.missing:
            self.missing = missing
            self._ask(NeedsTokenizers(missing))


def _accepting(process_table: ProcessTable) -> set[int | None]:
    return {p.pid for p in process_table.processes if p.role == "frontend" and p.pid and p.state != "draining"}
