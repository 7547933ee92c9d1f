"""The default policy, its index and what it learns."""

import gc
from collections import Counter, defaultdict
from math import inf
from random import Random

import pytest

from coordinator.routing import explain
from coordinator.routing.index import prefix_filter, prefix_index
from coordinator.routing.index.sampling import tokens_in
from coordinator.routing.policies.cache_aware.policy import CacheAware
from ipc.link import Outcome
from ipc.routing_key import RoutingKey, namespace, token_key
from tests.support.router import MODEL, Rig, prompt, text, worker, workers

SYSTEM = text("system", 2000)


@pytest.mark.parametrize("count", [8, 512])
def test_each_turn_of_a_conversation_finds_its_history(count):
    rig, homes = Rig(count), {}
    for name in range(30):
        homes[name] = rig.serve(prompt(text(name, 3000))).worker
    for turns in (1, 2):
        for name in reversed(range(30)):
            answer = rig.serve(prompt(text(name, 3000), *(text((name, n), 500) for n in range(turns))))
            assert (answer.worker, answer.cached_tokens) == (homes[name], 2501 + 500 * turns)


def test_namespaces_share_nothing():
    rig = Rig(1)
    seeds = [namespace(MODEL), namespace("n"), namespace(MODEL, lora="x"), namespace(MODEL, cache_salt="x")]
    assert [rig.serve(prompt(SYSTEM, seed=seed)).cached_tokens for seed in seeds * 2] == [0] * 4 + [2001] * 4


@pytest.mark.parametrize("shared", [16, 1000, 1030, 5000, 70_000])
def test_a_token_match_is_never_over_and_at_most_a_thirtieth_under(shared):
    rig, tokens = Rig(1), list(range(100_000))
    rig.serve(token_key(1, tokens, 16))
    cached = rig.serve(token_key(1, [*tokens[:shared], *[0] * 999], 16)).cached_tokens
    assert shared * 29 / 30 - 16 < cached <= shared


def test_hashes_with_no_size_still_attract():
    rig = Rig(4)
    assert len({rig.serve(RoutingKey(0, [1, 2, 3, 4 + n])).worker for n in range(8)}) == 1


def test_booked_prefill_counts_until_the_first_token():
    rig = Rig(2)
    long = rig.select(RoutingKey(50_000))
    assert {rig.select(RoutingKey(100)).worker for _ in range(3)} == {"w1"}
    rig.first_token(long)
    assert rig.select(RoutingKey(100)).worker == "w0"


@pytest.mark.parametrize("stream", [True, False])
def test_booked_prefill_runs_down_at_the_learnt_rate(stream):
    rig = Rig(1)
    sampled = rig.select(RoutingKey(2000))
    rig.wait(2)
    rig.first_token(sampled)
    rig.finish(sampled)
    rig.select(RoutingKey(10_000), stream=stream)
    rig.wait(4)
    assert (rig.stat("prefill_tokens_per_second"), rig.stat("pending_tokens")) == (1000, 6000)
    rig.wait(9)
    assert rig.stat("pending_tokens") == (3000 if stream else 0), "a first token that is late counts again"


@pytest.mark.parametrize("role", ["any", "context"])
@pytest.mark.parametrize("stream", [True, False])
def test_pending_tokens_never_exceed_the_prompts_that_await_a_first_token(stream, role):
    rig = Rig(1)
    sampled = rig.select(RoutingKey(2000), role)
    rig.wait(0.05)
    rig.first_token(sampled)
    rig.finish(sampled)
    for stalled in range(1, 20):
        answer = rig.select(RoutingKey(2), role, stream=stream)
        (candidate,) = rig.router.explain(answer.req_id)["selections"][0]["candidates"]
        assert candidate["pending_tokens"] <= 2 * (stalled - 1)
        rig.wait(9)
        assert rig.stat("pending_tokens") == (2 * stalled if stream or role == "context" else 0)


def test_the_prefill_rate_is_learnt_with_no_first_tokens():
    rig, random = Rig(1), Random(0)
    for _ in range(400):
        tokens, output = random.randint(100, 20_000), random.randint(1, 300)
        answer = rig.select(RoutingKey(tokens), stream=False)
        rig.wait(tokens / 2000 + output * 0.02)
        rig.finish(answer, prompt_tokens=tokens, completion_tokens=output)
    assert rig.stat("prefill_tokens_per_second") == pytest.approx(2000, rel=0.1)


def test_noise_does_not_set_equal_workers_apart():
    rig, random, served = Rig(4), Random(0), Counter()
    for _ in range(800):
        answer = rig.select(RoutingKey(200))
        rig.wait(0.01 * random.lognormvariate(0, 0.5))
        rig.first_token(answer)
        rig.wait(0.1 * random.lognormvariate(0, 0.5))
        rig.finish(answer, prompt_tokens=200, completion_tokens=10)
        served[answer.worker] += 1
    assert min(served[f"w{n}"] for n in range(4)) > 150


@pytest.mark.parametrize("outcome", [Outcome.CANCELLED, Outcome.FAILED, Outcome.REJECTED])
def test_prefixes_are_taken_back_only_before_the_first_token(outcome):
    rig = Rig(1)
    rig.serve(prompt(text("a", 512)))
    key = prompt(text("a", 512), text("b", 2000))
    rig.finish(rig.select(key), outcome)
    again = rig.select(key)
    rig.first_token(again)
    rig.finish(again, outcome)
    assert (again.cached_tokens, rig.select(key).cached_tokens) == (513, key.num_tokens)


@pytest.mark.parametrize("second_outcome", [Outcome.OK, Outcome.CANCELLED])
@pytest.mark.parametrize("order", [1, -1])
def test_a_prefix_that_two_booked_stays_only_if_one_succeeds(second_outcome, order):
    rig, key = Rig(1), prompt(SYSTEM)
    for answer, outcome in [(rig.select(key), Outcome.CANCELLED), (rig.select(key), second_outcome)][::order]:
        rig.finish(answer, outcome)
    assert bool(rig.select(key).cached_tokens) == (second_outcome == Outcome.OK)


@pytest.mark.parametrize("first_tokens", [True, False])
def test_one_system_prompt_makes_no_hot_spot(first_tokens):
    rig = Rig(8)
    for n in range(96):
        answer = rig.select(prompt(SYSTEM, text(n, 50)))
        if first_tokens:
            rig.first_token(answer)
    assert min(rig.loads()) >= 10


def test_one_system_prompt_spreads_even_over_an_idle_fleet():
    rig = Rig(4)
    chosen = [rig.serve(prompt(SYSTEM, text(n, 1000))).worker for n in range(250)]
    assert set(Counter(chosen[-40:]).values()) == {10}


def test_a_worker_that_joins_a_busy_pool_gets_its_share_and_no_flood():
    rig = Rig(7)
    for n in range(7 * 30):
        rig.first_token(rig.select(prompt(SYSTEM, text(n, 300))))
    rig.set_workers(*workers(8))
    for n in range(40):
        rig.first_token(rig.select(prompt(SYSTEM, text(-n, 300))))
    assert 5 <= rig.loads()[7] <= 10


def test_a_decode_worker_is_chosen_by_load_and_then_by_cache():
    rig = Rig([worker("p", role="context"), worker("d0", role="generation"), worker("d1", role="generation")])
    key = prompt(SYSTEM)
    home = rig.serve(key).worker
    assert rig.serve(key).worker == home
    for _ in range(8):
        rig.select(pinned=home)
    assert rig.select(key).worker != home


@pytest.mark.parametrize("capacity", [0, 20, 150])
def test_cache_capacity_is_learnt_from_replies(capacity):
    rig, random, cache, wrong = Rig(1), Random(0), [], 0
    for number in range(1500):
        name = random.randrange(max(0, number - 400), number + 1) // 2
        answer, hit = rig.select(prompt(text(name, 1000))), name in cache
        cache = [name, *(other for other in cache if other != name)][:capacity]
        rig.wait(1)
        rig.finish(answer, prompt_tokens=700, cached_tokens=688 * hit)
        wrong += number >= 1000 and bool(answer.cached_tokens) != hit
    assert wrong < 50


def test_a_worker_is_taken_to_have_its_pools_cache_until_it_shows_more():
    rig = Rig(2)

    def serve_twice(names, exclude, cached_tokens):
        for cached in (0, cached_tokens):
            for name in names:
                answer = rig.select(prompt(text(name, 1000)), exclude=(exclude,))
                rig.wait(1)
                rig.finish(answer, prompt_tokens=1000, cached_tokens=cached)

    serve_twice(range(10), "w1", 0)
    assert rig.stat("cache_tokens", "w1") == rig.stat("cache_tokens", "w0") < 10_000
    serve_twice(range(100, 130), "w0", 1000)
    assert rig.stat("cache_tokens", "w0") < 10_000 < 28_000 < (rig.stat("cache_tokens", "w1") or inf)


def test_the_index_is_bounded_keeps_the_recent_and_is_hidden_from_the_garbage_collector():
    rig = Rig(1)
    keys = [RoutingKey(1024, list(range(64 * n, 64 * n + 64))) for n in range(2500)]
    for key in keys:
        rig.serve(key)
        assert rig.stat("index_entries") <= prefix_index.WORKER_ENTRIES + 64
    assert (rig.serve(keys[0]).cached_tokens, rig.serve(keys[-500]).cached_tokens) == (0, 1024)
    assert not gc.is_tracked(rig.router.prefix_index("w0").young)


@pytest.mark.parametrize("count", [8, 512])
def test_a_selection_scores_a_bounded_number_of_workers(count):
    rig = Rig(count, max_in_flight_per_worker=2)
    for n in range(2 * count):
        answer = rig.select(prompt(SYSTEM, text(n, 300)))
        assert len(rig.router.explain(answer.req_id)["selections"][0]["candidates"]) <= 16
    assert rig.loads() == [2] * count


def test_the_prefix_filter_forgets_only_what_goes_unused(monkeypatch):
    monkeypatch.setattr(prefix_filter, "_GENERATION_SIZE", 100)
    seen, used, unused = prefix_filter.PrefixFilter(), list(range(1, 21)), [21, 22]
    assert [seen.add(blocks) for blocks in (used, unused, [1, 2, 23, 24], used)] == [0, 0, 2, 20]
    for block in range(100, 400):
        assert (seen.add([block]), seen.add(used)) == (0, 20)
    assert seen.add(unused) == 0


def test_the_scoring_loops_matches_equal_a_plain_search():
    rig, random, seen = Rig(6), Random(0), {f"w{n}": set() for n in range(6)}
    for _ in range(600):
        path = [random.randrange(2) for _ in range(random.randint(1, 12))]
        hashes = [hash(tuple(path[: depth + 1])) % 2**64 for depth in range(len(path))]
        answer = rig.serve(RoutingKey(16 * len(hashes), hashes, None, 16))
        for candidate in rig.router.explain(answer.req_id)["selections"][0]["candidates"]:
            held = sum(block in seen[candidate["worker"]] for block in hashes)
            assert candidate["cached_share"] == round(held / len(hashes), 3)
        seen[answer.worker].update(hashes)


def play_mixed_traffic(rig):
    """Shared prefixes on unequal workers with small caches, and some late first tokens. Returns the choices."""
    random = Random(0)
    running, caches, choices = [], defaultdict(list), []
    for _ in range(1200):
        path = [random.randrange(3) for _ in range(random.randint(1, 4))]
        key = prompt(*(text(path[: depth + 1], 600) for depth in range(len(path))))
        answer = rig.select(key, stream=random.random() < 0.8)
        choices.append(answer.worker)
        rig.router.report_load("w1", 2, 0, rig.now)
        slowness = 3 if answer.worker == "w0" else 1
        rig.wait(key.num_tokens / 5000 * slowness)
        if random.random() < 0.8:
            rig.first_token(answer)
        cached = key.num_tokens * (path in caches[answer.worker][-8:])
        caches[answer.worker].append(path)
        running.append((answer, {"prompt_tokens": key.num_tokens, "cached_tokens": cached, "completion_tokens": 50}))
        while len(running) > random.randint(4, 12):
            answer, usage = running.pop(0)
            rig.finish(answer, **usage)
    return choices


@pytest.mark.parametrize("decode_workers", [False, True])
def test_the_inlined_scoring_loop_equals_the_plain_formula(monkeypatch, decode_workers):
    inlined, covered = CacheAware.choose, Counter()

    def has_one_match(worker, reservation):
        """A running prompt's head can age out before its tail. Either end of that gap is a valid match."""
        index = worker.index
        oldest = index.tokens_written - index.estimated_capacity_tokens
        held = [
            (entry := index.get(block)) is not None and entry.tokens_written >= oldest for block in reservation.blocks
        ]
        return held == sorted(held, reverse=True)

    def plain_score(worker, reservation, now):
        cached = tokens_in(reservation.key, worker.match_blocks(reservation))
        weight = reservation.pool.uncached_weight
        ahead = worker.pending_tokens(now) + worker.outside.prompt_tokens
        prefill = worker.prefill_cost * (ahead + weight * reservation.key.num_tokens)
        saved = cached * (0.25 if worker.has_remote_prefill else weight * worker.prefill_cost)
        return prefill - saved + reservation.pool.decode_weight * worker.next_decode_cost

    def checked(policy, reservation, workers, now):
        chosen = inlined(policy, reservation, workers, now)
        scores = {candidate.worker: candidate.score for candidate in explain.candidate_scores(reservation)}
        assert reservation.reason or scores[chosen] == min(scores.values())
        workers = [worker for worker in workers if has_one_match(worker, reservation)]
        for candidate in workers:
            assert scores[candidate] == pytest.approx(plain_score(candidate, reservation, now))
        assert chosen not in workers or reservation.match_blocks == chosen.match_blocks(reservation)
        covered["unequal matches"] += len({worker.match_blocks(reservation) for worker in workers}) > 1
        covered["unequal speeds"] += len({worker.prefill_cost for worker in workers}) > 1
        covered["evictions"] += any(worker.index.estimated_capacity_tokens < inf for worker in workers)
        covered["outside work"] += any(worker.outside_tokens for worker in workers)
        covered["pending work"] += any(worker.pending_tokens(now) for worker in workers)
        return chosen

    monkeypatch.setattr(CacheAware, "choose", checked)
    decoders = [worker("p", role="context"), *(worker(f"w{n}", role="generation") for n in range(4))]
    play_mixed_traffic(Rig(decoders if decode_workers else 4))
    assert covered["unequal matches"] > 100
    assert decode_workers or min(covered.values()) > 100, covered


def test_what_is_recorded_for_explain_changes_no_decision(monkeypatch):
    expected = play_mixed_traffic(Rig(4))
    choose = CacheAware.choose

    def without_scores(policy, reservation, workers, now):
        chosen = choose(policy, reservation, workers, now)
        reservation.candidate_scores = []
        return chosen

    monkeypatch.setattr(CacheAware, "choose", without_scores)
    assert play_mixed_traffic(Rig(4)) == expected
