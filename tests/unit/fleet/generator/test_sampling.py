import numpy as np
import pytest

from fleet.generator.sampling import Sampler
from ipc.generation.messages import Sampling

# Spread over several of the sampler's groups, with the last one partly filled.
TOKENS, CHANCES = [3, 300, 301, 699], [0.5, 0.3, 0.15, 0.05]


def logits_of(tokens=TOKENS, chances=CHANCES):
    logits = np.full(700, -np.inf, np.float32)
    logits[tokens] = np.log(chances)
    return logits


def sampler(prompt=(1,), output=(), **sampling):
    return Sampler(Sampling(max_tokens=9, **sampling), prompt, output)


def draw(sampler, logits, count):
    return [sampler.sample(logits)[0] for _ in range(count)]


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, np.square(CHANCES)),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 1e-44}, [1, 0, 0, 0]),
        ({"top_k": 2}, [0.5, 0.3, 0, 0]),
        ({"top_k": 10**9}, CHANCES),
        ({"top_p": 0.9}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0.0}, [1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"min_p": 0.5}, [0.5, 0.3, 0, 0]),
        ({"logit_bias": {3: -100, 699: float(np.log(3))}}, [0, 0.3, 0.15, 0.15]),
    ],
)
def test_tokens_come_as_often_as_they_should(sampling, weights):
    drawn = draw(sampler(seed=1, **sampling), logits_of(), 1500)
    shares, expected = np.array([drawn.count(token) for token in TOKENS]) / 1500, np.array(weights) / sum(weights)
    np.testing.assert_allclose(shares, expected, atol=0.04)
    assert list(shares == 0) == list(expected == 0) and set(drawn) <= set(TOKENS)


def test_a_resumed_stream_goes_on_as_the_first_would_have():
    logits = np.random.default_rng(0).normal(size=40).astype(np.float32)
    sampling = {"seed": 2**64 - 1, "presence_penalty": 0.4, "frequency_penalty": 0.7, "repetition_penalty": 1.3}
    whole = draw(sampler([5, 6, 7], **sampling), logits, 60)
    assert draw(sampler([5, 6, 7], whole[:25], **sampling), logits, 35) == whole[25:]
    assert draw(sampler([5, 6, 7], **{**sampling, "seed": 3}), logits, 60) != whole


def test_rounding_noise_in_the_logits_leaves_the_tokens_alone():
    random = np.random.default_rng(0)
    logits = random.normal(size=50_000).astype(np.float32)
    noisy = logits + random.normal(scale=1e-4, size=50_000).astype(np.float32)
    assert draw(sampler(), noisy, 200) == draw(sampler(), logits, 200)


@pytest.mark.parametrize(
    ("penalty", "prompt", "output", "expected"),
    [
        ({"presence_penalty": 0.6}, [3], [], 3),
        ({"presence_penalty": 0.6}, [1], [3], 300),
        ({"presence_penalty": 0.3}, [1], [3, 3], 3),
        ({"frequency_penalty": 0.3}, [3, 3], [3], 3),
        ({"frequency_penalty": 0.3}, [1], [3, 3], 300),
        ({"repetition_penalty": 2.0}, [3], [], 300),
        ({"repetition_penalty": 1e300}, [3], [300], 301),
    ],
)
def test_penalties_tell_the_prompt_from_the_output(penalty, prompt, output, expected):
    assert sampler(prompt, output, temperature=0, **penalty).sample(logits_of())[0] == expected


def test_logprobs_are_the_model_s_own_and_finite():
    token, logprobs = sampler(temperature=0, logit_bias={301: 5}, logprobs=5).sample(logits_of() + 7)
    assert (token, logprobs.top_tokens[:4]) == (301, TOKENS)
    assert logprobs.logprob == pytest.approx(np.log(0.15), abs=1e-5)
    assert logprobs.top_logprobs == pytest.approx([*np.log(CHANCES), -9999], abs=1e-5)
    assert sampler(logprobs=0).sample(logits_of())[1].top_tokens == []
    assert sampler().sample(logits_of())[1] is None


def test_broken_logits_raise_rather_than_give_a_token():
    with pytest.raises(FloatingPointError):
        sampler(temperature=0).sample(np.array([1, np.nan], np.float32))


def test_no_stop_token_comes_before_min_tokens_even_in_a_resumed_sequence():
    sampling = Sampling(max_tokens=9, temperature=0, stop_token_ids=[3, 10**6])
    assert draw(Sampler(sampling, [1], [], min_tokens=3), logits_of(), 4) == [300, 300, 300, 3]
    assert draw(Sampler(sampling, [1], [300, 300], min_tokens=3), logits_of(), 2) == [300, 3]
    chooser = Sampler(sampling, [1], [], min_tokens=1)
    assert [chooser.forced(3, 700)[0] == 3 for _ in range(2)] == [False, True]


@pytest.mark.parametrize("temperature", [0, 0.01, 1])
def test_an_allowed_token_is_drawn_even_if_the_model_rules_all_of_them_out(temperature):
    sampling = Sampling(max_tokens=9, temperature=temperature, top_p=0.9, stop_token_ids=[0, *TOKENS])
    assert not {0, *TOKENS} & set(draw(Sampler(sampling, [1], [], min_tokens=9), logits_of(), 9))
