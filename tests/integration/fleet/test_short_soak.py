"""The soak's shortest run, on a fleet whose coordinator has been given a leak."""

import json
import re

import pytest
from starlette.routing import Route

from frontends.api.registry import relayed_endpoints
from tests.soak.soak import run_soak

pytestmark = pytest.mark.timeout(600)

# Every process of the fleet runs this first. It lists the routes that are made, and makes one of them leak.
SITECUSTOMIZE = """
import json, os, sys

if {"frontends", "coordinator"} & set(sys.orig_argv):
    from starlette.routing import Route

    port = "api" if "frontends" in sys.orig_argv else "admin"
    make_route, handle = Route.__init__, Route.handle
    leaked = []

    def make_and_list(route, *arguments, **options):
        make_route(route, *arguments, **options)
        with open(os.path.join(os.path.dirname(__file__), "routes"), "a") as routes:
            routes.writelines(json.dumps([port, method, route.path]) + "\\n" for method in route.methods - {"HEAD"})

    async def handle_and_leak(route, *arguments):
        if route.path == "/history":
            leaked.append((b"x" * 2**22, open(os.devnull)))
        await handle(route, *arguments)

    Route.__init__, Route.handle = make_and_list, handle_and_leak
"""


@pytest.fixture(scope="module")
def hooks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hooks")
    (directory / "sitecustomize.py").write_text(SITECUSTOMIZE)
    return directory


@pytest.fixture(scope="module")
def result(tmp_path_factory, hooks):
    return run_soak(tmp_path_factory.mktemp("soak"), seed=1, seconds=0, round_seconds=0, python_path=[hooks])


def test_every_reply_is_right(result):
    # So short a run has no warm-up to speak of, and processes with no leak may grow too.
    assert [problem for problem in result.figures["problems"] if " grew " not in problem] == []


def test_a_leak_fails_the_soak(result):
    problems = "\n".join(result.figures["problems"])
    first, last = re.search(r"coordinator: memory grew from (\d+) KB over \d+ KB to (\d+) KB", problems).groups()
    assert int(last) - int(first) > 12 * 1024
    assert "coordinator: descriptors grew" in problems
    assert "supervisor: " not in problems


def test_every_route_gets_traffic(result, hooks):
    routes = {tuple(json.loads(line)) for line in (hooks / "routes").read_text().splitlines()}
    assert {port for port, _, _ in routes} == {"api", "admin"}
    routes |= {("api", endpoint.method.decode(), endpoint.route) for endpoint in relayed_endpoints([]).values()}

    def is_called(port, method, path):
        pattern = Route(path, print).path_regex
        return any(method == called[0] and pattern.match(called[1]) for called in result.routes[port])

    assert [route for route in sorted(routes) if not is_called(*route)] == [], "add these to tests/soak"
