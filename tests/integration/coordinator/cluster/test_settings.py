"""The `cluster` section, as `fleetctl check` and `up` read it."""

import subprocess
import sys

import pytest
import yaml

from fleet.schema.tree import SettingsError
from fleet.settings.load import load
from fleet.settings.show import show
from fleet.settings.sources import Sources

SECRET = "sixteen characters or more"
FAR = {"etcd": ["192.0.2.1"], "secret": SECRET}
VLLM = {"preset": "vllm", "model": "org/model", "accelerator": "cpu", "host": "192.0.2.2"}
COMMAND = {"name": "e", "command": ["e", "{port}"], "host": "0.0.0.0"}


def read(tmp_path, cluster, **others):
    path = tmp_path / "fleet.yaml"
    path.write_text(yaml.safe_dump({"cluster": cluster, **others}))
    return load(Sources.gather({}, str(path)))


def test_etcd_urls_as_people_type_them_and_no_default_generator(tmp_path):
    settings = read(tmp_path, {"etcd": ["localhost", "etcd://[::1]:1,http://127.0.0.1:2/"]}).settings
    assert settings.cluster.etcd == ("http://localhost:2379", "http://[::1]:1", "http://127.0.0.1:2")
    assert settings.generator_count == 0


def test_secrets_come_from_a_file_and_are_never_shown(tmp_path):
    (tmp_path / "secret").write_text(f"{SECRET}\n")
    cluster = {"etcd": ["192.0.2.1"], "secret_file": "secret", "etcd_user": "u", "etcd_password": "hunter2"}
    settings = read(tmp_path, cluster | {"engine_api_key": "hunter3", "trtllm_auth_key": "hunter4"}).settings
    assert settings.cluster.secret == SECRET
    assert SECRET not in show(settings) and "hunter" not in show(settings)


@pytest.mark.parametrize(
    ("cluster", "others", "message"),
    [
        ({"etcd": ["192.0.2.1"]}, {}, "needs a secret"),
        ({"etcd": ["localhost"], "advertise": "192.0.2.2"}, {}, "needs a secret"),
        ({"coordinator_url": "192.0.2.1:7000"}, {}, "needs a secret"),
        ({"etcd": ["localhost"], "secret": "short"}, {}, "16 characters"),
        ({"etcd": ["http://user:hunter2@localhost"]}, {}, "not an etcd URL"),
        ({"etcd": ["localhost"], "coordinator_url": "localhost:1"}, {}, "not both"),
        ({"coordinator_url": "localhost"}, {}, "needs a port"),
        ({"etcd": ["localhost"], "advertise": "0.0.0.0"}, {}, "one address"),
        ({"etcd": ["localhost"], "allow": ["office"]}, {}, "not a network"),
        ({"etcd": ["localhost"], "etcd_user": "u"}, {}, "go together"),
        ({"etcd": ["https://localhost"], "etcd_ca_file": "none.pem"}, {}, "none.pem"),
        (FAR, {"upstreams": ["localhost:9"]}, "other nodes cannot reach"),
        (FAR, {"engines": [{"name": "e", "command": ["e", "{port}"]}]}, "other nodes cannot reach e"),
        ({"trtllm_uri": "http://192.0.2.1:8000"}, {}, "loopback"),
        ({"trtllm_uri": "http://localhost:8000"}, {"host": "0.0.0.0"}, "loopback"),
        ({"trtllm_uri": "http://localhost:9000"}, {}, "own port"),
    ],
)
def test_mistakes_are_refused_with_their_place(tmp_path, cluster, others, message):
    with pytest.raises(SettingsError, match=rf"fleet\.yaml:\d+: .*{message}") as refusal:
        read(tmp_path, cluster, **others)
    assert "hunter2" not in str(refusal.value)


def test_an_engine_beyond_loopback_with_no_key_gets_a_warning(tmp_path):
    loaded = read(tmp_path, FAR, engines=[COMMAND])
    assert any("no api_key" in warning for warning in loaded.warnings)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "127.0.0.1"])
def test_a_preset_that_other_nodes_cannot_reach_gets_advice_that_works(tmp_path, host):
    with pytest.raises(SettingsError, match=r"machine's address.*0\.0\.0\.0 works only for an entry with no `preset`"):
        read(tmp_path, FAR, engines=[VLLM | {"host": host}])
    assert read(tmp_path, FAR, engines=[VLLM]).settings.engines[0].host == "192.0.2.2"


@pytest.mark.parametrize(
    ("entry", "inherited", "is_open"),
    [
        (VLLM, {}, True),
        (VLLM | {"env": {"VLLM_API_KEY": "hunter2"}}, {}, False),
        (VLLM | {"args": ["--api-key", "hunter2"]}, {}, False),
        (VLLM, {"VLLM_API_KEY": "hunter2"}, False),
        (VLLM | {"preset": "llamacpp", "env": {"LLAMA_API_KEY": "hunter2"}}, {}, False),
        (VLLM | {"preset": "sglang", "env": {"VLLM_API_KEY": "hunter2"}}, {}, True),
        (VLLM | {"preset": "sglang", "args": ["--admin-api-key", "hunter2"]}, {}, True),
        (VLLM | {"preset": "sglang", "args": ["--api-key=hunter2"]}, {}, False),
        (VLLM | {"preset": "ollama"}, {"VLLM_API_KEY": "hunter2"}, True),
        (COMMAND, {}, True),
        (COMMAND | {"env": {"MY_TOKEN": "hunter2"}}, {}, False),
    ],
)
def test_a_key_that_is_only_sent_does_not_pass_for_protection(tmp_path, monkeypatch, entry, inherited, is_open):
    monkeypatch.setenv("VLLM_API_KEY", inherited.get("VLLM_API_KEY", ""))
    warnings = read(tmp_path, FAR, engines=[entry | {"api_key": "hunter2"}]).warnings
    assert ["may be open to anyone" in warning for warning in warnings] == [True] * is_open
    assert "hunter2" not in str(warnings)


def test_a_fleet_with_no_cluster_settings_imports_none_of_it():
    modules = "coordinator.__main__, frontends.process, fleet.cli.up, fleet.supervisor.planner.__main__"
    wanted = "('coordinator.cluster', 'cryptography', 'fleet.supervisor.planner.node_id', 'frontends.forwarding')"
    code = f"import sys, {modules}; print([name for name in sys.modules if name.startswith({wanted})])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
