"""Load that never retries, and views of a fleet's processes."""

import itertools
import json
import sys
import threading

import httpx
import psutil

from tests.support.engine import MODEL, expected_text
from tests.support.fleet import wait_until
from tests.support.paths import ROOT


def stand_in(*arguments, **entry):
    """An `engines` entry."""
    command = [sys.executable, "-P", str(ROOT / "tests/support/engine.py"), "--port", "{port}", *arguments]
    return {"name": "words", "command": command, **entry}


def stream(client, prompt, tokens, model=MODEL):
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "stream": True, "temperature": 0}
    with client.stream("POST", "/v1/completions", json=body) as reply:
        assert reply.status_code == 200, reply.read()
        events = [line[6:] for line in reply.iter_lines() if line.startswith("data: ")]
    assert events[-1] == "[DONE]", events[-2:]
    return "".join(choice["text"] for event in events[:-1] for choice in json.loads(event)["choices"])


class Traffic:
    """Streams on kept and on new connections for as long as the block lasts. Any error or wrong text fails it."""

    PROMPTS = ("the river", "a small hill", "over the bridge")

    def __init__(self, fleet, model=MODEL, expected=expected_text, tokens=10):
        self.done, self.errors, self._over = 0, [], threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=(fleet.url, kept, model, expected, tokens)) for kept in (0, 0, 1, 1)
        ]

    def _run(self, url, kept, model, expected, tokens):
        limits = httpx.Limits(max_keepalive_connections=kept)
        with httpx.Client(base_url=url, limits=limits, timeout=60, trust_env=False, verify=False) as client:
            for prompt in itertools.cycle(self.PROMPTS):
                if self._over.is_set():
                    return
                try:
                    assert stream(client, prompt, tokens, model) == expected(prompt, tokens)
                    self.done += 1
                except (AssertionError, httpx.HTTPError, LookupError) as error:
                    self.errors.append(repr(error))
                    return

    def flows(self):
        goal = self.done + 8
        wait_until(lambda: self.done >= goal or self.errors, "more replies", 60)
        assert not self.errors

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                self.flows()
        finally:
            self._over.set()
            for thread in self._threads:
                thread.join()
        assert not self.errors


def rows(fleet, name):
    return [row for row in fleet.status()["processes"] if row["name"] == name]


def replaced(fleet, name, pid):
    """Waits until another process is ready under that name, and returns its row."""
    return wait_until(
        lambda: next((row for row in rows(fleet, name) if row["state"] == "ready" and row["pid"] != pid), None),
        f"{name} to be replaced",
        60,
    )


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def succeeds(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def model_entry(name, *arguments, **entry):
    """An `engines` entry whose stand-in serves the model of that name."""
    return stand_in("--model", name, *arguments, name=name, models=[name], **entry)


def model_state(fleet, name):
    return next(model for model in fleet.status()["model_states"] if model["name"] == name)


def wait_for_state(fleet, name, state, timeout=30):
    wait_until(lambda: model_state(fleet, name)["state"] == state, f"{name} to be {state}", timeout)


def replicas_of(fleet, name):
    """The pids of an entry's processes that are ready, by name."""
    own = (row for row in fleet.status()["processes"] if row["name"].rpartition("-")[0] == name)
    return {row["name"]: row["pid"] for row in own if row["state"] == "ready"}
