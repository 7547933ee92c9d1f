"""Environment variables in secrets."""

import pytest
from click.testing import CliRunner

from fleet.cli.main import main
from fleet.schema.tree import SettingsError
from tests.support.launcher_layouts import launched, loaded

VALUE = "hush-0123456789abcdef"
# Each secret, as a config with SECRET in its place, and how to find it in the settings.
SECRETS = {
    "api_keys: [SECRET]": lambda settings: settings.api_keys[0].key,
    "api_keys: [{name: red, key: SECRET}]": lambda settings: settings.api_keys[0].key,
    "admin_token: SECRET": lambda settings: settings.admin_token,
    "upstreams: [{url: a, api_key: SECRET}]": lambda settings: settings.upstreams[0].api_key,
    "decode: [{url: a, internal_auth_key: SECRET}]": lambda settings: settings.decode[0].internal_auth_key,
    "engines: [{name: e, command: sh, port: 1, env: {HF_TOKEN: SECRET}}]": lambda s: s.engines[0].env["HF_TOKEN"],
    "engines: [{preset: vllm, model: m, env: {HF_TOKEN: SECRET}}]": lambda s: s.engines[0].env["HF_TOKEN"],
    "engines: [{preset: trtllm, model: m, internal_auth_key: SECRET}]": lambda s: s.engines[0].internal_auth_key,
    "kv_transfer: {secret: SECRET}": lambda settings: settings.kv_transfer.secret,
    "cluster: {secret: SECRET}": lambda settings: settings.cluster.secret,
    "cluster: {etcd: localhost, etcd_user: u, etcd_password: SECRET}": lambda settings: settings.cluster.etcd_password,
    "cluster: {engine_api_key: SECRET}": lambda settings: settings.cluster.engine_api_key,
    "cluster: {trtllm_auth_key: SECRET}": lambda settings: settings.cluster.trtllm_auth_key,
}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("TEAM_KEY", VALUE)
    monkeypatch.setenv("BLANK", " ")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.delenv("ABSENT", raising=False)


@pytest.mark.parametrize("config", SECRETS)
def test_every_secret_is_expanded_once_and_never_shown(config, tmp_path):
    def read(secret):
        return SECRETS[config](loaded(config.replace("SECRET", f"'{secret}'")).settings)

    assert read("${TEAM_KEY}") == VALUE
    assert read("a-long-enough-$${TEAM_KEY}") == "a-long-enough-${TEAM_KEY}"
    with pytest.raises(SettingsError, match=r"^fleet.yaml:1: .* needs the environment variable ABSENT, which is unset"):
        read("${ABSENT}")
    (tmp_path / "fleet.yaml").write_text(config.replace("SECRET", "'${TEAM_KEY}'") + "\ngenerators: 0")
    for command in ("check", "plan"):
        result = CliRunner().invoke(main, [command, "-c", str(tmp_path / "fleet.yaml")])
        assert result.exit_code == 0, result.output
        assert VALUE not in result.output


@pytest.mark.parametrize("secret", ["pa$$word", "$2b$12$abc", "a${", "${1}", "$ABSENT"])
def test_any_other_dollar_stands_for_itself(secret):
    assert loaded(f"admin_token: '{secret}'").settings.admin_token == secret


@pytest.mark.parametrize(
    ("secret", "cause"),
    [("${BLANK}", "unset or empty"), ("${TEAM_KEY:-hush}", "no default value"), ("$TEAM_KEY", "write ${TEAM_KEY}")],
)
def test_a_reference_never_becomes_the_secret(secret, cause):
    with pytest.raises(SettingsError) as caught:
        loaded(f"admin_token: '{secret}'")
    assert cause in str(caught.value)
    assert "hush" not in str(caught.value)


def test_the_key_file_and_the_stores_url_are_expanded(tmp_path):
    (tmp_path / "keys").write_text("${TEAM_KEY}\n")
    settings = loaded("api_keys_file: keys\nstore: postgresql://me:${TEAM_KEY}@db/x", tmp_path).settings
    assert settings.api_keys[0].key == VALUE
    assert settings.store.url == f"postgresql://me:{VALUE}@db/x"


def test_commands_and_ordinary_variables_keep_their_text():
    [engine] = launched({"preset": "vllm", "args": ["--api-key", "${TEAM_KEY}"], "env": {"A": "${ABSENT}"}}).values()
    assert engine.argv[-1] == "${TEAM_KEY}"
    assert engine.env["A"] == "${ABSENT}"
