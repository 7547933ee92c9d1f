"""Requests with an API key, and the ledger's view of them."""

from tests.support.fleet import wait_until


def ask(fleet, key, headers=None, **fields):
    """A completion of one prompt token and nine more, on a new connection, so that it may reach any frontend."""
    headers = {"connection": "close", **({"authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
    return fleet.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 9, **fields}, headers=headers)


def statuses(fleet, key):
    """What the key gets from both frontends."""
    by_frontend = {}

    def both_answered():
        reply = ask(fleet, key)
        by_frontend[reply.headers["x-fleet-frontend"]] = reply.status_code
        return len(by_frontend) == 2

    wait_until(both_answered, "both frontends to answer", interval=0)
    return set(by_frontend.values())


def used(fleet):
    """By key: its requests, prompt tokens and completion tokens."""
    totals = {}
    for row in fleet.admin.get("/usage").json()["usage"]:
        counts = row["requests"], row["prompt_tokens"], row["completion_tokens"]
        totals[row["key"]] = tuple(map(sum, zip(counts, totals.get(row["key"], (0, 0, 0)), strict=True)))
    return totals
