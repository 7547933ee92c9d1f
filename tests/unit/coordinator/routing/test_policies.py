"""The simple policies, `conversation`, and policies of the user's own."""

import re
from collections import Counter

import pytest

from coordinator.routing.policies.loading import BUILT_IN, PolicyError, check_policy
from ipc.routing_key import RoutingKey
from ipc.settings.routing import RoutingSettings
from tests.support.paths import ROOT
from tests.support.router import Rig, prompt, text, worker

CUSTOM = "tests.support.custom_policies"


def turn(name):
    return RoutingKey(10, conversation_id=name)


def test_round_robin_is_one_rotation_for_all_sessions_whatever_the_load():
    rig = Rig(3, policy="round_robin")
    sessions = [rig.session, rig.open()]
    rig.select()
    assert [rig.select(session=sessions[n % 2]).worker for n in range(6)] == ["w1", "w2", "w0"] * 2


def test_least_load_fills_the_emptiest_worker():
    rig = Rig(3, policy="least_load")
    for answer in [rig.select() for _ in range(9)][1::3]:
        rig.finish(answer)
    assert [rig.select().worker for _ in range(4)] == ["w1", "w1", "w1", "w0"]


def test_power_of_two_never_picks_the_busiest():
    rig = Rig(4, policy="power_of_two")
    rig.select(pinned="w2")
    assert {rig.serve().worker for _ in range(100)} == {"w0", "w1", "w3"}


@pytest.mark.parametrize("policy", ["cache_aware", "conversation", "least_load", "round_robin"])
@pytest.mark.parametrize("count", [4, 40])
def test_equal_workers_share_light_traffic(policy, count):
    rig = Rig(count, policy=policy)
    served = Counter(rig.serve(prompt(text(n, 100))).worker for n in range(10 * count))
    assert len(served) == count
    assert max(served.values()) <= 12


@pytest.mark.parametrize("policy", BUILT_IN)
def test_the_reported_match_is_the_chosen_workers_alone(policy):
    rig, key = Rig(2, policy=policy), prompt(text("a", 1000))
    rig.serve(key, pinned="w0")
    assert rig.select(key, exclude=("w0",)).cached_tokens == 0
    assert rig.select(key, exclude=("w1",)).cached_tokens == key.num_tokens


def test_a_models_policy_overrides_a_roles_which_overrides_the_default():
    members = [worker("w0", models=("m", "n"))]
    routing = RoutingSettings(roles={"context": "least_load"}, models={"n": "round_robin"})
    rig = Rig(members, policy="power_of_two", routing=routing)

    def policy(**fields):
        return rig.router.explain(rig.select(**fields).req_id)["selections"][0]["policy"]

    assert [policy(), policy(role="context"), policy(role="context", model="n")] == [
        *("power_of_two", "least_load", "round_robin")
    ]


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ({"any": "round_robin"}, "round_robin"),
        ({"any": "round_robin", "generation": "least_load"}, "least_load"),
        ({"context": "round_robin"}, "cache_aware"),
    ],
)
def test_decode_workers_follow_the_policy_for_any_unless_they_have_their_own(roles, expected):
    rig = Rig([worker("p", role="context"), worker("d", role="generation")], routing=RoutingSettings(roles=roles))
    selections = [
        rig.router.explain(rig.select(role=role).req_id)["selections"][0] for role in ("generation", "context")
    ]
    assert [selection["policy"] for selection in selections] == [expected, roles.get("context", "cache_aware")]


def test_a_conversation_stays_on_its_worker_until_that_is_overloaded():
    rig = Rig(3, policy="conversation")
    chosen = [rig.select(turn("a")).worker for _ in range(12)]
    assert chosen == ["w0"] * 9 + ["w1"] * 3
    assert rig.select(turn("a"), tenant="another key").worker == "w2"


@pytest.mark.parametrize("change", [{"state": "unhealthy"}, {"incarnation": 1}])
def test_a_conversation_lets_go_of_a_worker_that_is_gone(change):
    rig = Rig(2, policy="conversation")
    assert rig.serve(turn("a")).worker == "w0"
    rig.set_workers(worker("w0", **change), worker("w1"))
    assert rig.serve(turn("a")).worker == "w1"
    rig.set_workers(worker("w0"), worker("w1"))
    assert rig.serve(turn("a")).worker == "w1"


def test_a_users_policy_cannot_change_the_request():
    rig, key = Rig(1, policy=f"{CUSTOM}:ChangesTheKey"), prompt(text("a", 1000))
    assert [rig.serve(key).cached_tokens for _ in range(2)] == [0, 1001]


def test_a_users_policy_may_keep_a_worker_between_calls():
    rig = Rig(2, policy=f"{CUSTOM}:RemembersItsFirstChoice")
    assert rig.select().worker == "w1"
    rig.set_workers(worker("w0"), worker("w1"), worker("w2"))
    assert rig.select().worker == "w1"
    assert rig.router.warnings() == []


def test_a_users_policy_can_ask_a_built_in_one():
    rig, key = Rig(3, policy=f"{CUSTOM}:CacheAwareButNeverW0"), prompt(text("a", 1000))
    rig.serve(key, pinned="w0")
    rig.serve(key, pinned="w2")
    assert rig.select(key).worker == "w2"
    assert rig.router.warnings() == []


def test_a_users_policy_decides():
    rig = Rig(3, policy=f"{CUSTOM}:Last")
    assert ([rig.select().worker for _ in range(3)], rig.router.warnings()) == (["w2"] * 3, [])


@pytest.mark.parametrize("name", ["Raises", "ReturnsAName", "EmptiesTheList", "ChangesAWorker", "NoMethod", "Missing"])
def test_a_broken_policy_fails_no_request_and_is_reported(name):
    rig = Rig(2, policy=f"{CUSTOM}:{name}")
    assert [rig.select().worker for _ in range(4)] == ["w0", "w1"] * 2
    (warning,) = rig.router.warnings()
    assert name in warning


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cache-aware", "did you mean cache_aware"),
        ("no_such_module:Policy", "No module named"),
        (f"{CUSTOM}:NoMethod", "no method choose"),
    ],
)
def test_a_bad_name_is_explained(name, cause):
    with pytest.raises(PolicyError, match=cause):
        check_policy(name)


def test_the_manuals_example_policy_works(tmp_path, monkeypatch):
    manual = (ROOT / "docs/guides/routing.md").read_text()
    (tmp_path / "manual_policy.py").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
    monkeypatch.syspath_prepend(tmp_path)
    rig, key = Rig(2, policy="manual_policy:LeastWork"), prompt(text("a", 1000))
    rig.serve(key, pinned="w1")
    assert (rig.select(key).worker, rig.router.warnings()) == ("w1", [])
