"""Decoding cache events, ordering them and applying them to the index."""

import json
from itertools import pairwise

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.cache_events.dialects import trtllm
from coordinator.cache_events.dialects.vllm.decoding import decode_batch
from coordinator.cache_events.dialects.vllm.sequence import Sequencer
from coordinator.cache_events.events import Cleared, Removed, Stored
from coordinator.cache_events.tracker import Tracker
from ipc.link import Outcome
from ipc.routing_key import namespace, token_key
from tests.support.router import MODEL, Rig, prompt, text

TOKENS = list(range(100, 164))


def batch(*events):
    return msgpack.packb([1.7e9, list(events), 0])


def stored(hashes, parent=None, tokens=TOKENS, size=16, **fields):
    known = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens, "block_size": size}
    return {"type": "BlockStored", **known, "lora_id": None, "medium": "GPU", **fields}


def removed(hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", **fields}


class Tracked(Rig):
    def __init__(self, models=(MODEL,)):
        super().__init__(1)
        self.tracker = Tracker(self.router.prefix_index("w0"), models)
        self.warnings = []
        self._trtllm = trtllm.Decoder(0, self.warnings.append)

    def publish(self, *events):
        for event in decode_batch(batch(*events), self.warnings.append):
            self.tracker.apply(event)

    def publish_trtllm(self, *events):
        for event in self._trtllm.decode(json.dumps(events).encode()):
            self.tracker.apply(event)

    def cached(self, tokens=TOKENS, seed=None, block_tokens=16):
        answer = self.select(token_key(seed or namespace(MODEL), tokens, block_tokens))
        self.finish(answer, Outcome.CANCELLED)
        return answer.cached_tokens


def test_maps_and_arrays_decode_alike_and_the_unknown_is_passed_over():
    hashes = [2**64 - 1, -5, b"digest"]
    maps = batch(
        stored(hashes, 7, [1, 2, 3], 1, novelty=1), {"type": "New"}, removed([7]), {"type": "AllBlocksCleared"}
    )
    arrays = [["BlockStored", hashes, 7, [1, 2, 3], 1, None], ["New", 1], ["BlockRemoved", [7]], ["AllBlocksCleared"]]
    expected = [Stored(hashes, 7, [1, 2, 3], 1), Removed([7]), Cleared()]
    assert decode_batch(maps, pytest.fail) == decode_batch(msgpack.packb([0.0, arrays]), pytest.fail) == expected


_ANYTHING = st.recursive(st.none() | st.integers(-(2**63), 2**64 - 1) | st.text(max_size=2), st.lists, max_leaves=6)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from([*stored([]), "extra_keys", "group_idx", "lora_name"]), _ANYTHING)
def test_a_malformed_event_harms_no_other_in_its_batch(field, value):
    rig = Tracked()
    malformed = {**stored([2, 3, 4, 5]), field: value}
    rig.publish(stored([6, 7], tokens=[7] * 32), malformed, stored([8, 9], tokens=[8] * 32))
    assert rig.cached([8] * 32) == 32
    assert field == "block_size" or rig.cached([7] * 32) == 32


@pytest.mark.parametrize("item", [5, [], [[1]], stored([1], tokens=["text"]), removed([None])])
def test_a_malformed_event_is_reported_and_skipped(item):
    warnings = []
    assert decode_batch(batch(removed([1]), item, removed([2])), warnings.append) == [Removed([1]), Removed([2])]
    assert [warning.partition(":")[0] for warning in warnings] == ["one of its cache events is unreadable"]


@pytest.mark.parametrize("payload", [b"", b"\xc1", msgpack.packb({}), msgpack.packb([0.0]), msgpack.packb([0.0, 5])])
def test_a_malformed_batch_is_reported(payload):
    warnings = []
    assert decode_batch(payload, warnings.append) == []
    assert [warning.partition(":")[0] for warning in warnings] == ["a batch of its cache events is unreadable"]


def test_tokens_that_come_in_pairs_count_once():
    rig = Tracked()
    rig.publish(stored([1, 2, 3], tokens=list(pairwise(TOKENS[:49]))))
    assert rig.cached() == 48
    assert rig.warnings == []


@pytest.mark.parametrize("other_kind", ["mamba", "full_attention"])
def test_a_hybrid_models_tails_and_other_groups_leave_its_block_size_alone(other_kind):
    rig, tokens = Tracked(), list(range(200))
    full = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
    rig.publish(stored([4], None, tokens[:16], 16, group_idx=0, kv_cache_spec_kind="mamba"))
    assert rig.tracker.block_size == 0
    for event in (
        stored([4], None, tokens[:64], 64, **full),
        stored([5], 4, tokens[64:80], 16, **full),
        stored([2, 4], None, tokens[:64], 32, group_idx=2, kv_cache_spec_kind=other_kind),
        stored([8], 4, tokens[64:128], 64, **full),
        stored([-1], None, [9] * 16, 16, **full),
        removed([5, -1], group_idx=1),
        removed([2, 4], group_idx=2),
    ):
        rig.publish(event)
        assert rig.tracker.block_size == 64
    assert rig.cached(tokens, block_tokens=64) == 128
    rig.publish(removed([8, 4], group_idx=1))
    assert rig.cached(tokens, block_tokens=64) == 0


def test_a_block_size_that_came_from_a_tail_is_corrected_by_the_first_whole_block():
    rig = Tracked()
    rig.publish(stored([1], None, TOKENS[:16], 16), stored([4], None, TOKENS, 64))
    assert rig.tracker.block_size == 64
    assert rig.cached(block_tokens=64) == 64
    assert rig.cached(block_tokens=16) == 0


def test_blocks_are_found_by_their_tokens_until_removed():
    rig = Tracked()
    rig.publish(stored([1, 2], tokens=TOKENS[:32]), stored([3, 4], 2, TOKENS[32:]), stored([9], 8, TOKENS[:16]))
    assert (rig.cached(), rig.cached([*TOKENS[:40], *[0] * 24])) == (64, 32)
    rig.publish(removed([4, 3]))
    assert rig.cached() == 32
    rig.publish({"type": "AllBlocksCleared"})
    assert rig.cached() == 0


def test_a_removal_also_ends_what_the_router_had_booked():
    rig = Tracked()
    rig.serve(token_key(namespace(MODEL), TOKENS, 16))
    rig.publish(stored([1, 2, 3, 4]), removed([2, 3, 4]))
    assert rig.cached() == 16


def test_a_long_chain_arrives_in_pieces():
    rig, tokens = Tracked(), list(range(16 * 512))
    for start in range(0, 512, 37):
        blocks = list(range(start + 1, min(start + 37, 512) + 1))
        rig.publish(stored(blocks, start or None, tokens[16 * start : 16 * blocks[-1]]))
    assert rig.cached(tokens) == len(tokens)


def test_blocks_of_one_token_are_grouped():
    rig = Tracked()
    rig.publish(stored(list(range(1, 21)), None, TOKENS[:20], 1), stored(list(range(21, 51)), 20, TOKENS[20:50], 1))
    assert rig.cached() == 48
    rig.publish(removed(list(range(47, 51))))
    assert rig.cached() == 32


def test_a_block_stays_while_any_tier_holds_it():
    rig = Tracked()
    rig.publish(stored([1, 2, 3, 4]), stored([1, 2], tokens=[], size=0, medium="CPU"), removed([4, 3, 2, 1]))
    rig.publish(removed([1, 2], medium="CPU", group_idx=1))
    assert rig.cached() == 32
    rig.publish(removed([1, 2], medium="CPU"))
    assert rig.cached() == 0


@pytest.mark.parametrize(
    ("fields", "seed"),
    [
        ({"cache_salt": "s"}, namespace(MODEL, "", "s")),
        ({"extra_keys": [["s"], None, None, None]}, namespace(MODEL, "", "s")),
        ({"lora_name": "tuned", "extra_keys": [["tuned"]] * 4}, namespace("tuned")),
        ({"lora_name": "unlisted"}, namespace(MODEL, "unlisted")),
    ],
)
def test_salts_and_adapters_are_kept_apart(fields, seed):
    rig = Tracked((MODEL, "tuned"))
    rig.publish(stored([1, 2, 3, 4], **fields))
    assert (rig.cached(), rig.cached(seed=seed)) == (0, 64)


def test_a_tokenizer_mismatch_is_noticed_and_history_is_not_taken_for_one():
    rig = Tracked()

    def route(number, extra):
        tokens = [number] * 64
        answer = rig.select(token_key(namespace(MODEL), tokens, 16))
        rig.publish(stored([4 * number + n for n in range(4)], tokens=[*extra, *tokens][:64]))
        rig.first_token(answer)

    for number in range(1, 9):
        rig.publish(stored([-number], tokens=[-number] * 16))
        assert not rig.tracker.mismatched
    for number in range(1, 5):
        route(number, extra=[0])
    assert rig.tracker.mismatched
    route(5, extra=[])
    assert not rig.tracker.mismatched


@pytest.mark.parametrize("kind", ["text", "approximate", "queued"])
def test_blocks_that_no_key_could_have_named_are_not_taken_for_a_mismatch(kind):
    rig = Tracked()
    for number in range(1, 9):
        key = token_key(namespace(MODEL), [number] * 64, 16)
        key.approximate = kind == "approximate"
        if kind == "queued":  # The events are of earlier requests' replies.
            rig.select(key)
        else:
            rig.serve(prompt(text(number, 100)) if kind == "text" else key)
        rig.publish(stored([4 * number + n for n in range(4)], tokens=[number + 100] * 64))
        assert not rig.tracker.mismatched


def trtllm_stored(event_id, parent, *blocks):
    entries = [
        {"type": "stored_block", "block_hash": name, "tokens": [{"token_id": token} for token in tokens]}
        for name, tokens in blocks
    ]
    return {
        "event_id": event_id,
        "window_size": 9,
        "data": {"type": "stored", "parent_hash": parent, "blocks": entries},
    }


def trtllm_removed(event_id, hashes):
    return {"event_id": event_id, "window_size": 9, "data": {"type": "removed", "block_hashes": hashes}}


def test_trtllm_events_drop_short_blocks_and_clear_on_a_gap():
    events = [
        {"event_id": 0, "data": {"type": "created", "num_blocks_per_cache_level": [9]}},
        trtllm_stored(1, None, (11, [1, 2]), ("ab", [3, 4]), (13, [5])),
        trtllm_stored(2, "ab", (14, [5])),
        {"event_id": 3, "data": {"type": "updated", "block_hash": 11}},
        trtllm_removed(5, [11]),
    ]
    decoded = trtllm.Decoder(0, pytest.fail).decode(json.dumps(events).encode())
    assert decoded == [Stored([11, "ab"], None, [1, 2, 3, 4], 2, ("GPU/9", 0)), Cleared(), Removed([11], ("GPU/9", 0))]


def test_trtllm_media_and_bad_events_cost_no_other_block():
    rig = Tracked()
    rig.publish_trtllm(
        trtllm_stored(
            0, None, (1, TOKENS[:16]), (2, TOKENS[16:32]), (3, ["digest", *TOKENS[33:48]]), (4, TOKENS[32:48])
        ),
        {"event_id": 1, "data": {"type": "stored", "blocks": "nonsense"}},
        trtllm_stored(2, None, (5, [7] * 16)),
    )
    assert rig.cached() == 32
    assert rig.cached([7] * 16) == 16
    assert len(rig.warnings) == 1


@pytest.mark.parametrize("field", ["layer_group_id", "window_size"])
def test_a_trtllm_block_outlives_its_eviction_from_a_sliding_window(field):
    rig, blocks = Tracked(), [(1, TOKENS[:16]), (2, TOKENS[16:32])]
    rig.publish_trtllm(
        {**trtllm_stored(0, None, *blocks), field: 0},
        {**trtllm_stored(1, None, *blocks), field: 1},
        {**trtllm_removed(2, [1, 2]), field: 1},
    )
    assert rig.cached() == 32
    rig.publish_trtllm({**trtllm_removed(3, [2]), field: 0})
    assert rig.cached() == 16


@pytest.mark.parametrize(
    ("arrivals", "applied", "gaps"),
    [
        ("L0 L1 L2", "0 1 2", ""),
        ("L5 L6", "5 6", "5"),
        ("L0 R1 R2 R3 L2 L3 L4", "0 1 2 3 4", ""),
        ("L0 L3", "0 clear 3", "3"),
        ("L0 R2 L2 L3", "0 clear 2 3", ""),
        ("L0 L1 L2 N0 N1", "0 1 2 clear 0 1", ""),
        ("R0 R1 R2 N1", "0 1 2 clear 1", "1"),
    ],
)
def test_batches_apply_once_and_a_loss_or_restart_clears(arrivals, applied, gaps):
    """L: live. R: replayed. N: live, from a publisher that has restarted."""
    events, found = [], []
    sequencer = Sequencer(events.extend, pytest.fail)
    for kind, digit in arrivals.split():
        number, payload = int(digit), batch(removed([digit, int(kind == "N")]))
        if kind == "R":
            sequencer.replayed(number, payload)
            continue
        found += [digit] * sequencer.is_gap(number, payload)
        sequencer.live(number, payload)
    assert ["clear" if event == Cleared() else event.hashes[0] for event in events] == applied.split()
    assert found == gaps.split()
