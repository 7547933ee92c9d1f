"""The tests of shared state, on PostgreSQL, and what can go wrong only with a server."""

import pytest

from frontends.store.database import StoreError
from frontends.store.store import open_store
from ipc.database import thread
from ipc.settings.store import StoreSettings
from tests.integration.coordinator.keys import test_usage
from tests.integration.coordinator.keys.test_usage import config, engines  # noqa: F401
from tests.integration.frontends.state import test_jobs, test_responses, test_store
from tests.integration.frontends.state.test_store import anyio_backend, response, stores  # noqa: F401
from tests.support.cluster import free_cluster_port
from tests.support.fleet import Fleet, wait_until
from tests.support.postgres_server import PASSWORD, PostgresServer
from tests.support.supervised_fleet import succeeds
from tests.support.team import ask, statuses, used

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


class TestLedger(test_usage.TestLedger):
    pass


def test_the_nodes_of_a_cluster_share_keys_and_budgets(tmp_path, engines, config):
    port = free_cluster_port()
    host = Fleet(tmp_path / "host", config={**config, "cluster": {"port": port}})
    guest = Fleet(tmp_path / "guest", config={**config, "cluster": {"coordinator_url": f"127.0.0.1:{port}"}})
    with host, guest:
        key = succeeds(guest.ctl("keys", "add", "green", "--tokens-per-day", 10**6)).strip()
        wait_until(lambda: statuses(host, key) == {200}, "the other node to take the key", 5)
        succeeds(host.ctl("keys", "revoke", "green"))
        wait_until(lambda: statuses(guest, key) == {401}, "the other node to drop the key", 5)

        key = succeeds(host.ctl("keys", "add", "small", "--tokens-per-day", 15)).strip()
        wait_until(lambda: ask(guest, key).status_code == 200, "the other node to take the key", 5)
        assert ask(host, key).status_code == 200
        wait_until(lambda: used(host).get("small") == (2, 2, 18), "both nodes' usage")
        wait_until(lambda: statuses(host, key) == statuses(guest, key) == {429}, "the budget to be spent", 5)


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
