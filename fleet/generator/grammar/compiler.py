"""Checks and compiles grammars on threads of their own, so that no step waits for one, and keeps the checked ones."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from llguidance import LLTokenizer

from fleet.generator.call_queue import CallQueue
from fleet.generator.grammar.checker import GrammarChecker, Verdict
from fleet.generator.grammar.matcher import GrammarMatcher, load_tokenizer
from fleet.generator.sampling import GrammarError
from ipc.generation.messages import End, Grammar

_THREADS = 2
_MAX_WAITING = 1024
_MAX_CACHED = 128
log = logging.getLogger(__name__)


class Refusal(NamedTuple):
    """How a stream ends if its grammar was not compiled."""

    end: End
    error: str


Outcome = GrammarMatcher | Refusal
_FAILED = Refusal(End.FAILED, "The generator could not compile the grammar.")


class Job(NamedTuple):
    """One sequence's need of a matcher."""

    grammar: Grammar
    output: Sequence[int]  # so far
    is_wanted: Callable[[], bool]
    then: Callable[[Outcome], None]  # called in the main loop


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
        # Two pools, so that a known grammar never waits for the check of a new one.
        self._check_threads = ThreadPoolExecutor(_THREADS, "grammar-check")
        self._compile_threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._checkers = [GrammarChecker(directory, vocab_size) for _ in range(_THREADS)]
        # A stack, so that a second child starts only when the first is busy.
        self._idle_checkers = list(self._checkers)
        self._verdicts: OrderedDict[Grammar, Verdict] = OrderedDict()
        self._unchecked: list[Job] = []
        self._checking: set[Grammar] = set()
        self._compiling = 0

    def compile(self, job: Job) -> None:
        if isinstance(self._tokenizer, GrammarError):
            job.then(_rejection(job.grammar, str(self._tokenizer)))
        elif self._compiling + sum(each.is_wanted() for each in self._unchecked) >= _MAX_WAITING:
            job.then(Refusal(End.BUSY, "The generator's queue of grammars is full."))
        elif verdict := self._verdicts.get(job.grammar):
            self._verdicts.move_to_end(job.grammar)
            self._after_check(job, verdict)
        else:
            self._unchecked.append(job)
            self._start_checks()

    def close(self) -> None:
        for threads in self._check_threads, self._compile_threads:
            threads.shutdown(wait=False, cancel_futures=True)
        for checker in self._checkers:
            checker.close()

    def _start_checks(self) -> None:
        self._unchecked = [job for job in self._unchecked if job.is_wanted()]
        for job in self._unchecked:
            if self._idle_checkers and job.grammar not in self._checking:
                self._start_check(job.grammar, self._idle_checkers.pop())

    def _start_check(self, grammar: Grammar, checker: GrammarChecker) -> None:
        self._checking.add(grammar)
        future = self._check_threads.submit(checker.check, grammar)
        future.add_done_callback(lambda done: self._main_loop.post(self._on_checked, grammar, checker, done))

    def _on_checked(self, grammar: Grammar, checker: GrammarChecker, future: Future[Verdict]) -> None:
        self._checking.remove(grammar)
        self._idle_checkers.append(checker)
        jobs = [job for job in self._unchecked if job.grammar == grammar]
        self._unchecked = [job for job in self._unchecked if job.grammar != grammar]
        if error := future.exception():
            log.error("could not check a grammar: %s", error)
            for job in jobs:
                job.then(_FAILED)
        else:
            self._verdicts[grammar] = future.result()
            if len(self._verdicts) > _MAX_CACHED:
                self._verdicts.popitem(last=False)
            for job in jobs:
                self._after_check(job, future.result())
        self._start_checks()

    def _after_check(self, job: Job, verdict: Verdict) -> None:
        if verdict.error:
            job.then(_rejection(job.grammar, verdict.error))
            return
        self._compiling += 1
        future = self._compile_threads.submit(self._compile, job, verdict.source)
        future.add_done_callback(lambda done: self._main_loop.post(self._on_compiled, job, done))

    def _compile(self, job: Job, source: str) -> Outcome:
        """Runs in one of the threads."""
        assert isinstance(self._tokenizer, LLTokenizer)
        if not job.is_wanted():
            return _FAILED
        try:
            return GrammarMatcher(self._tokenizer, source, job.output)
        except GrammarError as error:
            return _rejection(job.grammar, str(error))

    def _on_compiled(self, job: Job, future: Future[Outcome]) -> None:
        self._compiling -= 1
        if error := future.exception():
            log.error("could not compile a grammar: %s", error)
        job.then(_FAILED if error else future.result())


def _rejection(grammar: Grammar, cause: str) -> Refusal:
    return Refusal(End.REJECTED, f"Invalid `{grammar.param}`: {cause.rstrip('.')}.")
