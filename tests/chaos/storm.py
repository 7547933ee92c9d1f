"""Runs the storm and audits the fleet afterwards."""

import random
import time
from collections import Counter

import psutil
from tokenizers import Tokenizer

from fleet.generator.engines.sim import continuation
from tests.chaos.clients import Clients
from tests.chaos.events import Events
from tests.support.engine import MODEL, expected_text
from tests.support.fleet import Fleet, wait_until
from tests.support.supervised_fleet import is_running, model_entry, stand_in
from tests.support.tiny_model import write_tiny_model

ROLES = ("frontend", "coordinator", "proxy", "generator", "engine")
# The storm deals from shuffled copies of this, so that even a short one meets most kinds.
DECK = (
    *[("reload",)] * 20,
    *[("kill", role) for role in ROLES] * 4,
    *[("reload_burst",), ("reload_broken",), ("reload_engines",), ("kill_two",), ("pause_coordinator",)],
    *[("scale",), ("scale_replicas",), ("unload",), ("load",)] * 2,
    ("hang", None),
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
            stand_in("--gap", "0.02", replicas=2, liveness_timeout=5),
            *(
                model_entry(name, "--gap", "0.002", min_replicas=0, memory="1G", liveness_timeout=5)
                for name in IN_TURNS
            ),
        ],
        "memory_budget": "1G",
        "hang_timeout": 4,
    }
    rng, done = random.Random(seed), Counter()
    with Fleet(directory, config=config) as fleet:
        _settle(fleet)
        oracles = {MODEL: _stand_in_oracle, str(model): _sim_oracle(model)}
        actions, started = Events(fleet, config, IN_TURNS, rng), time.monotonic()
        with Clients(fleet.port, oracles, clients, seed) as load:
            wait_until(lambda: load.whole > 5 * clients or load.losses, "the first replies", 120)
        before, seen = _footprint(fleet), set(fleet.tree())
        with (
            Clients(fleet.port, oracles, clients, seed + 1) as stormy,
            Clients(fleet.port, dict.fromkeys(IN_TURNS, _stand_in_oracle), clients // 4, seed + 2) as in_turns,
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
        losses = load.losses + stormy.losses + in_turns.losses
        problems = [loss.cause for loss in losses if not actions.excuses(loss)] + _audit(fleet, before, seen)
        figures = {
            "seconds": round(time.monotonic() - started),
            "reloads": sum(count for name, count in done.items() if name.startswith("reload")),
            "kills": sum(count for name, count in done.items() if name.startswith(("kill", "hang"))),
            "loads": sum(fleet.log().count(f"starting {name}-") for name in IN_TURNS),
            "evictions": fleet.log().count("needs the room"),
            "scalings": sum(count for name, count in done.items() if name.startswith("scale")),
            "whole_replies": load.whole + stormy.whole + in_turns.whole,
            "wrong_or_silently_cut": sum(loss.silent for loss in losses),
            "lost_with_their_frontend": sum(map(actions.excuses, losses)),
            "other_failures": sum(not (loss.silent or actions.excuses(loss)) for loss in losses),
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


def _sim_oracle(model):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    def oracle(chat, prompt, tokens):
        text = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n" if chat else prompt
        return tokenizer.decode(continuation(model, tokenizer.encode(text).ids, tokens))

    return oracle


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
    if roles != {"frontend": 3, "coordinator": 1, "proxy": 1, "generator": 2, "engine": 2}:
        problems.append(f"the processes are {dict(roles)}")
    if len(tree) != roles.total() + 2:  # with the supervisor and its guardian
        problems.append(f"the process tree is {tree}")
    descriptors, memory = _footprint(fleet)
    # Scaling to four frontends leaves a listener, which the supervisor and one frontend hold.
    if descriptors > before[0] + 2 + len(tree):
        problems.append(f"descriptors grew from {before[0]} to {descriptors}")
    if memory > before[1] * MEMORY_GROWTH:
        problems.append(f"memory grew from {before[1]} to {memory} MB")
    if "Traceback" in fleet.log():
        problems.append("the log has a traceback")
    return problems
