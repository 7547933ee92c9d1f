"""A time limit blames the worker that is late."""

import pytest

from tests.support.disagg_fleet import fail_next, outcomes
from tests.support.standins import expected_text

CONFIG = {"timeouts": {"first_token": 1.5, "request": 1}}


@pytest.mark.parametrize("dialect", ["nixl", "sglang"])
def test_a_prefill_that_hangs_is_the_one_that_times_out(deployment, dialect):
    deployment.start(dialect, prefills=2)
    fail_next(deployment.prefills, "hang")
    reply = deployment.post(prompt="a", max_tokens=1, stream=True)
    assert expected_text("a", 1) in reply.text
    assert outcomes(deployment, reply) == [("generation", "ok"), ("context", "failed"), ("context", "ok")]


def test_the_overall_limit_blames_the_late_prefill(deployment):
    deployment.start("nixl").prefills[0].faults.append("hang")
    reply = deployment.post(prompt="a")
    assert reply.status_code == 504
    assert outcomes(deployment, reply) == [("generation", "cancelled"), ("context", "failed")]
