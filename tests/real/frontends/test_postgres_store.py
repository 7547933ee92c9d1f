"""The tests of shared state, on PostgreSQL, and what can go wrong only with a server."""

import pytest

from frontends.store import thread
from frontends.store.database import StoreError
from frontends.store.store import open_store
from ipc.settings.store import StoreSettings
from tests.integration.frontends.state import test_jobs, test_responses, test_store
from tests.integration.frontends.state.test_store import anyio_backend, response, stores  # noqa: F401
from tests.support.postgres_server import PASSWORD, PostgresServer

# ruff: noqa: F811
pytestmark = [pytest.mark.real, pytest.mark.anyio]


@pytest.fixture(scope="module")
def server():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="module")
def new_store_url(server):
    return server.new_database


class TestStore(test_store.TestStore):
    pass


class TestResponses(test_responses.TestResponses):
    pass


class TestRestarts(test_responses.TestRestarts):
    pass


class TestJobs(test_jobs.TestJobs):
    pass


async def test_an_sql_ascii_database_gives_text_back_as_text(server, tmp_path):
    store = open_store(StoreSettings(url=server.new_database("SQL_ASCII")), str(tmp_path))
    try:
        await store.add(response("r"))
        assert (await store.get("response", "a", "r")).id == "r"
    finally:
        await store.close()


async def test_a_restart_of_the_server_between_calls_goes_unnoticed(server, stores):
    store = stores.open()
    await store.add(response("r"))
    server.stop()
    server.start()
    assert await store.get("response", "a", "r")


async def test_a_server_that_is_down_gives_a_clear_error_until_it_is_back(server, stores):
    store = stores.open()
    await store.add(response("r"))
    server.stop()
    try:
        with pytest.raises(StoreError, match="cannot be reached"):
            await store.get("response", "a", "r")
    finally:
        server.start()
    assert await store.get("response", "a", "r")


async def test_a_frozen_server_costs_a_call_its_deadline_and_no_more(server, stores, monkeypatch):
    store = stores.open()
    await store.add(response("r"))
    with server.frozen(), monkeypatch.context() as patch:
        patch.setattr(thread, "DEADLINE_SECONDS", 0.3)
        with pytest.raises(StoreError, match="did not answer in time"):
            await store.get("response", "a", "r")
    assert await store.get("response", "a", "r")


@pytest.mark.parametrize(("suffix", "logged"), [("x", "password authentication failed"), ("%zz", "malformed URL")])
async def test_a_bad_url_is_explained_without_its_password(stores, caplog, suffix, logged):
    stores.url = stores.url.replace(PASSWORD, PASSWORD + suffix)
    with pytest.raises(StoreError) as raised:
        await stores.open().get("response", "a", "r")
    assert logged in caplog.text
    assert PASSWORD not in caplog.text + raised.value.message
