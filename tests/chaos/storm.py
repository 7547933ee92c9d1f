"""Runs the storm and audits the fleet afterwards."""

import random
import sys
import time
from collections import Counter
from functools import partial

import psutil

from tests.chaos.clients import KEY, Clients, agent_question, text_question
from tests.chaos.events import Events
from tests.chaos.faults import BODY_BUDGET, BULK, CLIENT_TIMEOUT, KEY_LIMIT, LIMITED_KEY, LIVENESS_TIMEOUT
from tests.support.engine import MODEL, Engine, expected_text
from tests.support.fleet import Fleet, wait_until
from tests.support.paths import ROOT
from tests.support.sim_oracle import sim_oracle
from tests.support.supervised_fleet import is_running, model_entry, stand_in
from tests.support.tiny_model import write_tiny_model

ROLES = ("frontend", "coordinator", "proxy", "generator", "engine")
FAULTS = (
    *[("delete_run_dir",), ("stop_supervisor",), ("send_large_bodies",), ("hang_up_behind_a_pipeline",)],
    *[("read_slowly",), ("strain_key_limit", "freeze"), ("strain_key_limit", "kill")],
    *[("starve_of_descriptors", role) for role in ("coordinator", "frontend", "supervisor")],
)
# The storm deals from shuffled copies of this, so that even a short one meets most kinds.
DECK = (
    *[("reload",)] * 20,
    *[("kill", role) for role in ROLES] * 4,
    *[("reload_burst",), ("reload_broken",), ("reload_engines",), ("kill_two",), ("pause_coordinator",)],
    *[("scale",), ("scale_replicas",), ("unload",), ("load",)] * 2,
    ("hang", None),
    *[("upgrade",)] * 3,
    *FAULTS,
)
# They are loaded on demand, and only one fits at a time, so their requests evict each other all through the storm.
IN_TURNS = ("red", "blue")
MEMORY_GROWTH = 1.25


def run_storm(directory, seed, seconds=None, events=None, clients=24):
    """Runs for `seconds`, or through the given `events`. Returns figures, with `problems` empty if all held."""
    model = write_tiny_model(directory / "model")
    config = {
        "http_workers": 3,
        "model": str(model),
        "engine": "sim",
        "engine_options": {"decode_tokens_per_second": 50},
        "generators": 2,
        "engines": [
            stand_in("--gap", "0.02", replicas=2, liveness_timeout=LIVENESS_TIMEOUT),
            *(
                model_entry(name, "--gap", "0.002", min_replicas=0, memory="1G", liveness_timeout=LIVENESS_TIMEOUT)
                for name in IN_TURNS
            ),
            *(_tool_caller(kind) for kind in ("vllm", "chat-only")),
        ],
        "memory_budget": "1G",
        "hang_timeout": 4,
        "api_keys": [
            {"name": "clients", "key": KEY},
            {"name": "limited", "key": LIMITED_KEY, "max_in_flight": KEY_LIMIT},
        ],
        "http": {"max_body_bytes": BODY_BUDGET // 4, "body_budget_bytes": BODY_BUDGET},
        "timeouts": {"client": CLIENT_TIMEOUT},
        "log": {"access": True},
    }
    rng, done = random.Random(seed), Counter()
    with Engine(BULK) as bulk, Fleet(directory, "--upstream", bulk.url, config=config) as fleet:
        _settle(fleet)
        texts = [partial(text_question, MODEL, _stand_in_oracle), partial(text_question, str(model), sim_oracle(model))]
        taking_turns = [partial(text_question, name, _stand_in_oracle) for name in IN_TURNS]
        actions, started = Events(fleet, bulk, config, IN_TURNS, rng), time.monotonic()
        with Clients(fleet.port, [*texts, agent_question], clients, seed) as load:
            wait_until(lambda: load.whole > 5 * clients or load.losses, "the first replies", 120)
        before, seen = _footprint(fleet), set(fleet.tree())
        with (
            Clients(fleet.port, texts, clients, seed + 1) as stormy,
            Clients(fleet.port, taking_turns, clients // 4, seed + 2) as in_turns,
            Clients(fleet.port, [agent_question], clients // 4, seed + 3) as agents,
        ):
            for name, *arguments in events or _deal(rng, started + seconds):
                goal = stormy.whole + clients // 2
                getattr(actions, name)(*arguments)
                done[" ".join((name, *arguments))] += 1
                wait_until(lambda: stormy.whole >= goal and _all_up(fleet), "the fleet to recover", 120)  # noqa: B023
                seen.update(fleet.tree())
        fleet.ctl("scale", "--http-workers", 3, "--generators", 2, "words=2")
        for name in IN_TURNS:
            fleet.ctl("models", "unload", name)
        _settle(fleet)
        losses = load.losses + stormy.losses + in_turns.losses + agents.losses
        survivors = [loss for loss in losses if not actions.died_with_its_frontend(loss)]
        failures = [loss for loss in survivors if not actions.excuses_refusal(loss)]
        problems = [loss.cause for loss in failures] + _audit(fleet, before, seen)
        figures = {
            "seconds": round(time.monotonic() - started),
            "reloads": sum(count for name, count in done.items() if name.startswith("reload")),
            "kills": sum(count for name, count in done.items() if name.startswith(("kill", "hang"))),
            "loads": sum(fleet.log().count(f"starting {name}-") for name in IN_TURNS),
            "evictions": fleet.log().count("needs the room"),
            "scalings": sum(count for name, count in done.items() if name.startswith("scale")),
            "upgrades": done["upgrade"],
            "other_faults": sum(done[" ".join(fault)] for fault in FAULTS),
            "whole_replies": load.whole + stormy.whole + in_turns.whole + agents.whole,
            "of_them_with_tool_calls": agents.whole,
            "wrong_or_silently_cut": sum(loss.silent for loss in losses),
            "lost_with_their_frontend": len(losses) - len(survivors),
            "refused_in_a_shortage": len(survivors) - len(failures),
            "other_failures": sum(not loss.silent for loss in failures),
            "resumptions": int(fleet.metric("fleet_resumptions_total")),
            "retries": int(fleet.metric("fleet_retries_total")),
            "descriptors": [before[0], _footprint(fleet)[0]],
            "memory_mb": [before[1], _footprint(fleet)[1]],
            "events": dict(sorted(done.items())),
        }
        fleet.process.terminate()
        if code := fleet.process.wait(90):
            problems.append(f"fleetctl up exited with {code}")
        problems += [f"{process} outlived the fleet" for process in seen if is_running(process)]
    return {**figures, "problems": problems}


def _deal(rng, deadline):
    while True:
        for name, *arguments in rng.sample(DECK, len(DECK)):
            if time.monotonic() > deadline:
                return
            yield name, *(role or rng.choice(ROLES) for role in arguments)


def _stand_in_oracle(chat, prompt, tokens):
    return expected_text(prompt, tokens)


def _tool_caller(kind):
    command = [sys.executable, "-m", "tests.support.standins.tool_caller", "{port}", kind, "0.02"]
    return {"name": f"coder-{kind}", "command": command, "working_dir": str(ROOT), "liveness_timeout": LIVENESS_TIMEOUT}


def _all_up(fleet):
    status = fleet.status()
    processes = [row["state"] for row in status["processes"] if not row["name"].startswith(IN_TURNS)]
    workers = [row["state"] for row in status["workers"] if not row["id"].startswith(IN_TURNS)]
    return status["ready"] and {*processes, *workers} <= {"ready", "healthy", "draining"}


def _settle(fleet):
    fleet.wait_ready()
    wait_until(lambda: _all_up(fleet), "every worker to be healthy", 90)
    fleet.wait_idle()


def _footprint(fleet):
    """Descriptors and megabytes of the whole tree, less the TCP connections that pools keep for a while."""
    tree = fleet.tree()
    pooled = sum(each.status != psutil.CONN_LISTEN for process in tree for each in process.net_connections("tcp"))
    return sum(p.num_fds() for p in tree) - pooled, sum(p.memory_full_info().pss for p in tree) // 2**20


def _audit(fleet, before, seen):
    problems = []
    tree = set(fleet.tree())
    problems += [f"{process} has escaped the supervisor" for process in seen - tree if is_running(process)]
    roles = Counter(row["role"] for row in fleet.status()["processes"])
    if roles != {"frontend": 3, "coordinator": 1, "proxy": 1, "generator": 2, "engine": 4}:
        problems.append(f"the processes are {dict(roles)}")
    if len(tree) != roles.total() + 2:  # with the supervisor and its guardian
        problems.append(f"the process tree is {tree}")
    descriptors, memory = _footprint(fleet)
    # Scaling to four frontends leaves a listener, which the supervisor and one frontend hold.
    if descriptors > before[0] + 2 + len(tree):
        problems.append(f"descriptors grew from {before[0]} to {descriptors}")
    if memory > before[1] * MEMORY_GROWTH:
        problems.append(f"memory grew from {before[1]} to {memory} MB")
    if held := fleet.metric("fleet_frontend_held_bytes"):
        problems.append(f"frontends still hold {held:.0f} bytes for requests")
    if "Traceback" in fleet.log():
        problems.append("the log has a traceback")
    return problems
