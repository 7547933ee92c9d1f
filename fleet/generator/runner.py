"""Carries out the scheduler's steps on an engine. A call that raises fails only the sequences in it."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from fleet.generator.engine import Engine, KvBytes, Page, Prediction
from fleet.generator.sampling import GrammarError
from fleet.generator.scheduling.sequence import Sequence
from fleet.generator.scheduling.step import Step, StepResult

_PAGE_WAIT_SECONDS = 30
log = logging.getLogger(__name__)


def run_step(engine: Engine, step: Step) -> StepResult:
    result = StepResult()
    failed = result.failed
    vocab_size = engine.info.vocab_size
    for sequence in step.close:
        with _fail_on_error(result, sequence):
            engine.close(sequence.number)
    for sequence in step.open:
        with _fail_on_error(result, sequence):
            engine.open(sequence.number)
    for sequence, pages in step.load:
        if sequence not in failed:
            with _fail_on_error(result, sequence):
                engine.load_kv(sequence.number, [_read(page) for page in pages])
    if batch := [sequence for sequence in step.decode if sequence not in failed] if failed else step.decode:
        with _fail_on_error(result, *batch):
            last_tokens = [sequence.tokens[-1] for sequence in batch]
            prediction = engine.decode([sequence.number for sequence in batch], last_tokens)
            _sample(batch, prediction, vocab_size, result)
    for sequence, tokens, sample in step.prefill:
        if sequence not in failed:
            with _fail_on_error(result, sequence):
                prediction = engine.prefill(sequence.number, tokens)
                if sample:
                    _sample([sequence], prediction, vocab_size, result)
    for save in step.save:
        if save.sequence not in failed:
            with _fail_on_error(result, save.sequence):
                result.saved.append((save, engine.save_kv(save.sequence.number, save.start, save.end)))
    return result


@contextmanager
def _fail_on_error(result: StepResult, *sequences: Sequence) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _fail(result, sequences, error)


def _fail(result: StepResult, sequences: Collection[Sequence], error: Exception) -> None:
    log.error("the engine failed on %d sequence(s)", len(sequences), exc_info=error)
    # Tell the client only the error's type. In a batch, its text could quote another client's tokens.
    result.failed.update(dict.fromkeys(sequences, f"The engine failed with {type(error).__name__}."))


def _read(page: Page) -> KvBytes:
    data = page.read(_PAGE_WAIT_SECONDS)
    if data is None:
        raise TimeoutError(f"a saved page was not written within {_PAGE_WAIT_SECONDS} s")
    return data


def _sample(batch: list[Sequence], prediction: Prediction, vocab_size: int, result: StepResult) -> None:
    has_logits = prediction.ndim > 1
    for sequence, row in zip(batch, prediction if has_logits else prediction.tolist(), strict=True):
        sampler = sequence.sampler
        try:
            result.sampled.append((sequence, sampler.sample(row) if has_logits else sampler.forced(row, vocab_size)))
        except GrammarError as error:
            result.rejected[sequence] = f"The reply cannot go on within its grammar: {error}."
        except Exception as error:
            _fail(result, [sequence], error)
