"""What a key may do, and keys that are added and revoked at run time."""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.cluster import kill_coordinator
from tests.support.engine import Engine
from tests.support.fleet import Fleet, wait_until
from tests.support.supervised_fleet import succeeds
from tests.support.team import ask, statuses, used


@pytest.fixture(scope="module")
def engines():
    with Engine("small") as small, Engine("large") as large:
        yield small, large


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, engines):
    yesterday = str((datetime.now(UTC) - timedelta(days=1)).date())
    keys = [
        {"name": "all", "key": "all"},
        {"name": "small", "key": "small", "models": ["small"], "priority": 5},
        {"name": "chat", "key": "chat", "models": ["chat"]},
        {"name": "typo", "key": "typo", "models": ["smal"]},
        {"name": "bulk", "key": "bulk"},
        {"name": "old", "key": "old", "expires": yesterday},
    ]
    config = {
        "upstreams": [engine.url for engine in engines],
        "aliases": {"chat": {"small": 1, "large": 1}, "big": "large", "little": "small"},
        "fallbacks": {"small": ["large"]},
        "api_keys": keys,
        "cache_salt_per_key": True,
    }
    with Fleet(tmp_path_factory.mktemp("keys"), config=config) as fleet:
        wait_until(lambda: len(fleet.status()["models"]) == 2)
        yield fleet


@pytest.mark.parametrize(
    ("key", "listed"),
    [("all", {"small", "large", "chat", "big", "little"}), ("small", {"small", "little"}), ("chat", {"chat"})],
)
def test_a_key_sees_and_reaches_only_its_models_on_every_api(fleet, key, listed):
    client = fleet.openai(key)
    assert {model.id for model in client.models.list()} == listed
    bodies = {
        "/v1/completions": {"prompt": "a"},
        "/v1/responses": {"input": "a"},
        "/v1/messages": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
    }
    for model in "small", "large", "chat", "big", "little":
        headers = {"authorization": f"Bearer {key}"}
        found = {
            fleet.http.post(path, json={"model": model, **body}, headers=headers).status_code
            for path, body in bodies.items()
        }
        found.add(fleet.http.get(f"/v1/models/{model}", headers=headers).status_code)
        assert found == {200 if model in listed else 403}, model


def test_a_refusal_names_no_other_model(fleet):
    for model in "large", "no-such-model", None:
        message = ask(fleet, "small", model=model).json()["error"]["message"]
        assert message.endswith("small.") and "big" not in message
    assert ask(fleet, "typo", model="smal").json()["error"]["message"] == "The model 'smal' does not exist."


def test_neither_a_fallback_nor_an_adapters_path_is_a_way_around(fleet, engines):
    for key, status in ("small", 500), ("all", 200):
        engines[0].scripts.append(lambda visit: visit.send_json({"error": {"message": "no"}}, 500))
        assert ask(fleet, key, model="small").status_code == status
    assert ask(fleet, "small", model="small", lora_path="large").status_code == 403
    assert ask(fleet, "small", model="small", Model="large").status_code == 400


def test_a_reply_that_is_relayed_in_pieces_is_counted(fleet, engines):
    usage = {"usage": {"prompt_tokens": 500, "prompt_tokens_details": {"cached_tokens": 1}}}
    vectors = {"data": "0" * 12 * 2**20}
    for stream, reply in (False, usage | vectors), (False, vectors | usage), (True, usage):
        engines[0].scripts.append(lambda visit, reply=reply: visit.send_json(reply))
        body = {"model": "small", "input": "a", "stream": stream}
        assert fleet.http.post("/v1/embeddings", json=body, headers={"x-api-key": "bulk"}).json() == reply
    wait_until(lambda: used(fleet).get("bulk") == (3, 1500, 0), "the ledger")


def test_an_expired_key_is_told_when_it_expired(fleet):
    reply = ask(fleet, "old", model="small")
    assert (reply.status_code, reply.json()["error"]["message"]) == (
        401,
        f"The API key expired at {datetime.now(UTC).date()} 00:00 UTC.",
    )


def test_the_engine_gets_no_priority_beyond_the_keys(fleet, engines):
    def seen(headers=None, **fields):
        assert ask(fleet, "small", model="small", headers=headers, **fields).status_code == 200
        return engines[0].seen[-1].json.get("priority"), engines[0].seen[-1].headers.get("x-vllm-priority")

    assert [seen(), seen(priority=-9), seen(priority=7)] == [(None, None), (5, None), (7, None)]
    assert seen({"x-vllm-priority": "-9"}) == (5, None)


def test_no_client_can_give_itself_another_keys_cache_salt(fleet, engines):
    def salt(key, **fields):
        assert ask(fleet, key, model="small", **fields).status_code == 200
        return engines[0].seen[-1].json["cache_salt"]

    theirs = salt("all")
    assert salt("all") == theirs
    assert len({theirs, salt("small"), salt("small", cache_salt=theirs), salt("all", cache_salt="own")}) == 4
    chat = {"messages": [{"role": "user", "content": "a"}]}
    for path, body in ("/v1/messages/count_tokens", chat), ("/v1/embeddings", {"input": "a", "cache_salt": theirs}):
        fleet.http.post(path, json={"model": "small", **body}, headers={"x-api-key": "small"})
        assert engines[0].seen[-1].json["cache_salt"] != theirs


def test_added_keys_work_at_once_are_stored_as_hashes_and_outlive_the_store(tmp_path, engines):
    config = {"upstreams": [engines[0].url]}
    with Fleet(tmp_path, config=config) as fleet:
        frontends = fleet.pids("frontend")
        assert statuses(fleet, "") == {200}
        red = succeeds(fleet.ctl("keys", "add", "red", "--models", "small", "--tokens-per-day", 1000)).strip()
        blue = json.loads(succeeds(fleet.ctl("keys", "add", "team/blue", "--json")))["key"]
        assert (statuses(fleet, red), statuses(fleet, blue), statuses(fleet, "")) == ({200}, {200}, {401})
        assert "there is a key named red" in fleet.ctl("keys", "add", "red").stderr
        assert "write `expires` as" in fleet.ctl("keys", "add", "x", "--expires", "06/30/2027").stderr
        listing = succeeds(fleet.ctl("keys", "list"))
        assert "1,000 tokens a day" in listing and red not in listing
        assert fleet.admin.post("/keys", json={"name": "x"}).status_code == 403

        succeeds(fleet.ctl("keys", "revoke", "team/blue"))
        assert statuses(fleet, blue) == {401}
        assert fleet.pids("frontend") == frontends
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert not [path for path in files if red.encode() in path.read_bytes()]

    store = tmp_path / "state/store.sqlite"
    store.write_bytes(b"not a database" * 1000)
    with Fleet(tmp_path, config=config) as fleet:
        assert (statuses(fleet, red), statuses(fleet, "")) == ({200}, {401})
        store.unlink()
        wait_until(lambda: not fleet.status()["warnings"], "a new store")
        assert statuses(fleet, red) == {200}
        succeeds(fleet.ctl("keys", "revoke", "red"))
        assert statuses(fleet, red) == statuses(fleet, "") == {401}
        succeeds(fleet.ctl("keys", "clear", "--yes"))
        assert statuses(fleet, "") == {200}


def test_budgets_and_windows_hold_through_restarts(tmp_path, engines):
    keys = [
        {"name": "day", "key": "day", "tokens_per_day": 25},
        {"name": "rate", "key": "rate", "requests_per_minute": 2},
    ]
    config = {"upstreams": [engines[0].url], "api_keys": keys}
    with Fleet(tmp_path, config=config) as fleet:
        assert [ask(fleet, "rate").status_code for _ in range(3)] == [200, 200, 429]
        assert [ask(fleet, "day").status_code for _ in range(4)] == [200, 200, 200, 429]  # Each takes 10 tokens.
        refusal = ask(fleet, "day")
        tomorrow = (datetime.now(UTC) + timedelta(days=1)).replace(hour=0, minute=0, second=0, microsecond=0)
        assert refusal.json()["error"]["message"].endswith(
            f"25 tokens a day, which it has used; that resets at {tomorrow.date()} 00:00 UTC"
        )
        assert int(refusal.headers["retry-after"]) == pytest.approx(tomorrow.timestamp() - time.time(), abs=5)

        wait_until(lambda: b"tokens a day" in (fleet.run_dir / "topology.msgpack").read_bytes(), "frontends to be told")
        (before,) = fleet.pids("coordinator")
        kill_coordinator(fleet)
        assert statuses(fleet, "day") == {429}
        wait_until(lambda: fleet.pids("coordinator") not in ([], [before]), "the next coordinator")
        wait_until(
            lambda: ask(fleet, "rate").status_code == 429 and "2 requests a" in ask(fleet, "rate").text, "the window", 5
        )
    with Fleet(tmp_path, config=config) as fleet:
        assert statuses(fleet, "day") == {429}
