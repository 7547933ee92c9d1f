"""Keeps the developer's own fleets and settings out of every test."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    from fleet.settings.sources import CONFIG_VARIABLE, variables

    with pytest.MonkeyPatch.context() as patch:
        for name in (*variables(), CONFIG_VARIABLE, "RUNTIME_DIRECTORY", "STATE_DIRECTORY", "NOTIFY_SOCKET"):
            if name in os.environ:
                patch.delenv(name)
        patch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("run")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
