import functools
import inspect

import pytest
import uvloop

from frontends.generation.text.model import TextModel
from ipc.settings.generation import LocalModel
from tests.generation.rig import endpoint_in
from tests.support.tiny_model import write_tiny_model


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs `async def` tests on the loop that frontends use."""
    test = pyfuncitem.obj
    if inspect.iscoroutinefunction(test):
        pyfuncitem.obj = functools.wraps(test)(lambda **fixtures: uvloop.run(test(**fixtures)))
    return (yield)


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def model(model_dir):
    return TextModel(LocalModel(name="tiny", directory=str(model_dir), max_context=512))


@pytest.fixture
def endpoint(tmp_path):
    return endpoint_in(tmp_path)
