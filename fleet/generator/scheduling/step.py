"""One step of the engine: what the scheduler asks for, and what came of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fleet.generator.engine import Page
from fleet.generator.sampling import Sampled
from fleet.generator.scheduling.sequence import Sequence


class Prefill(NamedTuple):
    """A chunk of one sequence's tokens, and whether to sample after it."""

    sequence: Sequence
    tokens: list[int]
    sample: bool


class Save(NamedTuple):
    """A range of one sequence's tokens whose KV is to be saved as a page."""

    sequence: Sequence
    start: int
    end: int


@dataclass(slots=True)
class Step:
    """The engine calls of one step. They run in the order of the fields."""

    close: list[Sequence] = field(default_factory=list)
    open: list[Sequence] = field(default_factory=list)
    load: list[tuple[Sequence, list[Page]]] = field(default_factory=list)
    decode: list[Sequence] = field(default_factory=list)  # each with its last token
    prefill: list[Prefill] = field(default_factory=list)
    save: list[Save] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.decode or self.prefill or self.load or self.open or self.close or self.save)


@dataclass(slots=True)
class StepResult:
    """The tokens and pages that a step yielded, and the sequences that failed in it."""

    sampled: list[tuple[Sequence, Sampled]] = field(default_factory=list)
    saved: list[tuple[Save, Page]] = field(default_factory=list)
    failed: dict[Sequence, str] = field(default_factory=dict)  # through the engine's fault
    rejected: dict[Sequence, str] = field(default_factory=dict)  # through the request's fault
