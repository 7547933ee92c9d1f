"""What the soak takes for a leak, over an hour's 1,200 samples."""

import random

import pytest

from tests.soak.growth import descriptor_leak, memory_leak

ROUNDS = range(1200)


def noisy(level, noise):
    rng = random.Random(1)
    return [round(level(number)) + rng.randint(0, noise) for number in ROUNDS]


@pytest.mark.parametrize(
    ("kilobytes", "leaks"),
    [
        pytest.param(lambda number: 0, False, id="flat"),
        pytest.param(lambda number: 100 * min(number, 290), False, id="a cache that fills in the warm-up"),
        pytest.param(lambda number: 2000 * (number > 700), False, id="one step of the allocator"),
        pytest.param(lambda number: 50_000 * (number % 100 == 0), False, id="peaks"),
        pytest.param(lambda number: 1.2 * number, True, id="1.2 KB a round"),
        pytest.param(lambda number: 1000 * (number // 250), True, id="a leak in steps"),
        pytest.param(lambda number: 50 * max(0, number - 800), True, id="a fast leak that begins late"),
    ],
)
def test_memory(kilobytes, leaks):
    assert bool(memory_leak(noisy(kilobytes, 300))) == leaks


@pytest.mark.parametrize(
    ("count", "noise", "leaks"),
    [
        pytest.param(lambda number: 30, 10, False, id="pooled connections"),
        pytest.param(lambda number: 30 + (number > 100), 0, False, id="a file opened in the warm-up"),
        pytest.param(lambda number: 30 + (number > 700), 0, True, id="one descriptor of a quiet process"),
        pytest.param(lambda number: 30 + number // 20, 10, True, id="one a minute among pooled connections"),
    ],
)
def test_descriptors(count, noise, leaks):
    assert bool(descriptor_leak(noisy(count, noise))) == leaks
