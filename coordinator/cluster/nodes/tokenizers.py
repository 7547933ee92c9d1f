"""The models of other nodes' generators that this node's frontends cannot tokenize for yet. No I/O."""

from collections.abc import Callable, Iterable

from ipc.child import NeedsTokenizers


class MissingTokenizers:
    """Asks the supervisor for the tokenizers that are needed and not loaded."""

    def __init__(self, loaded: Iterable[str], request: Callable[[NeedsTokenizers], None]) -> None:
        self.missing: tuple[str, ...] = ()
        self._loaded = frozenset(loaded)
        self._request = request

    def configure(self, models: Iterable[str]) -> None:
        self._loaded = frozenset(models)

    def update(self, needed: set[str]) -> bool:
        """True when `missing` has changed."""
        missing = tuple(sorted(needed - self._loaded))
        if missing == self.missing:
            return False
        self.missing = missing
        self._request(NeedsTokenizers(missing))
        return True
