"""Runs rounds of traffic, each with every scenario once, and samples the fleet's processes between rounds."""

import contextlib
import csv
import queue
import random
import re
import time
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.soak import admin_traffic, api_traffic, growth
from tests.soak.caller import TIMEOUT_SECONDS, Caller
from tests.soak.site import ADMIN_TOKEN, KEY, Site
from tests.support.http import RawClient

ROUND_SECONDS = 3.0
_USERS = 4
_MIN_ROUNDS = 8
_RARE_EVERY = 10
_MAX_FAILURES = 20
# Shared memory has a fixed size, and the kernel may drop a file's pages, so neither counts.
_PRIVATE_KB = re.compile(r"(?:RssAnon|VmSwap):\s+(\d+)")


class Result(NamedTuple):
    figures: dict  # `problems` is empty if all held.
    routes: dict  # for `api` and `admin`, the methods and paths that the first round called


class User:
    """What a scenario acts with."""

    def __init__(self, site, keeps_its_connection):
        self.site = site
        self.rng = random.Random()
        self.api = Caller(site.fleet.port, KEY, [])
        self.admin = Caller(site.fleet.admin_port, ADMIN_TOKEN, [])
        self._keeps_its_connection = keeps_its_connection

    def raw_client(self):
        return RawClient(self.api.port, TIMEOUT_SECONDS)

    def play(self, scenario, seed):
        """Returns what went wrong, if anything."""
        self.rng.seed(seed)
        try:
            scenario(self)
        except Exception as error:
            self.api.hang_up()
            line = next(each for each in reversed(traceback.extract_tb(error.__traceback__)) if "_traffic" in each[0])
            return f"{line.name}{getattr(scenario, 'args', '')}, line {line.lineno}: {error!r}"[:600]
        finally:
            self.admin.hang_up()
            if not self._keeps_its_connection:
                self.api.hang_up()
        return None


class Traffic:
    def __init__(self, site, seed):
        self.requests = 0
        self.failures = []
        self.first_routes = {"api": set(), "admin": set()}
        self.users = [User(site, keeps_its_connection=number == 0) for number in range(_USERS)]
        self._rng = random.Random(seed)
        self._idle = queue.SimpleQueue()
        for user in self.users:
            self._idle.put(user)

    def play_round(self, number, seconds, pool):
        """Starts the scenarios in a random order, evenly over those seconds. On a busy machine it takes longer."""
        scenarios = [*api_traffic.SCENARIOS, *admin_traffic.SCENARIOS]
        if number % _RARE_EVERY == 0:
            scenarios += admin_traffic.RARE_SCENARIOS
        self._rng.shuffle(scenarios)
        started = time.monotonic()
        plays = []
        for place, scenario in enumerate(scenarios):
            time.sleep(max(0, started + seconds * place / len(scenarios) - time.monotonic()))
            plays.append(pool.submit(self._play, scenario, self._rng.random()))
        self.failures += (f"round {number}: {failure}" for play in plays if (failure := play.result()))
        for user in self.users:
            for port, caller in (("api", user.api), ("admin", user.admin)):
                self.requests += len(caller.calls)
                self.first_routes[port].update(caller.calls if number == 0 else ())
                caller.calls.clear()

    def _play(self, scenario, seed):
        user = self._idle.get()
        try:
            return user.play(scenario, seed)
        finally:
            self._idle.put(user)


def run_soak(directory, seed, seconds, round_seconds=ROUND_SECONDS, python_path=()):
    memory = defaultdict(list)
    descriptors = defaultdict(list)
    problems = []
    with (
        Site(directory, python_path) as site,
        ThreadPoolExecutor(_USERS) as pool,
        (directory / "samples.csv").open("w", buffering=1) as samples,
    ):
        traffic = Traffic(site, seed)
        traffic.play_round(0, 0, pool)  # Some processes start only with their first work.
        processes = _own_processes(site.fleet)
        cpu_before = _cpu_seconds(site.fleet)
        started = time.monotonic()
        rounds = 0
        while not problems and (time.monotonic() < started + seconds or rounds < _MIN_ROUNDS):
            rounds += 1
            traffic.play_round(rounds, round_seconds, pool)
            site.forget_requests()
            for name, process in processes.items():
                if sample := _sample(process):
                    memory[name].append(sample[0])
                    descriptors[name].append(sample[1])
                    csv.writer(samples).writerow((rounds, name, *sample))
                else:  # Its successor would hide any leak.
                    problems.append(f"{name} ended in round {rounds}")
            if len(traffic.failures) > _MAX_FAILURES:
                problems.append(f"it stopped early, in round {rounds}")
        elapsed = time.monotonic() - started
        cores = (_cpu_seconds(site.fleet) - cpu_before) / elapsed
        for user in traffic.users:
            user.api.hang_up()
        try:
            site.fleet.wait_idle()
        except AssertionError:
            problems.append("a worker's load did not fall to zero")
        if "Traceback" in site.fleet.log():
            problems.append("the log has a traceback")
    judged = [name for name in memory if len(memory[name]) >= _MIN_ROUNDS]
    for name in judged:
        leaks = (growth.memory_leak(memory[name]), growth.descriptor_leak(descriptors[name]))
        problems += (f"{name}: {leak}" for leak in leaks if leak)
    figures = {
        "seconds": round(elapsed),
        "rounds": rounds,
        "requests": traffic.requests,
        "cores_used": round(cores, 2),
        "smallest_leak_seen_in_bytes_a_round": round(growth.STEADY_KB * 1024 / (rounds / 4)),
        "memory_kb_by_quarter": {name: str(growth.memory_levels(memory[name])) for name in judged},
        "descriptors_by_quarter": {name: str(growth.descriptor_ranges(descriptors[name])) for name in judged},
        "problems": [*traffic.failures, *problems],
    }
    return Result(figures, traffic.first_routes)


def _own_processes(fleet):
    """By name: the supervisor and all that descends from it, but for the engines."""
    rows = {row["pid"]: row for row in fleet.status()["processes"]}
    supervisor, *descendants = fleet.tree()
    processes = {"supervisor": supervisor}
    for process in descendants:
        if process.pid not in rows:
            parent = rows.get(process.ppid(), {"name": "supervisor"})["name"]
            processes[f"child {process.pid} of {parent}"] = process
        elif rows[process.pid]["role"] != "engine":
            processes[rows[process.pid]["name"]] = process
    return processes


def _sample(process):
    """Its private memory in KB and its open descriptors; None once it has ended."""
    with contextlib.suppress(OSError, psutil.Error):
        if sizes := _PRIVATE_KB.findall(Path(f"/proc/{process.pid}/status").read_text()):
            return sum(map(int, sizes)), process.num_fds()
    return None


def _cpu_seconds(fleet):
    """Of the fleet, its clients and the stand-ins together."""
    return sum(sum(process.cpu_times()[:4]) for process in (psutil.Process(), *fleet.tree()))
