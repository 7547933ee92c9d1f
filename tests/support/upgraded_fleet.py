"""A fleet with every kind of process, and two builds to upgrade it between."""

import re
import sys

import psutil
from tokenizers import Tokenizer

from fleet.generator.engines.sim import continuation
from tests.support.fleet import Fleet, wait_until
from tests.support.releases import Build, Installation
from tests.support.supervised_fleet import Traffic, stand_in, succeeds
from tests.support.tiny_model import write_tiny_model

# Prints numbered lines. Each is only half written for nearly all of the time.
COUNTS_ALOUD = """
import itertools, os, time
for number in itertools.count():
    os.write(1, f"{number - 1} whole\\nline {number} after ".encode())
    time.sleep(0.02)
"""


class UpgradedFleet(Fleet):
    """The second of its `builds` has the next wire version."""

    def __init__(self, directory, *, generators=2, engines=(), env=None, **config):
        self.builds = [Build(directory / "first"), Build(directory / "second")]
        self.builds[1].raise_wire_version()
        self.build = self.builds[0]
        self._installation = Installation(self.build, directory)
        self._model_dir = write_tiny_model(directory / "tiny", weights=False)
        self._tokenizer = Tokenizer.from_file(str(self._model_dir / "tokenizer.json"))
        self.generated_model = str(self._model_dir)
        counter = {"name": "counter", "command": [sys.executable, "-c", COUNTS_ALOUD], "routed": False, "probe": "none"}
        config |= {"engines": [stand_in("--gap", "0.02"), counter, *engines]}
        config |= {"model": self.generated_model, "engine": "sim", "generators": generators}
        config |= {"engine_options": {"decode_tokens_per_second": 50}}
        self.config = config
        super().__init__(directory, config=config, env=self._installation.env | (env or {}))

    def generated_text(self, prompt, count):
        return self._tokenizer.decode(continuation(self._model_dir, self._tokenizer.encode(prompt).ids, count))

    def generated_traffic(self):
        return Traffic(self, self.generated_model, self.generated_text, tokens=20)

    def install_other_build(self):
        self.build = next(build for build in self.builds if build is not self.build)
        self._installation.upgrade(self.build.directory)

    def upgrade(self):
        """Checks that every process of Fleet's has moved, and that no engine has."""
        before = self.status()["supervisor"]
        engines = self.pids("engine")
        ours = self.own_pids()
        said = succeeds(self.ctl("upgrade"))
        self.wait_ready()
        status = self.status()
        supervisor = status["supervisor"]
        assert supervisor["pid"] == before["pid"] == self.process.pid
        assert supervisor["started_at"] > before["started_at"]
        assert f"upgraded to {supervisor['version']}" in said
        assert self.pids("engine") == engines
        assert len(self.own_pids()) == len(ours)
        assert not self.own_pids() & ours
        serving = [row for row in status["processes"] if row["role"] != "engine" and row["state"] == "ready"]
        wanted = {supervisor["version"]}
        assert {row["version"] for row in serving} == wanted

    def own_pids(self):
        """Of the guardian, and of Fleet's own children that are ready."""
        children = psutil.Process(self.process.pid).children()
        guardians = {child.pid for child in children if child.name() == "fleet-guardian"}
        return guardians.union(*map(self.pids, ("frontend", "coordinator", "proxy", "generator")))

    def supervisor_footprint(self):
        """Its descriptors and resident bytes, once the old frontends have gone."""
        wait_until(lambda: all(row["state"] == "ready" for row in self.status()["processes"]), "the drains", 60)
        supervisor = psutil.Process(self.process.pid)
        # The least of several samples, as a probe or a write to a log holds a descriptor for a moment.
        samples = []
        wait_until(lambda: samples.append(supervisor.num_fds()) or len(samples) == 5, interval=0.03)
        return min(samples), supervisor.memory_info().rss

    def check_that_no_output_is_lost(self):
        """Returns how many lines the engine has printed."""
        for log in self.log(), succeeds(self.ctl("logs", "counter-0")):
            lines = re.findall(r"counter-0: (.*)\n", log)[1:]
            assert lines == [f"line {number} after {number} whole" for number in range(len(lines))]
        return len(lines)
