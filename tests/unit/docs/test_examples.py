"""The manual's config files pass `fleetctl check`, and the commands and settings that it names exist."""

import itertools
import os
import re
import shlex

import click
import pytest
import trustme
from click.testing import CliRunner

from fleet.cli.main import main
from fleet.generator.engines import catalog
from fleet.settings.sources import all_settings
from tests.support.manual import page, pages

SECRET = "a-secret-that-is-long-enough"
# What ends a command's own words in a shell line. A comment is gone by then.
SHELL_OPERATOR = re.compile(r"[|&;<>()]+")
# Files and span attributes that look like a section's key.
NOT_SETTINGS = {"routing.snapshot", "store.sqlite", "http.request", "http.route", "http.response"}


def located(languages):
    return [(f"{each.name}:{line}", text) for each in pages() for _, line, text in each.blocks(*languages)]


def fleetctl_calls(script):
    """The arguments of each `fleetctl` in a shell script or a console session."""
    for line in script.replace("\\\n", " ").splitlines():
        for call in re.finditer(r"(?<![\w`-])fleetctl (?=(.*))", line.partition(" # ")[0]):
            words = shlex.shlex(call[1], posix=True, punctuation_chars=True)
            words.whitespace_split = True
            yield list(itertools.takewhile(lambda word: not SHELL_OPERATOR.fullmatch(word), words))


def find_command(words):
    """The subcommand that the first words name, and the remaining words."""
    command = main
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        command = command.get_command(click.Context(command), words[0])
        assert command, f"there is no command {words[0]!r}"
        words = words[1:]
    return command, words


@pytest.fixture(scope="module")
def etc(tmp_path_factory):
    """Takes the place of /etc/fleet, with the files that the examples name."""
    directory = tmp_path_factory.mktemp("etc")
    certificate = trustme.CA().issue_cert("fleet.example.com")
    certificate.cert_chain_pems[0].write_to_path(directory / "fullchain.pem")
    certificate.private_key_pem.write_to_path(directory / "key.pem")
    (directory / "keys").write_text("a-key\n")
    return directory


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs `fleetctl check` as on a machine with eight GPUs and every engine's extra, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("FLEET_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    monkeypatch.setattr(catalog, "_require_extra", lambda engine: None)

    def run(*arguments, env):
        result = CliRunner().invoke(main, ["check", *arguments], env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output

    return run


CONFIGS = located(["yaml", "yml"])
CALLS = [
    (f"{place}-{number}", words)
    for place, script in located(["sh", "bash", "shell", "console"])
    for number, words in enumerate(fleetctl_calls(script))
]


def test_the_examples_are_found():
    assert len(CONFIGS) > 30
    assert len(CALLS) > 50


@pytest.mark.parametrize("text", [pytest.param(text, id=place) for place, text in CONFIGS])
def test_a_config_example_passes_check(text, check, etc, tmp_path):
    (tmp_path / "fleet.yaml").write_text(text.replace("/etc/fleet", str(etc)))
    variables = re.findall(r"(?:\$\{|api_key_env: )(\w+)", text)
    check("-c", "fleet.yaml", env={name: f"{SECRET}-{name}" for name in variables})


@pytest.mark.parametrize("words", [pytest.param(words, id=place) for place, words in CALLS])
def test_a_command_line_parses(words, check, etc, tmp_path):
    for trace in (word for word in words if word.endswith(".jsonl")):
        (tmp_path / trace).touch()
    command, arguments = find_command([word.replace("/etc/fleet", str(etc)) for word in words])
    context = command.make_context(command.name, list(arguments))
    # The flags of `up` are only text until the settings are read.
    if command.name == "up" and not context.params["config"]:
        check(*arguments, env={"FLEET_CLUSTER_SECRET": SECRET})


@pytest.mark.parametrize("source", pages(), ids=lambda source: source.name)
def test_the_commands_flags_and_settings_in_the_prose_exist(source):
    settings = {name for name, _ in all_settings()}
    sections = {name.partition(".")[0] for name in settings if "." in name}
    for code in (token.content for token in source.inline("code_inline")):
        if code.startswith("fleetctl ") and "COMMAND" not in code:
            command, arguments = find_command(code.split()[1:])
            options = command.get_params(click.Context(command))
            flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
            assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(arguments))) <= flags, code
        elif (match := re.match(r"(\w+)\.(\w+)", code)) and match[1] in sections and match[0] not in NOT_SETTINGS:
            assert match[0] in settings


def test_the_reference_lists_every_command():
    shown = " ".join(token.content for token in page("docs/reference/commands.md").inline("code_inline"))
    assert set(main.list_commands(click.Context(main))) - set(re.findall(r"fleetctl (\w+)", shown)) == set()
