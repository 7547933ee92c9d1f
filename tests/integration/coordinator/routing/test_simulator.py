"""The default policy against `least_load` in virtual time, and the simulator that judges it."""

from dataclasses import replace

import pytest

from fleet.bench.simulate.cluster import Bypass
from fleet.bench.simulate.engine import EngineModel
from fleet.bench.simulate.replay import Replay
from fleet.bench.trace import Row, synthetic_trace

ENGINE = EngineModel()


def engines(*speeds, **model):
    """A speed is a factor, or one for prefill and one for decode."""
    pairs = (speed if isinstance(speed, tuple) else (speed, speed) for speed in speeds)
    return [replace(ENGINE, prefill_rate=7000 * prefill, decode_rate=50 * decode, **model) for prefill, decode in pairs]


def compare(models, rate, stream=True, **traffic):
    replay = Replay(synthetic_trace(1500, rate, **traffic))
    return [replay.run(policy, models, stream).summary() for policy in ("cache_aware", "least_load")]


DECODE_HEAVY = {"input_tokens": 150, "output_tokens": 800}
CASES = {
    "decode-heavy": (engines(*[1] * 8), 8, DECODE_HEAVY),
    "decode-heavy on 64 workers": (engines(*[1] * 64), 40, DECODE_HEAVY),
    "decode-heavy with a system prompt": (engines(*[1] * 8), 8, {**DECODE_HEAVY, "prefix_tokens": 2048}),
    "decode-heavy chats, steep slow-down": (engines(*[1] * 8, slowdown=0.15), 2, {**DECODE_HEAVY, "turns": 5}),
    "no shared prefixes": (engines(*[1] * 8), 10, {"input_tokens": 4000}),
    "no shared prefixes, prefill stalls decode": (engines(*[1] * 4, prefill_chunk=512), 4, {"input_tokens": 4000}),
    "a new system prompt on 32 workers": (engines(*[1] * 32), 30, {"input_tokens": 300, "prefix_tokens": 2048}),
    "unequal speeds": (engines(0.5, 0.5, 1, 1, 2, 2), 6, {}),
    "unequal speeds, decode-heavy": (engines(0.3, 1, 1, 3), 6, DECODE_HEAVY),
    "unequal prefill": (engines((2, 1), (2, 1), (0.6, 1), (0.6, 1)), 5, {}),
    "unequal decode": (engines((1, 0.5), (1, 0.5), (1, 1.5), (1, 1.5)), 5, {}),
    "fast prefill with slow decode": (engines((2, 0.6), (2, 0.6), (0.6, 1.6), (0.6, 1.6)), 5, {}),
}


@pytest.mark.parametrize("stream", [True, False], ids=["streams", "whole replies"])
@pytest.mark.parametrize("case", CASES)
def test_never_more_than_five_percent_worse_than_least_load(case, stream):
    models, rate, traffic = CASES[case]
    ours, least_load = compare(models, rate, stream, **traffic)
    assert ours["ttft_mean"] <= 1.05 * least_load["ttft_mean"]
    assert ours["itl_mean"] <= 1.05 * least_load["itl_mean"]


@pytest.mark.parametrize("speed", [0.02, 1, 50])
def test_chats_get_their_first_token_in_half_the_time_at_any_speed(speed):
    traffic = {"input_tokens": 2500, "turns": 4, "think_seconds": 30 / speed, "prefix_tokens": 1024}
    ours, least_load = compare(engines(*[speed] * 8), 5 * speed, **traffic)
    assert ours["ttft_mean"] < 0.5 * least_load["ttft_mean"]
    assert ours["cache_hits"] > 2 * least_load["cache_hits"]


def test_documents_that_fit_only_all_caches_together_stay_cached():
    models = engines(*[1] * 8, cache_tokens=120_000)
    ours, _ = compare(models, 20, input_tokens=300, output_tokens=100, prefix_tokens=8192, prefixes=64)
    assert ours["cache_hits"] > 0.85


def test_light_traffic_with_one_system_prompt_uses_every_workers_cache():
    traffic = {"input_tokens": 1000, "output_tokens": 10, "turns": 6, "think_seconds": 600, "prefix_tokens": 4096}
    ours, _ = compare(engines(*[1] * 4, cache_tokens=200_000), 0.1, **traffic)
    assert ours["cache_hits"] > 0.85


def test_the_engines_reports_make_up_for_traffic_that_bypasses_the_router():
    replay = Replay(synthetic_trace(1000, 3, input_tokens=4000))
    outside = synthetic_trace(70, 0.175, input_tokens=20_000, seed=1)  # half of the first engine's capacity
    blind, reported, informed = (
        replay.run("cache_aware", engines(*[1] * 4), bypass=Bypass(rows=outside, router_sees=sees)).summary()
        for sees in ("nothing", "load", "everything")
    )
    assert reported["ttft_mean"] < 1.15 * informed["ttft_mean"] < blind["ttft_mean"]


def test_the_engine_model_matches_a_case_worked_by_hand():
    rows = [Row(0, 1024, 11, [1, 2]), Row(0, 2048, 1, [1, 2, 3, 4]), Row(100_000, 1024, 1, [1, 2])]
    model = EngineModel(cache_tokens=512, prefill_rate=1024, decode_rate=10, prefill_chunk=1024)
    result = Replay(rows).run("round_robin", [model])
    assert result.first_token_seconds == pytest.approx([0.5, 1, 2.5])
    assert result.cache_hits == 0.25
    # Steps take 1.1 s for the 1.5 s of the second prefill, and 0.1 s after it.
    assert result.inter_token_seconds == pytest.approx([(1.5 + (10 - 1.5 / 1.1) * 0.1) / 10])
