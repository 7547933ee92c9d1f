"""What an earlier release stored opens whole."""

import json

from ipc.snowflake import Snowflake
from tests.support.cluster import complete, free_cluster_port
from tests.support.engine import MODEL, Engine, expected_text
from tests.support.fleet import Fleet, wait_until
from tests.support.media_engine import BLOCK, MediaEngine
from tests.support.state_clients import config_for
from tests.support.supervised_fleet import succeeds


def call(fleet, method, path, body=None, key="alice"):
    return fleet.http.request(method, path, json=body, headers={"authorization": f"Bearer key-of-{key}"})


def respond(fleet, text, key="alice", **fields):
    body = {"model": MODEL, "input": text, "max_output_tokens": 16, **fields}
    return call(fleet, "POST", "/v1/responses", body, key).raise_for_status().json()["id"]


def wait_for_engines(fleet):
    wait_until(lambda: len(call(fleet, "GET", "/v1/models").json()["data"]) == 2, "both engines")


def contains(new, old):
    """Whether `new` has all that `old` has. A later release may add keys to an object."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and contains(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return isinstance(new, list) and len(new) == len(old) and all(map(contains, new, old))
    return new == old


def test_its_responses_and_jobs_are_read_and_continued(release, tmp_path):
    with Engine() as engine, MediaEngine("media") as media:
        config = config_for(None, upstreams=[engine.url, media.url], http_workers=1)
        with Fleet(tmp_path, config=config, env=release.env) as old:
            wait_for_engines(old)
            first = respond(old, "Héllo 🙂")
            second = respond(old, "And again", previous_response_id=first, metadata={"topic": "greetings"})
            call(old, "DELETE", f"/v1/responses/{first}").raise_for_status()
            bobs = respond(old, "Mine", key="bob")
            video = call(old, "POST", "/v1/videos", {"model": "media", "prompt": "A cat"}).json()["id"]
            media.jobs[video]["status"] = "completed"
            call(old, "POST", "/v1/images/generations", {"model": "media", "prompt": "A dog"}).raise_for_status()
            (image,) = media.jobs.keys() - {video}
            reads = [
                ("alice", f"/v1/responses/{second}"),
                ("alice", f"/v1/responses/{second}/input_items"),
                ("alice", f"/v1/videos/{video}"),
                ("alice", "/v1/videos"),
                ("bob", f"/v1/responses/{bobs}"),
            ]
            stored = {(key, path): call(old, "GET", path, key=key).raise_for_status().json() for key, path in reads}

        with Fleet(tmp_path, config=config) as new:
            wait_for_engines(new)
            for (key, path), before in stored.items():
                after = call(new, "GET", path, key=key).json()
                assert contains(after, before), (before, after)
            assert call(new, "GET", f"/v1/videos/{video}/content").content == BLOCK
            assert call(new, "GET", f"/v1/images/{image}/content").content == BLOCK
            assert call(new, "GET", f"/v1/responses/{first}").status_code == 404
            assert call(new, "GET", f"/v1/responses/{bobs}").status_code == 404

            respond(new, "Once more", previous_response_id=second)
            turns = ["Héllo 🙂", expected_text("Héllo 🙂", 16), "And again"]
            turns += [expected_text("".join(turns), 16), "Once more"]
            assert [message["content"] for message in engine.seen[-1].json["messages"]] == turns


def test_its_nodes_keep_their_ids(release, tmp_path):
    port = free_cluster_port()
    secret = {"secret": "the same on every node"}

    def host(env=None):
        config = {"http_workers": 1, "upstreams": [engine.url], "cluster": {"port": port, **secret}}
        return Fleet(tmp_path / "host", config=config, env=env)

    def guest(env=None):
        config = {"http_workers": 1, "cluster": {"coordinator_url": f"127.0.0.1:{port}", **secret}}
        return Fleet(tmp_path / "guest", config=config, env=env)

    def node_id(fleet):
        return Snowflake.parse(int(complete(fleet).headers["x-fleet-request-id"])).node

    with Engine() as engine:
        with host(release.env), guest(release.env) as old_guest:
            assert node_id(old_guest) == 1
        with host() as new_host:
            claimed = json.loads(succeeds(new_host.ctl("nodes", "list", "--json")))["nodes"]
            assert [node["id"] for node in claimed] == [0, 1]
            # The host holds id 1 for the guest's token, so a guest that could not read its token would get id 2.
            with guest() as new_guest:
                assert node_id(new_guest) == 1
