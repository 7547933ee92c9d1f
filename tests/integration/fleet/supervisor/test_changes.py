"""Reloads and scalings, under load from clients that never retry."""

import json
import shutil
import signal
import ssl

import httpx
import pytest
import trustme

from tests.support.engine import Engine, expected_text
from tests.support.fleet import Fleet, wait_until
from tests.support.supervised_fleet import ROOT, Traffic, stand_in, stream, succeeds


@pytest.fixture(scope="module")
def engine():
    with Engine(gap=0.01) as engine:
        yield engine


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A copy of the packages, to upgrade."""
    directory = tmp_path_factory.mktemp("installed")
    for package in ("coordinator", "fleet", "frontends", "ipc"):
        shutil.copytree(ROOT / package, directory / package)
    return directory


@pytest.fixture(scope="module")
def running(tmp_path_factory, engine, installed):
    base = {"upstreams": [engine.url], "engines": [stand_in("--gap", "0.01", replicas=2)]}
    with Fleet(tmp_path_factory.mktemp("fleet"), config=base, env={"PYTHONPATH": str(installed)}) as fleet:
        fleet.base = base
        yield fleet


@pytest.fixture
def fleet(running):
    running.write_config(running.base)
    running.wait_ready()
    return running


def all_pids(fleet):
    return {role: fleet.pids(role) for role in ("frontend", "coordinator", "engine")}


def models(fleet):
    with httpx.Client(trust_env=False, verify=False) as fresh:
        return {card["id"] for card in fresh.get(f"{fleet.url}/v1/models").json()["data"]}


def test_a_reload_replaces_the_frontends_and_nothing_else(fleet):
    before = all_pids(fleet)
    fleet.write_config({**fleet.base, "aliases": {"other": "words"}, "policy": "round_robin"})
    with Traffic(fleet):
        succeeds(fleet.ctl("reload"))
        assert "other" in models(fleet)
    after = all_pids(fleet)
    assert len(after["frontend"]) == 2 and not set(after["frontend"]) & set(before["frontend"])
    assert {**after, "frontend": None} == {**before, "frontend": None}


def test_a_broken_config_is_refused_and_changes_nothing(fleet):
    before, good = all_pids(fleet), fleet.config_path.read_text()
    for text, cause in (
        (good + "drain_timeuot: 5\n", f"fleet.yaml:{good.count(chr(10)) + 1}: unknown setting 'drain_timeuot'"),
        (
            good.replace(f"\nport: {fleet.port}", "\nport: 0"),
            f"port cannot change in a running fleet (from {fleet.port}",
        ),
        ("", "is empty"),
    ):
        fleet.config_path.write_text(text)
        result = fleet.ctl("reload")
        assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    assert all_pids(fleet) == before


def test_a_burst_of_reloads_settles_on_the_last_valid_one(fleet):
    def hang_up():
        seen = fleet.log().count("reloading")
        fleet.process.send_signal(signal.SIGHUP)
        wait_until(lambda: fleet.log().count("reloading") > seen, "the signal to arrive")

    with Traffic(fleet):
        for turn in range(6):
            fleet.write_config({**fleet.base, "aliases": {f"turn-{turn}": "words"}})
            hang_up()
        fleet.config_path.write_text("upstreams: [")
        hang_up()
        wait_until(lambda: models(fleet) == {"words", "turn-5"}, "the last valid config", 60)
        wait_until(lambda: fleet.log().rpartition("not valid YAML")[2].count("the change is complete"), "the end", 60)
    assert stream(fleet.http, "hello", 2, "turn-5") == expected_text("hello", 2)


def test_scaling_frontends_loses_nothing_and_outlasts_a_reload(fleet):
    with Traffic(fleet) as traffic:
        succeeds(fleet.ctl("scale", "--http-workers", 3))
        traffic.flows()
        assert len(fleet.pids("frontend")) == 3
        succeeds(fleet.ctl("scale", "--http-workers", 1))
        traffic.flows()
        succeeds(fleet.ctl("reload"))
        assert len(fleet.pids("frontend")) == 1
        succeeds(fleet.ctl("scale", "--http-workers", 2))
    assert "from 1 to 31" in fleet.ctl("scale", "--http-workers", 32).stderr


def test_changed_engines_roll_and_a_change_that_cannot_start_is_undone(fleet):
    before = fleet.pids("engine")
    with Traffic(fleet):
        fleet.write_config({**fleet.base, "engines": [stand_in("--no-such-flag", replicas=2)]})
        result = fleet.ctl("reload")
        assert result.returncode == 1 and "unrecognized arguments: --no-such-flag" in result.stderr
        wait_until(lambda: len(fleet.pids("engine")) == 2, "the old command to be back", 60)
        assert fleet.pids("engine")[1] == before[1]

        fleet.base["engines"][0]["env"] = {"CHANGED": "yes"}
        fleet.write_config(fleet.base)
        logged = len(fleet.log())
        succeeds(fleet.ctl("reload"))
    assert not set(fleet.pids("engine")) & set(before)
    events = [
        line.split(": ")[1].split(" pid")[0]
        for line in fleet.log()[logged:].splitlines()
        if "supervisor: words" in line
    ]
    assert events == ["words-0 has stopped", "words-0 is ready", "words-1 has stopped", "words-1 is ready"]


def test_an_upgrade_rolls_our_own_processes_unless_it_cannot_run(fleet, installed):
    before = all_pids(fleet)
    with Traffic(fleet):
        for name, old, new, cause in (
            ("ipc/wire.py", "WIRE_VERSION = ", "WIRE_VERSION = 100 + ", "restart the fleet"),
            ("frontends/__main__.py", "\nimport ", "\nimport half_installed, ", "No module named 'half_installed'"),
        ):
            original = (installed / name).read_text()
            (installed / name).write_text(original.replace(old, new, 1))
            result = fleet.ctl("reload")
            (installed / name).write_text(original)
            assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
            assert all_pids(fleet) == before

        with open(installed / "coordinator/__init__.py", "a") as code:
            code.write("print('the new release')\n")
        succeeds(fleet.ctl("reload"))
    fleet.wait_ready()
    after = all_pids(fleet)
    assert "coordinator: the new release" in fleet.log()
    assert after["engine"] == before["engine"] and after["coordinator"] != before["coordinator"]


def test_a_name_keeps_working_while_reloads_move_it_to_other_workers(tmp_path, engine, installed):
    def reload(model, **workers):
        fleet.write_config({"http_workers": 1, "aliases": {"live": model}, **workers})
        return fleet.ctl("reload")

    def only_worker(name):
        wait_until(lambda: [worker["id"] for worker in fleet.status()["workers"]] == [name], "the old one to go")

    config = {"http_workers": 1, "aliases": {"live": "words"}, "upstreams": [engine.url]}
    fleet = Fleet(tmp_path, config=config, env={"PYTHONPATH": str(installed)})
    with Engine("next", gap=0.01) as successor, fleet, Traffic(fleet, "live"):
        succeeds(reload("next", upstreams=[successor.url]))
        only_worker(successor.url.removeprefix("http://"))
        assert reload("words", engines=[stand_in("--no-such-flag")]).returncode == 1
        succeeds(reload("words", engines=[stand_in("--gap", "0.01", "--load-seconds", "1")]))
        only_worker("words-0")


def test_a_reload_renews_keys_token_and_certificate_and_no_secret_is_logged(tmp_path, engine):
    def issue(round):
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
        authority.configure_trust(context)
        (tmp_path / "keys").write_text(f"# ours\nsecret-key-{round}\n")
        (tmp_path / "token").write_text(f"secret-token-{round}\n")
        return context

    def answers(context, round):
        with httpx.Client(
            verify=context, trust_env=False, headers={"authorization": f"Bearer secret-key-{round}"}
        ) as client:
            public = client.post(
                f"https://127.0.0.1:{fleet.port}/v1/completions",
                json={"model": "words", "prompt": "a", "max_tokens": 1},
            )
        admin = fleet.admin.delete("/workers/none", headers={"authorization": f"Bearer secret-token-{round}"})
        return public.status_code, admin.status_code

    first = issue(1)
    config = {"api_keys_file": "keys", "admin_token_file": "token", "http": {"tls_cert": "tls.pem"}}
    config |= {"http_workers": 1, "log": {"format": "json", "level": "debug", "access": True}}
    with Fleet(tmp_path, "--upstream", engine.url, config=config) as fleet:
        assert answers(first, 1) == (200, 404)
        (tmp_path / "tls.pem").write_text("half a cert")
        assert "must be a PEM certificate chain" in fleet.ctl("reload").stderr
        second = issue(2)
        succeeds(fleet.ctl("reload"))
        assert (answers(second, 1), answers(second, 2)) == ((401, 401), (200, 404))
    assert "secret-" not in fleet.log()
    assert {"supervisor", "coordinator"} <= {json.loads(line)["process"] for line in fleet.log().splitlines()}
