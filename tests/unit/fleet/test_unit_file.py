"""What `fleetctl systemd` does for the engines that a fleet runs."""

import os
import re
import shutil

import pytest
from click.testing import CliRunner

from fleet.cli.main import main


@pytest.fixture
def make_unit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make_unit(text):
        (tmp_path / "fleet.yaml").write_text(text)
        result = CliRunner().invoke(main, ["systemd", "-c", "fleet.yaml"])
        assert result.exit_code == 0, result.output
        return result

    return make_unit


def install(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o755)
    return path


def test_the_units_path_finds_each_engine_where_the_callers_path_did(make_unit, tmp_path, monkeypatch):
    python = install(tmp_path / "sglang/bin/python3")
    vllm = install(tmp_path / "vllm/bin/vllm")
    install(tmp_path / "vllm/bin/python3")
    monkeypatch.setenv("PATH", f"{tmp_path}/unrelated:{python.parent}:{vllm.parent}:{os.defpath}")
    unit = make_unit("engines: [{preset: vllm, model: a}, {preset: sglang, model: b}]").stdout
    [path] = re.findall(r"(?m)^Environment=PATH=(.*)", unit)
    assert shutil.which("vllm", path=path) == str(vllm)
    assert shutil.which("python3", path=path) == str(python)
    assert shutil.which("sh", path=path)
    assert "unrelated" not in path


def test_the_sandbox_shows_an_engines_interpreter_in_a_home(make_unit, tmp_path):
    program = install(tmp_path / "venv/bin/vllm")
    text = f"engines: [{{preset: vllm, model: a, command: [{program}, serve]}}]"
    (program.parent / "python3").symlink_to("/home/someone/.pyenv/bin/python3")
    assert "ProtectHome=read-only" in make_unit(text).stdout


def test_a_relative_program_keeps_its_working_directory(make_unit, tmp_path):
    install(tmp_path / "serve.sh")
    assert f"WorkingDirectory={tmp_path}\n" in make_unit("engines: [{name: e, command: './serve.sh {port}'}]").stdout


def test_a_program_that_the_unit_cannot_run_gets_a_note(make_unit, tmp_path):
    program = install(tmp_path / "closed/serve")
    program.parent.chmod(0o700)
    notes = make_unit(f"engines: [{{name: a, command: absent, port: 1}}, {{name: b, command: {program}, port: 2}}]")
    assert "a needs absent, which is not on PATH" in notes.stderr
    assert f"under {program.parent}, which is closed" in notes.stderr


def test_the_variables_that_secrets_need_get_a_note_and_stay_out_of_the_unit(make_unit, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "hush")
    monkeypatch.setenv("GPU_KEY", "hush")
    result = make_unit("api_keys: ['${TEAM_KEY}']\nupstreams: [{url: a, api_key_env: GPU_KEY}]")
    assert "does not inherit GPU_KEY, TEAM_KEY; put them in /etc/fleet/environment" in result.stderr
    assert "hush" not in result.output
