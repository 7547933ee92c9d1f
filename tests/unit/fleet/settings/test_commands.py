"""A command that is written as text."""

import random
import subprocess
import textwrap

import pytest

from fleet.schema.shell import split_command
from fleet.schema.tree import SettingsError
from tests.support.launcher_layouts import loaded


def command(text, style="|", entry="name: e\n  port: 1"):
    block = textwrap.indent(text, "    ")
    return list(loaded(f"engines:\n- {entry}\n  command: {style}\n{block}\n").settings.engines[0].command)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("serve --name 'a b' --port {port}", ["serve", "--name", "a b", "--port", "{port}"]),
        ("serve\n# --ctx 4096\n--fast  # it's quicker", ["serve", "--fast"]),
        ("serve \\\n  --a 1 \\\n  # --b 2 \\\n  --c 3 \\", ["serve", "--a", "1", "--c", "3"]),
        ("serve a#b '#c' \\#d '|' ''", ["serve", "a#b", "#c", "#d", "|", ""]),
        ('serve $HOME "${HOME}" ~ * A=1', ["serve", "$HOME", "${HOME}", "~", "*", "A=1"]),
        ("""serve '{"a":\n 1}' "\\$ \\n \\"" """, ["serve", '{"a":\n 1}', '$ \\n "']),
    ],
)
def test_text_is_split_into_words_and_nothing_is_expanded(text, words):
    assert command(text) == words
    assert command(text, entry="preset: vllm\n  model: m\n  accelerator: cpu")[: len(words) + 1] == [*words, "m"]


def test_folded_lines_are_words_too():
    assert command("serve\n--a 1", ">") == ["serve", "--a", "1"]


@pytest.mark.parametrize(
    ("text", "style", "cause"),
    [
        ("serve 'a", "|", "has a quote that is not closed"),
        ("serve \\ \n--a", "|", "has a space after a `\\`"),
        ("serve\n# --a 1\n--b 2", ">", "write it as `command: |`"),
        ("serve \\\n--a 1", ">", "write it as `command: |`"),
        ("serve \\\n--a 1", "", "write it as `command: |`"),
        ("cd /opt && serve", "|", "has the operator &&, but no shell runs it"),
        ("serve 2>&1", "|", "has the operator 2>&1"),
        ("HF_TOKEN=hush serve", "|", "starts by setting HF_TOKEN, but no shell runs it; put that under `env`"),
    ],
)
def test_text_that_would_be_misread_is_refused(text, style, cause):
    with pytest.raises(SettingsError, match=r"^fleet.yaml:4: engines\[0\].command") as caught:
        command(text, style)
    assert cause in str(caught.value)


def test_the_words_are_those_that_a_real_shell_gives():
    draw = random.Random(0)
    pieces = ["a", "b", " ", " ", "\t", "#", "\\\n", "\\#", "\\\\", "\\'", "x\\ ", "''", "' #\\'", '"\\"\\a\\\n #\'"']
    for _ in range(200):
        # After a comment the shell would run the next line as a command, so a text has `#` or `\` and a line break.
        banned = draw.choice([["#"], [piece for piece in pieces if "\n" in piece]])
        text = "x " + "".join(draw.choices([piece for piece in pieces if piece not in banned], k=12))
        printed = subprocess.run(["sh", "-c", f"printf '%s\\0' {text}"], capture_output=True, text=True, check=True)
        assert split_command(text) == printed.stdout.split("\0")[:-1], text
