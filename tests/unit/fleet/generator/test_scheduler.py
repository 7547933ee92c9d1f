"""The scheduler and the runner on the sim engine, a step at a time."""

import random
from dataclasses import dataclass, field

import numpy as np
import pytest

from fleet.generator.engine import EngineConfig, Page
from fleet.generator.engines.sim import SimEngine, continuation
from fleet.generator.runner import run_step
from fleet.generator.scheduling.prefix_cache import BlockRemoved, PrefixCache
from fleet.generator.scheduling.scheduler import Scheduler, SchedulerLimits
from fleet.generator.scheduling.sequence import Sequence
from ipc.generation.messages import End, Sampling, Submit
from ipc.routing_key import namespace, token_hashes
from tests.support.engine_conformance import prompt_of

BOUNDS = {
    "vocab_size": 400,
    "max_context": 2000,
    "max_sequences": 8,
    "prefill_chunk": 32,
    "running_tokens": 10_000,
    "cache_blocks": 1000,
}


@dataclass(eq=False)
class Stream:
    submit: Submit
    credit: int
    tokens: list = field(default_factory=list)
    cached_tokens: int = 0
    end: End | None = None
    error: str = ""

    @property
    def writable(self):
        return self.credit > 0

    def emit(self, token, logprobs=None):
        assert self.writable and self.end is None
        self.credit -= 1
        self.tokens.append(token)

    def finish(self, end, error=""):
        self.end, self.error = self.end or end, error


class Engine(SimEngine):
    def __init__(self, model):
        speeds = {"decode_tokens_per_second": 1e12, "prefill_tokens_per_second": 1e12}
        super().__init__(EngineConfig(directory=model, options=speeds))

    @property
    def lengths(self):
        return [len(state.tokens) for state in self._states.values()]


class Loop:
    def __init__(self, model, **bounds):
        self.model, self.engine = model, Engine(model)
        self.scheduler = Scheduler(SchedulerLimits(**{**BOUNDS, **bounds}))

    def add(self, prompt, max_tokens=10, credit=10**6, sampling=None, **fields):
        submit = Submit(stream=0, prompt=prompt, sampling=Sampling(max_tokens=max_tokens, **sampling or {}), **fields)
        sequence = Sequence(Stream(submit, credit), "tiny")
        if early_end := self.scheduler.early_end(sequence):
            sequence.stream.finish(*early_end)
        else:
            self.scheduler.add(sequence)
        return sequence

    def step(self, meanwhile=lambda: None):
        step, bounds = self.scheduler.plan(), self.scheduler.limits
        meanwhile()
        self.scheduler.complete(run_step(self.engine, step))
        assert sum(len(prefill.tokens) for prefill in step.prefill) <= bounds.prefill_chunk
        assert sum(self.engine.lengths) <= bounds.running_tokens and len(self.engine.lengths) <= bounds.max_sequences
        assert len(self.scheduler.cache) <= bounds.cache_blocks
        return step

    def settle(self):
        steps = []
        while step := self.step():
            steps.append(step)
            assert len(steps) < 20_000
        return steps

    def expected(self, sequence):
        submit = sequence.stream.submit
        return continuation(self.model, submit.prompt, submit.sampling.max_tokens)[len(submit.output) :]


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_of_arrivals_pauses_and_cancels_gives_exact_tokens_within_the_bounds(model_dir, seed):
    chance, sequences, cancelled, published = random.Random(seed), [], set(), set()
    loop = Loop(
        model_dir,
        max_sequences=chance.choice([1, 3, 16]),
        prefill_chunk=chance.choice([1, 7, 16, 64]),
        running_tokens=chance.choice([170, 400, 5000]),
        cache_blocks=chance.choice([0, 1, 5, 500]),
    )

    def disturb():
        if chance.random() < 0.15:
            prompt = prompt_of(100, chance.randrange(3))[: chance.randint(1, 100)]
            credit, priority = chance.choice([1, 5, 999]), chance.randint(0, 1)
            sequences.append(loop.add(prompt, chance.randint(1, 70), credit, priority=priority))
        if sequences and chance.random() < 0.3:
            chance.choice(sequences).stream.credit += 4
        if sequences and chance.random() < 0.03:
            cancelled.add(victim := chance.choice(sequences))
            loop.scheduler.remove(victim)

    for _ in range(200):
        loop.step(disturb)
    for sequence in sequences:
        sequence.stream.credit += 999
    loop.settle()
    for sequence in sequences:
        stream, expected = sequence.stream, loop.expected(sequence)
        assert stream.tokens == expected[: len(stream.tokens)]
        assert sequence in cancelled or (stream.tokens, stream.end) == (expected, End.LENGTH)
    assert loop.engine.lengths == []
    for event in loop.scheduler.cache.take_events():
        if isinstance(event, BlockRemoved):
            published -= {*event.block_hashes}
        else:
            assert event.parent_block_hash in {None, *published}
            assert event.block_hashes == token_hashes(event.parent_block_hash or namespace("tiny"), event.token_ids, 16)
            published |= {*event.block_hashes}
    assert len(published) == len(loop.scheduler.cache) and all(block in loop.scheduler.cache for block in published)


def test_a_long_prompt_holds_up_neither_running_streams_nor_a_short_prompt(model_dir):
    loop = Loop(model_dir)
    running = loop.add(prompt_of(5), 100)
    loop.step()
    long, short = loop.add(prompt_of(640, 1)), loop.add(prompt_of(20, 2))
    for _ in range(10):
        loop.step()
    assert (len(running.stream.tokens), long.stream.tokens) == (11, [])
    assert len(short.stream.tokens) >= 9


def test_a_flood_of_short_prompts_does_not_starve_a_long_one(model_dir):
    loop = Loop(model_dir)
    long = loop.add(prompt_of(320), 1)
    for seed in range(1, 22):
        loop.add(prompt_of(32, seed), 1)
        loop.step()
    assert long.stream.end == End.LENGTH


def test_paused_streams_give_way_to_others_and_go_on_later(model_dir):
    loop = Loop(model_dir, max_sequences=2)
    paused = [loop.add(prompt_of(40, seed), 20, credit=3) for seed in (1, 2)]
    loop.settle()
    later = loop.add(prompt_of(40), 20)
    loop.settle()
    assert [len(sequence.stream.tokens) for sequence in (*paused, later)] == [3, 3, 20]
    for sequence in paused:
        sequence.stream.credit = 99
    loop.settle()
    assert all((each.stream.tokens, each.stream.cached_tokens) == (loop.expected(each), 0) for each in paused)


def test_the_queue_goes_by_priority_then_by_arrival(model_dir):
    loop = Loop(model_dir, max_sequences=1)
    first, second, urgent = (loop.add([5], 1, priority=priority) for priority in (0, 0, -1))
    assert [opened for step in loop.settle() for opened in step.open] == [urgent, first, second]


def test_a_prompt_and_its_reply_are_reused_but_not_across_salts(model_dir):
    loop, prompt = Loop(model_dir), prompt_of(40)
    twins = [loop.add(prompt, 30), loop.add(prompt, 30)]
    loop.settle()
    follow_up = loop.add([*prompt, *twins[0].stream.tokens, 7])
    aligned, salted = loop.add(prompt[:32]), loop.add(prompt, cache_salt="other")
    loop.settle()
    assert [each.stream.cached_tokens for each in (*twins, follow_up, aligned, salted)] == [0, 32, 64, 16, 0]


def test_the_one_token_that_a_cache_hit_leaves_is_prefilled_not_decoded(model_dir):
    loop = Loop(model_dir)
    for _ in range(2):
        again = loop.add(prompt_of(33), 1)
        assert not any(step.decode for step in loop.settle())
    assert again.stream.cached_tokens == 32


def test_a_stream_ends_on_its_stop_token_and_counts_earlier_output(model_dir):
    loop, prompt = Loop(model_dir), prompt_of(5)
    whole = continuation(model_dir, prompt, 10)
    stopped = loop.add(prompt, sampling={"stop_token_ids": [whole[3]]})
    resumed, spent = loop.add(prompt, output=whole[:6]), loop.add(prompt, output=whole)
    loop.settle()
    ends = [(each.stream.tokens, each.stream.end) for each in (stopped, resumed, spent)]
    assert ends == [(whole[:4], End.STOP), (whole[6:], End.LENGTH), ([], End.LENGTH)]


@pytest.mark.parametrize("bound", ["max_context", "running_tokens"])
def test_a_stream_ends_where_its_room_does(model_dir, bound):
    loop = Loop(model_dir, **{bound: 50})
    fits, too_long = loop.add(prompt_of(45), 99), loop.add(prompt_of(50))
    loop.settle()
    assert (len(fits.stream.tokens), fits.stream.end, too_long.stream.end) == (5, End.LENGTH, End.REJECTED)
    assert "50 tokens" in too_long.stream.error


def test_bad_requests_and_a_full_queue_are_refused_with_the_cause(model_dir):
    loop = Loop(model_dir, queued_sequences=2)
    bad = [loop.add([]), loop.add([400]), loop.add([-1]), loop.add([5], sampling={"logit_bias": {400: 1}})]
    assert {sequence.stream.end for sequence in bad} == {End.REJECTED} and "logit_bias" in bad[3].stream.error
    assert [loop.add([5]).stream.end for _ in range(3)] == [None, None, End.BUSY]


def test_an_engine_error_fails_only_its_own_sequence(model_dir):
    loop = Loop(model_dir)
    prefill = loop.engine.prefill
    loop.engine.prefill = lambda number, tokens: 1 / 0 if 399 in tokens else prefill(number, tokens)
    poison, healthy = loop.add([399] * 20), loop.add([5, 6])
    loop.settle()
    assert (poison.stream.end, healthy.stream.tokens) == (End.FAILED, loop.expected(healthy))
    assert loop.engine.lengths == [] and len(loop.scheduler.cache) == 0


def test_the_prefill_side_offers_its_cached_prefix_at_once_and_each_page_as_it_is_computed(model_dir):
    loop, prompt, sent = Loop(model_dir), prompt_of(120), []
    loop.add(prompt[:40], 1)
    loop.settle()
    sequence = loop.add(prompt)
    sequence.send_page = lambda start, page: sent.append((start, page.read(0).view(np.int64).tolist()))
    loop.step(lambda: sent.append("planned"))
    assert [entry[0] for entry in sent] == [0, 16, "p", 32, 48]
    loop.settle()
    sent.remove("planned")
    assert [token for _, tokens in sent for token in tokens] == prompt and sequence.stream.tokens == []


def test_the_cache_evicts_the_least_recently_used_leaf():
    cache, page = PrefixCache(4), Page(np.zeros(1))
    for block, parent in [(1, None), (2, 1), (3, None), (4, 3)]:
        cache.insert(block, parent, [block], page)
    assert cache.find(1, None, [1]) is page
    for block in (5, 6):
        cache.insert(block, None, [block], page)
    assert [block for block in range(1, 7) if block in cache] == [1, 3, 5, 6]
    cache.insert(7, 4, [7], page)
    assert 7 not in cache


def test_a_hash_collision_is_no_hit():
    cache = PrefixCache(4)
    cache.insert(1, None, [10], Page(np.zeros(1)))
    assert cache.find(1, None, [11]) is None
