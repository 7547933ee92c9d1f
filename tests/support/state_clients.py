"""Clients that stay on one frontend, so that a test can write on one and read on another."""

import contextlib
import time

import httpx
import openai

from tests.support.fleet import wait_until

API_KEYS = [{"name": "alice", "key": "key-of-alice"}, {"name": "bob", "key": "key-of-bob"}]


def config_for(store_url, **more):
    # A long keep-alive holds each client on its frontend however slow the machine is.
    base = {"api_keys": API_KEYS, "timeouts": {"keep_alive": 300}, "drain_timeout": 5}
    return base | ({"store": {"url": store_url}} if store_url else {}) | more


@contextlib.contextmanager
def client_per_frontend(fleet):
    """Two `openai` clients with alice's key, for frontends 0 and 1. One that hangs up may move."""
    found = {}
    with contextlib.ExitStack() as stack:

        def connect():
            http = stack.enter_context(
                httpx.Client(trust_env=False, verify=False, limits=httpx.Limits(keepalive_expiry=300))
            )
            found.setdefault(http.get(f"{fleet.url}/health").headers["x-fleet-frontend"], http)
            return len(found) == 2

        wait_until(connect, "a connection to each frontend")
        options = {"base_url": f"{fleet.url}/v1", "api_key": "key-of-alice", "max_retries": 0, "timeout": 60}
        yield [openai.OpenAI(**options, http_client=found[slot]) for slot in sorted(found)]


def once_steady(progress):
    """The value of `progress()` once it has started and then stopped rising."""

    def steady():
        before = progress()
        time.sleep(0.2)
        return before == progress() and before

    return wait_until(steady, "progress to stop")


def as_bob(client):
    return client.with_options(api_key="key-of-bob")
