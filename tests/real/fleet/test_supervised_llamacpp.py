"""The supervisor launches, restarts, rolls and stops real llama.cpp servers."""

import os
import signal

import pytest

from tests.support.fleet import Fleet, wait_until
from tests.support.llamacpp import MODEL, llama_command
from tests.support.supervised_fleet import Traffic, is_running, replaced, rows, succeeds

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


class AnyText:
    """llama.cpp does not repeat itself exactly while its prompt cache is on."""

    def __eq__(self, text):
        return bool(text)


def test_llama_servers_are_supervised_under_load(tmp_path):
    entry = {"name": "llama", "command": llama_command("{port}"), "replicas": 2}
    with Fleet(tmp_path, config={"engines": [entry], "hang_timeout": 3}) as fleet:
        with Traffic(fleet, MODEL, lambda prompt, tokens: AnyText(), tokens=4) as traffic:
            for name, number in (("llama-0", signal.SIGKILL), ("llama-1", signal.SIGSTOP)):
                traffic.flows()
                pid = rows(fleet, name)[0]["pid"]
                os.kill(pid, number)
                assert replaced(fleet, name, pid)["restarts"] == 1

            before = fleet.pids("engine")
            succeeds(fleet.ctl("reload"))
            assert fleet.pids("engine") == before
            fleet.write_config({"engines": [{**entry, "command": [*entry["command"], "--seed", "7"]}]})
            succeeds(fleet.ctl("reload"))
            assert len(set(fleet.pids("engine")) - set(before)) == 2
            succeeds(fleet.ctl("restart", "llama-0"))
        versions = {worker["id"]: worker["version"] for worker in fleet.status()["workers"]}
        wait_until(lambda: rows(fleet, "llama-0")[0]["version"], "the engine's version")
        assert rows(fleet, "llama-0")[0]["version"] == versions["llama-0"]
        log = succeeds(fleet.ctl("logs", "llama-0"))
        assert log.count("llama-0 is ready") == log.count("model loaded") == 4
        family = fleet.tree()
        succeeds(fleet.ctl("down"))
        assert not any(map(is_running, family))
        assert " llama-0: " in fleet.log() and " llama-1: " in fleet.log()
