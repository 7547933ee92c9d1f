"""What the settings make of each process, and which changes a running fleet accepts."""

import msgspec
import pytest

from fleet.schema.tree import SettingsError
from fleet.settings.sources import Sources
from fleet.supervisor.planner import plan as planner
from fleet.supervisor.planner import replicas
from fleet.supervisor.planner.messages import BoundAddresses, PlanRequest
from fleet.supervisor.planner.plan import build_plan
from ipc.control import UPGRADE_COUNTS
from ipc.settings.generator import GeneratorSettings
from tests.support.tiny_model import write_tiny_model

BOUND = BoundAddresses(port=9000, coordinator_port=9001, run_dir="/run/x", state_dir="/var/x")


@pytest.fixture(autouse=True)
def steady_code(monkeypatch):
    monkeypatch.setattr(planner, "code_fingerprint", lambda: "code")


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    return f"engine: sim\nmodel: {write_tiny_model(tmp_path_factory.mktemp('tiny'), weights=False)}\n"


def plan(text, before=None, counts=None):
    sources = Sources(config="fleet.yaml", text=text)
    return build_plan(
        PlanRequest(sources=sources, bound=BOUND, planner_state=before.planner_state if before else {}, counts=counts),
        print,
    )


def named(made):
    return {spec.name: spec for spec in made.processes}


def changed(before, after):
    return {
        name
        for name, spec in named(after).items()
        if name not in named(before) or named(before)[name].digest != spec.digest
    }


def test_the_proxy_runs_only_with_generators_and_they_share_the_cores(generated, monkeypatch):
    assert list(named(plan("upstreams: a"))) == ["coordinator", "frontend-0", "frontend-1"]
    monkeypatch.setattr(replicas, "usable_cores", lambda: 13)
    specs = named(plan(generated + "generators: 1\nprefill_generators: 1\ndecode_generators: 2"))
    own = {n: msgspec.msgpack.decode(s.settings, type=GeneratorSettings) for n, s in specs.items() if s.worker}
    assert "proxy" in specs and {settings.threads for settings in own.values()} == {3}
    roles = {"generator-0": "any", "prefill-0": "context", "decode-0": "generation", "decode-1": "generation"}
    assert {name: settings.role for name, settings in own.items()} == roles


def test_a_change_touches_only_the_processes_that_it_concerns(generated):
    text = generated + "engines: [{name: e, command: [sh, '{port}'], replicas: 2}]\n"
    first, frontends = plan(text), {"frontend-0", "frontend-1"}
    assert changed(first, plan(text + "policy: round_robin\ndrain_timeout: 1", first)) == frontends
    assert changed(first, plan(text.replace("replicas", "max_in_flight: 1, replicas"), first)) == frontends
    assert changed(first, plan(text.replace("[sh", "[env"), first)) == {*frontends, "e-0", "e-1"}
    assert changed(first, plan(text + "max_context: 99", first)) == {*frontends, "generator-0"}
    assert changed(first, plan(text, first, {"generators": 2})) == {"generator-1"}


def test_a_scaled_count_holds_until_the_settings_change_it():
    scaled = plan("upstreams: a\n", plan("upstreams: a\n"), {"http_workers": 5})
    reloaded = plan("upstreams: b\n", scaled)
    assert "frontend-4" in named(reloaded)
    assert list(named(plan("upstreams: b\nhttp_workers: 1", reloaded))) == ["coordinator", "frontend-0"]


def test_replicas_get_their_own_ports_devices_and_files():
    text = """
engines:
  - name: e
    command: [sh, "{port}", "--side={port:side}", '{"port": 1}', "{file:conf}"]
    files: {conf: "{name} {replica} {port:side}"}
    replicas: 2
    devices: [4, 5, 6, 7]
    kv_events: {endpoint: "tcp://127.0.0.1:{port:side}"}
"""
    specs = named(plan(text))
    _, port, side, braces, path = specs["e-1"].command.argv
    side = side.removeprefix("--side=")
    assert (braces, specs["e-1"].command.files) == ('{"port": 1}', {path: f"e-1 1 {side}"})
    assert specs["e-1"].command.env == {"CUDA_VISIBLE_DEVICES": "6,7"}
    assert specs["e-1"].worker.url == f"http://127.0.0.1:{port}"
    assert specs["e-1"].worker.kv_events.endpoint == f"tcp://127.0.0.1:{side}"
    assert len({port, side, specs["e-0"].command.argv[1], specs["e-0"].command.argv[2].removeprefix("--side=")}) == 4


def test_a_missing_program_is_refused_before_anything_is_touched():
    with pytest.raises(SettingsError, match=r"fleet\.yaml:3: e needs no-such-program, which is not on PATH"):
        plan("engines:\n- name: e\n  command: no-such-program {port}")
    with pytest.raises(SettingsError, match="e needs no-such-wrapper, which is not on PATH"):
        plan("engines:\n- name: e\n  command: sh {port}\n  wrapper: no-such-wrapper --fast")


WHOLE = "drain_timeout: 5\nupstreams:\n- a:8300\napi_keys: [secret]\n"


def test_no_cut_of_a_file_is_taken_for_a_new_config():
    first = plan(WHOLE)
    for length in range(len(WHOLE) - 1):
        with pytest.raises(SettingsError):
            plan(WHOLE[:length], first)
    assert plan(WHOLE[:-1], first).processes
    assert plan(WHOLE.replace("[secret]", "[]"), first).processes


@pytest.mark.parametrize("line", ["host: 0.0.0.0", "coordinator_port: 1", "state_dir: /elsewhere"])
def test_what_a_fleet_holds_cannot_change(line):
    with pytest.raises(SettingsError, match=f"fleet.yaml:5: {line.partition(':')[0]} cannot change"):
        plan(WHOLE + line, plan(WHOLE))


def test_each_generator_has_an_index_of_its_own_and_keeps_it_while_it_runs(generated):
    def indexes(made):
        specs = (spec for spec in made.processes if spec.role == "generator")
        return {spec.name: msgspec.msgpack.decode(spec.settings, type=GeneratorSettings).index for spec in specs}

    text = generated + "prefill_generators: 1\ndecode_generators: 2\n"
    grown = plan(text, plan(text), {"prefill_generators": 2})
    assert indexes(grown) == {"prefill-0": 0, "prefill-1": 3, "decode-0": 1, "decode-1": 2}
    moved = plan(text, grown, {"prefill_generators": 3, "decode_generators": 1})
    assert indexes(moved) == {"prefill-0": 0, "prefill-1": 3, "prefill-2": 2, "decode-0": 1}


@pytest.mark.parametrize("transport", ["nixl", "nccl"])
def test_a_kv_transport_s_missing_extra_is_named(generated, transport, monkeypatch):
    monkeypatch.setattr("fleet.generator.kv.libraries.find_spec", lambda name: None)
    text = generated + f"kv_transfer: {{transport: {transport}}}\n"
    assert plan(text).processes
    with pytest.raises(SettingsError, match=f"fleet.yaml:3: .*install Fleet with its `{transport}` extra$"):
        plan(text + "prefill_generators: 1\ndecode_generators: 1\n")


def test_an_upgrade_replaces_all_of_fleets_own_processes_once(generated):
    text = generated + "generators: 1\nengines: [{name: e, command: [sh, '{port}']}]\n"
    first = plan(text, plan(text), {"http_workers": 1})
    upgraded = plan(text, first, UPGRADE_COUNTS)
    assert changed(first, upgraded) == {"coordinator", "proxy", "generator-0", "frontend-0"}
    assert changed(upgraded, plan(text, upgraded, {})) == set()
    assert changed(upgraded, plan(text, upgraded)) == {"frontend-0"}


def test_a_command_that_only_a_new_release_has_changed_waits_for_a_reload(monkeypatch):
    text = "engines: [{name: e, command: [sh, '{port}']}]\n"
    first = plan(text)
    monkeypatch.setattr(replicas, "digest_of", lambda command: "another command")
    upgraded = plan(text, first, UPGRADE_COUNTS)
    assert "e-0" not in changed(first, upgraded)
    assert "this release has another command for e; `fleetctl reload` applies it" in upgraded.warnings
    scaled = plan(text, upgraded, {"http_workers": 1})
    assert "e-0" not in changed(upgraded, scaled)
    assert "e-0" in changed(scaled, plan(text, scaled))
