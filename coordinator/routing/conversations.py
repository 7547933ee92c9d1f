"""Remembers which model of a weighted alias each conversation began with, so that new weights move none."""

from coordinator.routing.index.recent_map import RecentMap
from ipc.link import Split

_REMEMBERED = 100_000


class ConversationModels:
    def __init__(self) -> None:
        self._models = RecentMap[str](_REMEMBERED)

    def settle(self, split: Split, chosen: str) -> str:
        """The conversation's model: the one that it had, if the alias still lists that, or else `chosen`."""
        earlier = self._models.get(split.conversation) if split.is_ongoing else None
        model = earlier if earlier is not None and earlier in split.models else chosen
        self._models.set(split.conversation, model)
        return model
