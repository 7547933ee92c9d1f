"""An engine process whose model follows a script: `python -m tests.support.agent_engine DIRECTORY PORT KIND`.

The model's answer is the script's step for the number of assistant turns in the request. Engines that share a
directory share the script and the log of requests. The kind `vllm` has /v1/messages and goes on from token ids; the
kind `chat-only` is an engine that Fleet does not know.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import uuid
from pathlib import Path
from types import SimpleNamespace

from tests.support.engine import LAST_CHUNK, SSE_HEAD, Engine, Visit, chunk, event
from tests.support.fleet import free_port
from tests.support.paths import ROOT
from tests.support.scripted_answers import Answer, answer_token_route, documents, events_for, message_event

MODEL = "coder"
SUMMARY = "This is a summary."  # the answer to any request without tools
_MESSAGE = {"type": "message", "role": "assistant", "model": MODEL, "content": [], "stop_reason": None}


class Script:
    """The test's end of the directory."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def write(self, answers, troubles=None):
        """`troubles` has for some steps what befalls the engine once: "kill" or a number of seconds of silence, in
        the middle of the step's last call; "nonsense" in its text; or an error reply, as its status and body.
        """
        for path in self.directory.iterdir():
            path.unlink()
        (self.directory / "answers").write_text(json.dumps(answers))
        for step, trouble in (troubles or {}).items():
            (self.directory / f"trouble-{step}").write_text(json.dumps(trouble))

    def requests(self):
        """The paths and bodies that engines got, oldest first."""
        return [json.loads(line) for line in (self.directory / "requests").read_text().splitlines()]

    def take_trouble(self, step):
        path = self.directory / f"trouble-{step}"
        if not path.exists():
            return None
        trouble = json.loads(path.read_text())
        path.unlink()
        return trouble


class AgentEngine:
    def __init__(self, script, kind):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.process = None
        module = [sys.executable, "-m", __name__, str(script.directory), str(port), kind]
        self._command = ["setpriv", "--pdeathsig", "KILL", *module]

    def start(self):
        """Does nothing while the process runs."""
        if self.process is None or self.process.poll() is not None:
            self.process = subprocess.Popen(self._command, cwd=ROOT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def _in_full(document):
    """An event with the fields that real clients insist on."""
    if "choices" not in document:
        if start := document.get("message"):
            start |= _MESSAGE | {"usage": start["usage"] | {"output_tokens": 0}}
        return message_event(document.pop("type"), **document)
    for choice in document["choices"]:
        choice["index"] = 0
        for call in choice["delta"].get("tool_calls", ()):
            call |= {"type": "function"} if "id" in call else {}
    if usage := document.get("usage"):
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
    return event(document | {"object": "chat.completion.chunk", "created": 1, "model": MODEL})


def _answer(visit, script, kind):
    path = visit.path.partition("?")[0]
    request = json.loads(visit.body)
    if path in ("/tokenize", "/detokenize") and kind == "vllm":
        visit.send_json(answer_token_route(path, request))
    elif path != "/v1/chat/completions" and (path, kind) != ("/v1/messages", "vllm"):
        visit.send_json({"detail": "Not Found"}, 404)
    elif not request.get("stream"):  # a health check
        visit.generate()
    else:
        with (script.directory / "requests").open("ab", buffering=0) as log:
            log.write(json.dumps({"path": path, **request}).encode() + b"\n")
        _stream(visit, script, path, request)


def _stream(visit, script, path, request):
    turns = sum(message["role"] == "assistant" for message in request["messages"])
    step = turns - bool(request.get("continue_final_message"))
    answer = Answer(text=SUMMARY)
    trouble = None
    if request.get("tools"):
        answer = Answer(*json.loads((script.directory / "answers").read_text())[step])
        trouble = script.take_trouble(step)
    if isinstance(trouble, list):
        visit.send_json(trouble[1], trouble[0])
        return
    sent = SimpleNamespace(path=path, json=lambda: request)
    events = events_for(sent, answer, uuid.uuid4().hex[:12])
    arguments = [each for each in events if b'"arguments"' in each or b'"partial_json"' in each]
    visit.send(SSE_HEAD)
    for each in events:
        if trouble == "nonsense" and each is events[events.index(arguments[0]) - 3]:
            visit.send(chunk(event({"choices": "nonsense"})) + LAST_CHUNK)
            return
        if trouble and each is arguments[-3]:
            if trouble == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if visit.wait_for_hang_up(trouble):
                return
        visit.send(chunk(b"".join(map(_in_full, documents(each))) or each))
    visit.send(LAST_CHUNK)


class _Visit(Visit):
    def do_GET(self):
        if self.path == "/version" and self.engine.owner == "vllm":
            self.send_json({"version": "0.35.0"})
        else:
            super().do_GET()

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers["content-length"]))
        _answer(self, Script(sys.argv[1]), self.engine.owner)


if __name__ == "__main__":
    with Engine(MODEL, port=int(sys.argv[2]), owner=sys.argv[3], visit=_Visit):
        threading.Event().wait()
