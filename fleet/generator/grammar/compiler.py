"""Compiles grammars on threads of their own, so that no step waits for one, and keeps the results."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from queue import LifoQueue
from typing import NamedTuple

from llguidance import LLTokenizer

from fleet.generator.call_queue import CallQueue
from fleet.generator.grammar.checker import MAX_CPU_SECONDS, GrammarChecker
from fleet.generator.grammar.matcher import CompiledGrammar, load_tokenizer
from fleet.generator.sampling import GrammarError
from ipc.generation.messages import End, Grammar

_THREADS = 2
_MAX_WAITING = 1024
_MAX_CACHED = 128
# llguidance does not tell a grammar's memory, which grows with its time to compile. So that time bounds the cache too.
_MAX_CACHED_SECONDS = 2 * MAX_CPU_SECONDS
log = logging.getLogger(__name__)


class Refusal(NamedTuple):
    """How a stream ends if its grammar was not compiled."""

    end: End
    error: str


Outcome = CompiledGrammar | Refusal


class _Entry(NamedTuple):
    outcome: Outcome
    cpu_seconds: float = 0.0


class GrammarCompiler:
    """Only the main loop calls it."""

    def __init__(self, directory: Path, vocab_size: int, main_loop: CallQueue) -> None:
        self._main_loop = main_loop
        self._tokenizer: LLTokenizer | GrammarError
        try:
            # Load it before serving, because the load would stall every running stream.
            self._tokenizer = load_tokenizer(directory, vocab_size)
        except GrammarError as error:
            log.warning("%s", error)
            self._tokenizer = error
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._checkers = [GrammarChecker(directory, vocab_size) for _ in range(_THREADS)]
        # Last in, first out, so that a second child starts only when the first is busy.
        self._idle_checkers: LifoQueue[GrammarChecker] = LifoQueue()
        for checker in self._checkers:
            self._idle_checkers.put(checker)
        self._cache: OrderedDict[Grammar, _Entry] = OrderedDict()
        self._waiting: dict[Grammar, list[Callable[[Outcome], None]]] = {}

    def compile(self, grammar: Grammar, then: Callable[[Outcome], None]) -> None:
        """Calls `then` in the main loop: at once, if the grammar is cached."""
        if entry := self._cache.get(grammar):
            self._cache.move_to_end(grammar)
            then(entry.outcome)
        elif sum(map(len, self._waiting.values())) >= _MAX_WAITING:
            then(Refusal(End.BUSY, "The generator's queue of grammars is full."))
        elif grammar in self._waiting:
            self._waiting[grammar].append(then)
        else:
            self._waiting[grammar] = [then]
            future = self._threads.submit(self._compile, grammar)
            future.add_done_callback(lambda done: self._main_loop.post(self._on_done, grammar, done))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for checker in self._checkers:
            checker.close()

    def _compile(self, grammar: Grammar) -> _Entry:
        """Runs in one of the threads."""
        if isinstance(self._tokenizer, GrammarError):
            return _rejection(grammar, str(self._tokenizer))
        checker = self._idle_checkers.get()
        try:
            verdict = checker.check(grammar)
        finally:
            self._idle_checkers.put(checker)
        if verdict.error:
            return _rejection(grammar, verdict.error)
        return _Entry(CompiledGrammar(self._tokenizer, verdict.source), verdict.cpu_seconds)

    def _on_done(self, grammar: Grammar, future: Future[_Entry]) -> None:
        if error := future.exception():
            log.error("could not compile a grammar: %s", error)
            entry = _Entry(Refusal(End.FAILED, "The generator could not compile the grammar."))
        else:
            entry = future.result()
            self._store(grammar, entry)
        for then in self._waiting.pop(grammar):
            then(entry.outcome)

    def _store(self, grammar: Grammar, entry: _Entry) -> None:
        cache = self._cache
        cache[grammar] = entry
        while len(cache) > _MAX_CACHED or sum(each.cpu_seconds for each in cache.values()) > _MAX_CACHED_SECONDS:
            cache.popitem(last=False)


def _rejection(grammar: Grammar, cause: str) -> _Entry:
    return _Entry(Refusal(End.REJECTED, f"Invalid `{grammar.param}`: {cause.rstrip('.')}."))
