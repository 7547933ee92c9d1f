"""A worker leaves the pool for its own failures, and not for a client's mistakes."""

from tests.support.engine import Engine
from tests.support.fleet import Fleet, wait_until
from tests.support.http import CHAT, chat


def test_a_500_from_every_worker_ejects_none_and_a_500_from_one_ejects_it(tmp_path):
    def answer_500(visit):
        visit.send_json({"error": {"message": "image input is not supported"}}, 500)

    with Engine() as first, Engine() as second:
        config = {"upstreams": [{"url": first.url, "id": "first"}, {"url": second.url, "id": "second"}]}
        with Fleet(tmp_path, config={**config, "policy": "round_robin"}) as fleet:

            def states():
                return {worker["id"]: worker["state"] for worker in fleet.status()["workers"]}

            wait_until(lambda: set(states().values()) == {"healthy"}, "both engines")
            answer_well = second.default_script
            first.default_script = second.default_script = answer_500
            for _ in range(8):
                assert fleet.http.post(CHAT, json=chat()).status_code == 500
            assert [len(first.seen), len(second.seen)] == [8, 8]
            assert set(states().values()) == {"healthy"}

            second.default_script = answer_well
            wait_until(lambda: fleet.http.post(CHAT, json=chat()) and states()["first"] == "unhealthy", "the ejection")
            assert states()["second"] == "healthy"
            assert len(first.seen) >= 8 + 5
