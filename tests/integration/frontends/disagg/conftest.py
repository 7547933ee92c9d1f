import pytest

from tests.support.disagg_fleet import Deployment
from tests.support.fleet import Fleet
from tests.support.held_memory import wait_until_nothing_is_held
from tests.support.standins import Vllm


@pytest.fixture(scope="module")
def fleet(request, tmp_path_factory):
    """Has the module's `CONFIG`. One plain engine keeps it ready while tests add and remove their own."""
    config = getattr(request.module, "CONFIG", {})
    with Vllm() as plain, Fleet(tmp_path_factory.mktemp("fleet"), "--upstream", plain.url, config=config) as running:
        yield running
        wait_until_nothing_is_held(running)
        assert "Traceback" not in running.log()


@pytest.fixture
def deployment(fleet):
    with Deployment(fleet) as made:
        yield made
        made.wait_load(0, 0)
