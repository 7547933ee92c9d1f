"""What every engine must do. A test class inherits these tests and provides their fixtures."""

import random

import numpy as np
import pytest

from fleet.generator.engine import Page
from ipc import metrics
from ipc.generation.messages import End
from tests.support.generator_process import Rig


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(3, 300), k=length)


def assert_same(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=2e-3, rtol=0)


def alone(engine, tokens):
    engine.open(999)
    try:
        return engine.prefill(999, tokens)
    finally:
        engine.close(999)


class ComputesAlike:
    """Needs an `engine` fixture."""

    def test_a_prediction_depends_on_the_first_token_too(self, engine):
        assert not np.allclose(alone(engine, [5, 9, 11]), alone(engine, [6, 9, 11]), atol=1e-2)

    def test_chunks_give_what_one_prefill_gives(self, engine):
        tokens = prompt_of(50)
        engine.open(1)
        for start, end in [(0, 1), (1, 18), (18, 19), (19, 50)]:
            assert_same(engine.prefill(1, tokens[start:end]), alone(engine, tokens[:end]))
        engine.close(1)

    def test_any_batch_in_any_order_gives_what_each_sequence_gives_alone(self, engine):
        chance, texts, numbers = random.Random(1), {}, iter(range(100))
        for _ in range(14):
            while len(texts) < 5:
                number = next(numbers)
                texts[number] = prompt_of(chance.choice([0, 1, 7, 30, 300]), number)
                engine.open(number)
                if texts[number]:
                    engine.prefill(number, texts[number])
            batch = chance.sample(list(texts), chance.randint(1, 5))
            for _ in range(2):
                tokens = prompt_of(len(batch), chance.random())
                prediction = engine.decode(batch, tokens)
                for number, token in zip(batch, tokens, strict=True):
                    texts[number].append(token)
            assert_same(prediction, np.concatenate([alone(engine, texts[number]) for number in batch]))
            if chance.random() < 0.6:
                engine.close(number := chance.choice(list(texts)))
                del texts[number]
        for number in texts:
            engine.close(number)


class Conformance(ComputesAlike):
    """Needs an `engine` fixture, and `settings`: those of a generator with the same engine."""

    def test_saved_pages_outlive_their_sequence_and_stand_in_for_its_tokens(self, engine):
        tokens = prompt_of(45)
        engine.open(1)
        engine.prefill(1, tokens[:38])
        engine.decode([1], tokens[38:39])
        pages = [engine.save_kv(1, start, end) for start, end in [(0, 16), (16, 32), (32, 39)]]
        engine.close(1)
        alone(engine, prompt_of(60, seed=2))
        assert all(isinstance(page, Page) for page in pages)
        data = [page.read(10) for page in pages]
        assert [page.size for page in pages] == [count * engine.info.kv_bytes_per_token for count in (16, 16, 7)]
        engine.open(2)
        engine.load_kv(2, data[:1])
        engine.load_kv(2, data[1:])
        assert_same(engine.decode([2], tokens[39:40]), alone(engine, tokens[:40]))
        assert_same(engine.prefill(2, tokens[40:]), alone(engine, tokens))
        engine.close(2)

    @pytest.mark.timeout(300)
    def test_caching_batching_resuming_and_a_hand_off_leave_the_tokens_unchanged(self, settings, tmp_path):
        prompt, sampled = prompt_of(70), {"temperature": 0.9, "seed": 7, "frequency_penalty": 0.5}
        with Rig(tmp_path, settings["directory"]) as rig:
            for name in ("prefill-0", "decode-0"):
                rig.launch(name, **settings, batching={"prefill_chunk": 24})
            rig.wait_ready("prefill-0", "decode-0")
            greedy = rig.generate("prefill-0", prompt, 30, cache_salt="apart")
            seeded = rig.generate("prefill-0", prompt, 30, cache_salt="apart", sampling=sampled)
            assert (greedy.end, len(greedy.tokens), greedy.cached_tokens) == (End.LENGTH, 30, 0)
            assert seeded.cached_tokens == 64

            others = [rig.submit("decode-0", prompt_of(20, seed), 40) for seed in range(1, 4)]
            prefill, decode = rig.hand_off("prefill-0", "decode-0", prompt, 30)
            rig.finish(prefill, decode)
            assert (prefill.end, prefill.tokens, decode.tokens) == (End.STOP, [], greedy.tokens)
            assert rig.metric(metrics.KV_TRANSFER_BYTES, "shm") > 0

            resumed = rig.generate("decode-0", prompt, 30, output=seeded.tokens[:11], sampling=sampled)
            assert resumed.tokens == seeded.tokens[11:]
            rig.finish(*others)
