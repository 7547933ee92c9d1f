"""What the storm does to a fleet. Each public method of `Events` is one kind of event."""

import contextlib
import signal
import time

import psutil

from tests.chaos.faults import Faults
from tests.support.fleet import wait_until

_EXCUSE_SECONDS = 60
_OWN_ROLES = ("frontend", "coordinator", "proxy", "generator")


class Events(Faults):
    def __init__(self, fleet, bulk_engine, config, on_demand, rng):
        super().__init__(fleet, bulk_engine, on_demand)
        self._config = config
        self._rng = rng
        self._doomed = []  # (client port, when) of each connection that a killed frontend held

    def died_with_its_frontend(self, loss):
        return loss.connection and any(
            port == loss.port and -1 < loss.at - at < _EXCUSE_SECONDS for port, at in self._doomed
        )

    def reload(self):
        before = set(self._fleet.pids("frontend"))
        if self._rng.random() < 0.5:
            self._succeeds("reload")
        else:
            self._fleet.process.send_signal(signal.SIGHUP)
            wait_until(lambda: before.isdisjoint(self._fleet.pids("frontend")), "new frontends", 120)

    def reload_burst(self):
        for _ in range(3):
            self._fleet.process.send_signal(signal.SIGHUP)
        self._succeeds("reload")

    def reload_broken(self):
        self._fleet.config_path.write_text(self._rng.choice(["", "http_workers: [", "http_workerz: 2\n"]))
        refused = self._fleet.ctl("reload").returncode
        self._fleet.write_config(self._config)
        assert refused, "a broken config was accepted"

    def reload_engines(self):
        self._config["engines"][0]["env"] = {"ROLLED": str(self._rng.random())}
        self._fleet.write_config(self._config)
        self._succeeds("reload")

    def upgrade(self):
        """The supervisor runs itself again under its pid, all our other processes are new, and the engines are not."""
        ours = {pid for role in _OWN_ROLES for pid in self._fleet.pids(role)}
        before = self._fleet.status()["supervisor"]
        engines = self._steady_engines()
        self._succeeds("upgrade")
        self._fleet.wait_ready()
        after = self._fleet.status()["supervisor"]
        assert after["pid"] == before["pid"] and after["started_at"] > before["started_at"]
        assert ours.isdisjoint(pid for role in _OWN_ROLES for pid in self._fleet.pids(role))
        assert self._steady_engines() == engines

    def scale(self):
        self._succeeds("scale", "--http-workers", self._rng.randint(2, 4), "--generators", self._rng.randint(1, 3))

    def scale_replicas(self):
        self._succeeds("scale", f"words={self._rng.randint(1, 3)}")

    def load(self):
        self._succeeds("models", "load", self._rng.choice(self._on_demand))

    def unload(self):
        self._succeeds("models", "unload", self._rng.choice(self._on_demand))

    def kill(self, role):
        if process := self._freeze(role):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            self._wait_for_its_end(process)

    def kill_two(self):
        other = self._rng.choice(["frontend", "generator", "proxy"])
        processes = [self._freeze(other), self._freeze("coordinator")]  # Its status names them, so it goes last.
        for process in filter(None, processes):
            process.kill()
        for process in filter(None, processes):
            self._wait_for_its_end(process)

    def hang(self, role):
        if process := self._freeze(role):
            self._wait_for_its_end(process)

    def pause_coordinator(self):
        """Long enough for the frontends to route without it, too short for the supervisor to replace it."""
        if process := self._freeze("coordinator"):
            time.sleep(2)
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def _freeze(self, role):
        """Stopping a frontend first makes the list of its connections exact."""
        pids = wait_until(lambda: self._fleet.pids(role), f"a ready {role}", 120)
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._rng.choice(sorted(pids)))
            process.suspend()
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "it to stop")
            if role == "frontend":
                clients = (each.raddr for each in process.net_connections("tcp") if each.laddr.port == self._fleet.port)
                self._doomed += [(client.port, time.monotonic()) for client in clients if client]
            return process
        return None

    def _wait_for_its_end(self, process):
        wait_until(lambda: not process.is_running(), f"the supervisor to reap {process.pid}", 120)

    def _succeeds(self, *command):
        result = self._fleet.ctl(*command)
        assert result.returncode == 0, result.stderr
