import psutil
import pytest

from tests.support.fleet import wait_until


@pytest.mark.parametrize("dialect", ["nixl", "sglang"])
def test_a_frontend_with_no_descriptor_blames_neither_leg(deployment, fleet, dialect):
    deployment.start(dialect)
    frontends = [psutil.Process(pid) for pid in fleet.pids("frontend")]
    soft, hard = frontends[0].rlimit(psutil.RLIMIT_NOFILE)
    wait_until(lambda: fleet.http.get("/health").is_success)  # This opens the connection that the request will use.
    for frontend in frontends:
        frontend.rlimit(psutil.RLIMIT_NOFILE, (3, hard))
    try:
        reply = deployment.post(prompt="a", max_tokens=1)
    finally:
        for frontend in frontends:
            frontend.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))
    assert reply.status_code == 503
    assert reply.json()["error"]["message"].startswith("The frontend is out of file descriptors")
    assert fleet.metric("fleet_worker_ejections_total") == 0
    assert deployment.post(prompt="a", max_tokens=1).status_code == 200
