"""The config files, settings and plug-ins that an earlier release documented work with this code."""

import json
import os
import re
import subprocess
import sys

import yaml

from tests.support.engine import MODEL, Engine
from tests.support.fleet import Fleet, wait_until
from tests.support.paths import ROOT

# Runs `fleetctl check` on each file that is named, in one process, since a start costs far more than a check.
CHECK_FILES = """
import json, sys
from click.testing import CliRunner
from fleet.cli.main import main
results = {path: CliRunner().invoke(main, ["check", "-c", path]) for path in sys.argv[1:]}
print(json.dumps({path: [result.exit_code, result.stdout, result.stderr] for path, result in results.items()}))
"""

# Reads everything that the docs promise to a policy, and writes it down.
RECORDING_POLICY = """
import json, pathlib

class Recording(LeastWork):
    def choose(self, request, workers, now):
        key = request.key
        seen = {
            "request": [request.model, request.role, request.tenant, key.conversation_id],
            "key": [key.num_tokens, len(key.block_hashes)],
            "workers": {w.id: [w.in_flight, w.pending_tokens(now), w.cached_tokens(request)] for w in workers},
        }
        pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(seen))
        assert super().choose(request, workers, now) in workers
        return max(workers, key=lambda worker: worker.id)
"""

# Prints the parameters of each public function and method, and whether each has a default.
DESCRIBE_SURFACE = """
import inspect, json
from fleet.generator import engine
from fleet.generator.engine import ModelError
from fleet.generator.engines.sim import continuation

def parameters(function):
    return [[p.name, p.default is not p.empty] for p in inspect.signature(function).parameters.values()]

surface = {"continuation": parameters(continuation)}
for name, value in vars(engine).items():
    if inspect.isclass(value) and value.__module__ == engine.__name__ and not issubclass(value, Exception):
        for member, function in inspect.getmembers(value, inspect.isfunction):
            if member == "__init__" or not member.startswith("_"):
                surface[f"{name}.{member}"] = parameters(function)
print(json.dumps(surface))
"""


def check_files(paths, env):
    command = [sys.executable, "-P", "-c", CHECK_FILES, *map(str, paths)]
    needed = {"GPU_KEY": "a key", "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "HF_HUB_OFFLINE": "1"}
    return json.loads(subprocess.check_output(command, env={**os.environ, **needed, **env}))


def test_the_config_files_in_its_docs_mean_the_same(release, tmp_path):
    paths = []
    for page in sorted((release.directory / "docs").glob("*.md")):
        for number, text in enumerate(release.examples(page.name, "yaml")):
            paths.append(tmp_path / f"{page.stem}-{number}.yaml")
            paths[-1].write_text(text)
    # Left out: other programs' files, and examples that name files which are not here.
    valid = {path: shown for path, (code, shown, _) in check_files(paths, release.env).items() if code == 0}
    assert len(valid) >= 15

    for path, (code, shown, errors) in check_files(valid, {}).items():
        assert code == 0, errors
        assert without_commands(shown) == without_commands(valid[path]), path


def without_commands(shown):
    """The settings that `check` printed, less what presets expand to. That follows the engines' own releases."""
    settings = yaml.safe_load(shown)
    for engine in settings.get("engines", ()):
        for key in engine.keys() - {"name", "role", "replicas", "devices", "models"}:
            del engine[key]
    return settings


def test_its_settings_and_flags_still_exist(release):
    def documented(page):
        """Each key with its section, and each flag. The page is generated from the schema."""
        names = set()
        for section in page.split("\n## "):
            title = section.partition("\n")[0]
            for key, flag in re.findall(r"^\| `([\w.]+)`(?: \(`(--[\w-]+)`\))? \|", section, re.MULTILINE):
                names |= {(title, key), flag}
        return names

    released = documented(release.doc("settings.md"))
    assert len(released) > 100
    assert released - documented((ROOT / "docs/reference/settings.md").read_text()) == set()


def test_the_policy_in_its_docs_gets_all_that_they_promise(release, tmp_path):
    (example,) = (text for text in release.examples("routing.md", "python") if "def choose" in text)
    (tmp_path / "my_policy.py").write_text(example + RECORDING_POLICY)
    with Engine() as first, Engine() as second:
        config = {
            "upstreams": [{"url": first.url, "id": "a"}, {"url": second.url, "id": "b"}],
            "policy": "my_policy:Recording",
            "api_keys": [{"name": "alice", "key": "key-of-alice"}],
        }
        with Fleet(tmp_path, config=config, env={"PYTHONPATH": str(tmp_path)}) as fleet:
            wait_until(lambda: all(w["state"] == "healthy" for w in fleet.status()["workers"]), "both engines")
            for _ in range(2):
                fleet.openai("key-of-alice").completions.create(model=MODEL, prompt="a long prompt " * 200)
                fleet.wait_idle()
            assert fleet.status()["warnings"] == []
        assert [len(first.seen), len(second.seen)] == [0, 2]

    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["request"] == [MODEL, "any", "alice", None]
    assert min(seen["key"]) > 0
    assert seen["workers"]["a"] == [0, 0, 0]
    assert seen["workers"]["b"][2] > 0


def test_the_engine_in_its_docs_serves(release, tmp_path, model_dir):
    (example,) = release.examples("engines.md", "python")
    (tmp_path / "echo.py").write_text(example)
    with Fleet(tmp_path, "--model", model_dir, "--engine", "echo:Echo", env={"PYTHONPATH": str(tmp_path)}) as fleet:
        reply = fleet.openai().completions.create(model=str(model_dir), prompt=" quick brown fox", max_tokens=3)
    assert reply.choices[0].text == " quick brown fox"


def test_the_python_surface_that_engines_use_keeps_its_signatures(release):
    command = [sys.executable, "-P", "-c", DESCRIBE_SURFACE]
    released = json.loads(subprocess.check_output(command, env=release.env))
    current = json.loads(subprocess.check_output(command))
    assert "Engine.prefill" in released
    for name, parameters in released.items():
        assert current[name][: len(parameters)] == parameters, name
        assert all(has_default for _, has_default in current[name][len(parameters) :]), name
