"""Real engines, shared by the tests of every file. A test that kills one costs the next test a start."""

import pytest

from tests.support.real_engines import SharedEngines, write_adapter


@pytest.fixture(scope="session")
def shared_engines(tmp_path_factory):
    engines = SharedEngines(tmp_path_factory.mktemp("engines"))
    yield engines
    engines.close()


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
