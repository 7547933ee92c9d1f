"""The real Codex CLI and Claude Code, from `make agents`, with the settings of docs/guides/coding-agents.md.

Each gets a home of its own and none of the caller's environment. Run them only where loopback is the whole network.
"""

import contextlib
import json
import os
import re
import signal
import subprocess

from tests.support.paths import ROOT

_PROGRAMS = ROOT / ".tools/agents/node_modules/.bin"
_RUN_SECONDS = 200
_GUIDE = ROOT / "docs/guides/coding-agents.md"
_CODEX_OFFLINE = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeedback.enabled = false\n"
_KEY = "unused"


class _Cli:
    def __init__(self, directory, url):
        self.home = directory / "home"
        self.project = directory / "project"
        self.url = url
        self.home.mkdir()
        self.project.mkdir()

    def _settings(self, heading):
        """The first block of code under that heading of the guide."""
        block = re.search(rf"## {heading}\n.*?```\w+\n(.*?)```", _GUIDE.read_text(), re.DOTALL)[1]
        return block.replace("http://127.0.0.1:8000", self.url).replace("$FLEET_KEY", _KEY)

    def _events(self, program, arguments, env):
        """Runs the program to its end, and returns the lines of JSON that it printed."""
        assert (_PROGRAMS / program).exists(), f"{program} is not installed; `make agents` installs it"
        command = [str(_PROGRAMS / program), *arguments]
        env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "TMPDIR": str(self.home), **env}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        with subprocess.Popen(
            command, cwd=self.project, env=env, text=True, start_new_session=True, **pipes
        ) as process:
            try:
                output, _ = process.communicate(timeout=_RUN_SECONDS)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        print(output[-20_000:])
        return [json.loads(line) for line in output.splitlines()]


class Codex(_Cli):
    def run(self, *arguments, model=None, **provider):
        """The last message, and every error or retry that was reported. `provider` has more of its settings."""
        (self.home / ".codex").mkdir(exist_ok=True)
        settings = "".join(f"{name} = {value}\n" for name, value in provider.items())
        (self.home / ".codex/config.toml").write_text(_CODEX_OFFLINE + self._settings("Codex CLI") + settings)
        flags = ["--json", "--skip-git-repo-check", "--sandbox", "workspace-write"]
        if model:
            flags += ["--model", model]
        events = self._events("codex", ["exec", *flags, *arguments], {"FLEET_KEY": _KEY})
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        said = [item["text"] for item in items if item["type"] == "agent_message"]
        return said[-1] if said else None, [event["message"] for event in events if event["type"] == "error"]


class ClaudeCode(_Cli):
    def run(self, prompt, **env):
        """The last message, and every error or retry that was reported."""
        env |= dict(re.findall(r"export (\w+)=(\S+)", self._settings("Claude Code")))
        env |= {
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_AUTOUPDATER": "1",
        }
        flags = ["--output-format", "stream-json", "--verbose", "--permission-mode", "acceptEdits"]
        events = self._events("claude", ["--print", prompt, *flags, "--allowedTools", "Bash"], env)
        errors = [
            each for each in events if each.get("is_error") or each.get("error") or "retry" in str(each.get("subtype"))
        ]
        return events[-1].get("result"), errors
