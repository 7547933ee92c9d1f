"""The real Codex CLI and Claude Code do a scripted task through Fleet, whatever befalls their engine."""

import base64
import json

import pytest

from tests.support.agent_clis import ClaudeCode, Codex
from tests.support.agent_engine import SUMMARY
from tests.support.scripted_answers import Answer

pytestmark = [pytest.mark.real, pytest.mark.timeout(400)]
on_both_kinds = pytest.mark.parametrize("fleet", ["vllm", "chat-only"], indirect=True)

DONE = Answer("That is all.", "Done.")
PATCH = "*** Begin Patch\n*** Add File: notes.txt\n+héllo\n*** End Patch\n"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@pytest.fixture
def codex(tmp_path, fleet):
    return Codex(tmp_path, fleet.url)


@pytest.fixture
def claude(tmp_path, fleet):
    return ClaudeCode(tmp_path, fleet.url)


def step(*calls):
    return Answer("I must think first.", "I will do the next step.", calls)


def codex_logs(word):
    return "exec_command", {"cmd": f"echo {word} >> log", "login": False}


def claude_logs(word):
    return "Bash", {"command": f"echo {word} >> log"}


def logged(cli):
    return sorted((cli.project / "log").read_text().split())


def last_messages(fleet, role):
    return [message for message in fleet.script.requests()[-1]["messages"] if message["role"] == role]


@on_both_kinds
def test_codex_finishes_though_its_worker_is_killed_inside_a_call(fleet, codex):
    (codex.project / "dot.png").write_bytes(base64.b64decode(PIXEL))
    steps = [
        step(codex_logs("a"), ("view_image", {"path": "dot.png"})),
        step(codex_logs("b"), codex_logs("c")),
        step(("goals__get_goal", {})),
    ]
    fleet.begin([*steps, DONE], {1: "kill"})
    assert codex.run("Do the task.") == (DONE.text, [])
    assert logged(codex) == ["a", "b", "c"]
    fleet.assert_served(requests=4, kills=1)
    turns = [(turn["reasoning_content"], turn["content"]) for turn in last_messages(fleet, "assistant")]
    assert turns == [(each.reasoning, each.text) for each in steps]
    assert "goal" in json.loads(last_messages(fleet, "tool")[-1]["content"])
    assert last_messages(fleet, "user")[-1]["content"][0]["image_url"]["url"].startswith("data:image/")


def test_codex_patches_and_searches_for_tools_with_a_model_that_it_knows(fleet, codex):
    steps = [
        step(("apply_patch", {"input": PATCH})),
        step(("tool_search", {"query": "get goal"})),
        step(("goals__get_goal", {})),
    ]
    fleet.begin([*steps, DONE], {0: "kill"})
    assert codex.run("Do the task.", model="gpt-5.5") == (DONE.text, [])
    assert (codex.project / "notes.txt").read_text() == "héllo\n"
    fleet.assert_served(requests=4, kills=1)
    first, *_, last = ([tool["function"]["name"] for tool in each["tools"]] for each in fleet.script.requests())
    assert "goals__get_goal" in set(last) - set(first)
    assert "goal" in json.loads(last_messages(fleet, "tool")[-1]["content"])


def test_codex_runs_code_with_a_model_whose_tools_come_as_an_item(fleet, codex):
    code = f"await tools.exec_command({json.dumps(codex_logs('a')[1])})"
    fleet.begin([step(("functions__exec", {"input": code})), DONE])
    assert codex.run("Do the task.", model="gpt-6.1-sol") == (DONE.text, [])
    assert logged(codex) == ["a"]


def test_codex_waits_for_a_call_that_takes_longer_than_its_idle_limit(fleet, codex):
    fleet.begin([step(codex_logs("a")), DONE], {0: 8})
    assert codex.run("Do the task.", stream_idle_timeout_ms=5000) == (DONE.text, [])
    assert logged(codex) == ["a"]
    fleet.assert_served(requests=2, kills=0)


def test_codex_retries_a_stream_that_cannot_be_saved_and_keeps_none_of_it(fleet, codex):
    fleet.begin([step(codex_logs("a")), DONE], {0: "nonsense"})
    said, errors = codex.run("Do the task.")
    assert (said, len(errors), logged(codex)) == (DONE.text, 1, ["a"])
    assert [turn["content"] for turn in last_messages(fleet, "assistant")] == [step().text]


def test_codex_compacts_its_history_after_an_overflow(fleet, codex):
    overflow = {"error": {"message": "This model's maximum context length is 9 tokens.", "code": 400}}
    fleet.begin([DONE], {0: [400, overflow]})
    _, (error,) = codex.run("Do the task.")
    assert "context window" in error
    assert codex.run("resume", "--last", "Go on.") == (DONE.text, [])
    assert SUMMARY in last_messages(fleet, "user")[-1]["content"]


@pytest.mark.parametrize(
    ("fleet", "path"), [("vllm", "/v1/messages"), ("chat-only", "/v1/chat/completions")], indirect=["fleet"]
)
def test_claude_code_finishes_though_its_worker_is_killed_inside_a_call(fleet, claude, path):
    write = "Write", {"file_path": str(claude.project / "notes.txt"), "content": "héllo\n"}
    fleet.begin([step(claude_logs("a")), step(claude_logs("b"), write), step(claude_logs("c")), DONE], {1: "kill"})
    assert claude.run("Do the task.") == (DONE.text, [])
    assert (logged(claude), (claude.project / "notes.txt").read_text()) == (["a", "b", "c"], "héllo\n")
    fleet.assert_served(requests=4, kills=1)
    assert fleet.script.requests()[-1]["path"] == path
    history = json.dumps(last_messages(fleet, "assistant"))
    assert (history.count(step().reasoning), history.count(step().text)) == (3, 3)


def test_claude_code_waits_for_a_call_that_takes_longer_than_its_idle_limit(fleet, claude):
    fleet.begin([step(claude_logs("a")), DONE], {0: 13})
    assert claude.run("Do the task.", CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS="10000") == (DONE.text, [])  # its lowest
    assert logged(claude) == ["a"]
    fleet.assert_served(requests=2, kills=0)


@on_both_kinds
def test_claude_code_compacts_its_history_after_an_overflow(fleet, claude):
    overflow = {"error": {"message": "This model's maximum context length is 9 tokens.", "code": 400}}
    fleet.begin([step(claude_logs("a")), step(claude_logs("b")), DONE], {2: [400, overflow]})
    assert claude.run("Do the task.") == (DONE.text, [])
    assert "ran out of context" in json.dumps(last_messages(fleet, "user"))
