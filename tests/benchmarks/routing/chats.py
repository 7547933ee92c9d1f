"""Seeded multi-turn chats. The assistant's turns are scripted, so every gateway gets the same prompts."""

from dataclasses import dataclass
from random import Random

from tests.support.agent_traffic import prose

_USERS = 24  # Each has one chat at a time.
_CHATS_PER_USER = 2
_SYSTEM_PROMPTS = 3
_SYSTEM_BYTES = 600
_TURNS = (3, 8)
_QUESTION_BYTES = (100, 600)
_ANSWER_BYTES = (200, 600)
_THINK_SECONDS = 1.5  # the mean pause before a request


@dataclass(frozen=True)
class Turn:
    """One request, with the whole chat so far."""

    pause_seconds: float
    messages: list[dict[str, str]]


def users_turns(seed: int) -> list[list[Turn]]:
    """For each user, the turns of one chat after another."""
    random = Random(seed)
    system_prompts = [prose(random, _SYSTEM_BYTES) for _ in range(_SYSTEM_PROMPTS)]
    return [
        [turn for _ in range(_CHATS_PER_USER) for turn in _chat(random, random.choice(system_prompts))]
        for _ in range(_USERS)
    ]


def _chat(random: Random, system_prompt: str) -> list[Turn]:
    messages = [{"role": "system", "content": system_prompt}]
    turns = []
    for _ in range(random.randint(*_TURNS)):
        messages.append({"role": "user", "content": prose(random, random.randint(*_QUESTION_BYTES))})
        turns.append(Turn(random.expovariate(1 / _THINK_SECONDS), list(messages)))
        messages.append({"role": "assistant", "content": prose(random, random.randint(*_ANSWER_BYTES))})
    return turns
