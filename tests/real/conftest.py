"""Real engines, shared by the tests of every file. A test that kills one costs the next test a start."""

import pytest

from tests.support.real_engines import SharedEngines, write_adapter

SHARED_GROUP = "shared-engines"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Gives one xdist worker all the files that share engines. Any other file goes whole to either worker."""
    sharing = {item.path for item in items if "shared_engines" in item.fixturenames}
    for module in {item.getparent(pytest.Module) for item in items}:
        module.add_marker(pytest.mark.xdist_group(SHARED_GROUP if module.path in sharing else module.nodeid))


@pytest.fixture(scope="session")
def _engines(tmp_path_factory):
    engines = SharedEngines(tmp_path_factory.mktemp("engines"))
    yield engines
    engines.close()


@pytest.fixture(scope="module", autouse=True)
def _stop_unused_engines(request, _engines):
    """Frees the shared engines' memory for a file that does not use them."""
    if request.node.get_closest_marker("xdist_group").args != (SHARED_GROUP,):
        _engines.close()


@pytest.fixture(scope="session")
def shared_engines(_engines):
    """Asking for this fixture puts a file in the shared group. `_engines` cannot tell: every file uses it."""
    return _engines


@pytest.fixture(scope="session")
def adapter_path(tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def vllm(shared_engines):
    return shared_engines.get("vllm")[0]


@pytest.fixture
def sglang(shared_engines):
    return shared_engines.get("sglang")[0]


@pytest.fixture
def ollama(shared_engines):
    return shared_engines.get("ollama")[0]


@pytest.fixture(params=["vllm", "sglang"])
def engine(request, shared_engines):
    """The test runs on vLLM, and again on SGLang."""
    return shared_engines.get(request.param)[0]


@pytest.fixture
def second_engine(engine, shared_engines):
    """Another server of the same engine. This is the one to kill."""
    return shared_engines.get(engine.name, 2)[1]
