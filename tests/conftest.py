"""What every test shares: a private environment, `async def` tests, and a tiny model's files."""

import functools
import inspect
import os

# Fixes the hub's cache folder now, since a first import inside a test would keep that test's XDG_CACHE_HOME.
import huggingface_hub.constants  # noqa: F401
import pytest
import uvloop

from fleet.settings.sources import CONFIG_VARIABLE, variables
from ipc.generation.messages import PROXY_SOCKET
from ipc.rundir import RunDir
from tests.support.tiny_model import write_tiny_model

pytest.register_assert_rewrite(
    "tests.support.engine_contract", "tests.support.real_fleet", "tests.support.real_requests"
)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs `async def` tests on the loop that frontends use."""
    test = pyfuncitem.obj
    if inspect.iscoroutinefunction(test) and not pyfuncitem.get_closest_marker("anyio"):
        pyfuncitem.obj = functools.wraps(test)(lambda **fixtures: uvloop.run(test(**fixtures)))
    return (yield)


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Keeps the developer's own fleets and settings out of every test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in (*variables(), CONFIG_VARIABLE, "RUNTIME_DIRECTORY", "STATE_DIRECTORY", "NOTIFY_SOCKET"):
            if name in os.environ:
                patch.delenv(name)
        patch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("run")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A tiny model's tokenizer and config, with no weights."""
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def endpoint(tmp_path):
    """A private address for a ZMQ proxy."""
    return RunDir(tmp_path).zmq_endpoint(PROXY_SOCKET)
