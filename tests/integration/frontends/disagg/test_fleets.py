"""Whole fleets, started as an operator would: flags, conditional disaggregation, readiness and a frozen worker."""

import yaml

from tests.support.disagg_fleet import transfer_id
from tests.support.fleet import Fleet, wait_until
from tests.support.standins import MODEL, Sglang, Trtllm, Vllm, expected_text


def complete(fleet, prompt):
    reply = fleet.http.post("/v1/completions", json={"model": MODEL, "prompt": prompt, "max_tokens": 2})
    assert reply.json()["choices"][0]["text"] == expected_text(prompt, 2), reply.text
    return reply


def wait_healthy(fleet, count):
    wait_until(lambda: [w["state"] for w in fleet.status()["workers"]] == ["healthy"] * count, "healthy workers")


def test_decode_prefills_locally_by_its_own_cache_match_alone(tmp_path):
    history = "All work and no play. " * 200
    with Vllm("prefill") as prefill, Vllm("decode") as one, Vllm("decode") as two:
        flags = ["--prefill", prefill.url, "--decode", one.url, "--decode", two.url, "--max-local-prefill", 200]
        with Fleet(tmp_path, *flags, config={"routing": {"roles": {"generation": "round_robin"}}}) as fleet:
            wait_healthy(fleet, 3)
            # The second goes to the other decode worker, which has nothing cached, whatever its peers have.
            workers = [complete(fleet, history + turn).headers["x-fleet-worker"] for turn in "abcd"]
            assert workers[0] != workers[1] and workers[:2] == workers[2:]
            assert [[seen.transferred for seen in decode.requests] for decode in (one, two)] == [[True, False]] * 2
            complete(fleet, "short")
            complete(fleet, history + "Something new. " * 100)
            assert len(prefill.requests) == 3
            wait_until(lambda: fleet.metric("fleet_prefills_total", mode="local") == 3, "three local prefills")

            prefill.frozen = True
            complete(fleet, "Another long prompt. " * 100)
            wait_until(lambda: fleet.metric("fleet_prefills_total", mode="fallback") == 1, "a fallback")
            assert fleet.admin.get("/health").status_code == 200
            fleet.wait_idle()


def test_sglang_is_ready_only_with_a_prefill_worker(tmp_path):
    with Sglang("prefill", dp_size=2) as prefill, Sglang("decode") as decode:
        flags = ["--prefill", f"{prefill.url}@1", "--decode", decode.url, "--dialect", "sglang"]
        with Fleet(tmp_path, *flags, "--max-local-prefill", 1000) as fleet:
            complete(fleet, "It cannot prefill locally, however short the prompt.")
            assert (prefill.requests[0].rank, decode.requests[0].transferred) == (1, True)
            prefill.stop()
            wait_until(lambda: fleet.admin.get("/health").status_code == 503, "the fleet to be unready")
            prefill.start()
            fleet.wait_ready()
            complete(fleet, "back")


def test_a_trtllm_config_file_serves_as_it_is(tmp_path):
    with Trtllm("prefill", auth_key="k") as context, Trtllm("decode", auth_key="k") as generation:
        theirs = {
            "hostname": "localhost",
            "backend": "pytorch",
            "num_workers": 2,
            "schedule_style": "generation_first",
            "internal_request_auth_key": "k",
            "context_servers": {"num_instances": 1, "urls": [f"localhost:{context.port}"]},
            "generation_servers": {"urls": [f"localhost:{generation.port}"], "router": {"type": "load_balancing"}},
        }
        fleet = Fleet(tmp_path)
        places = ["--coordinator-port", fleet.admin_port, "--run-dir", fleet.run_dir, "--state-dir", tmp_path / "state"]
        fleet.flags = list(map(str, places))
        fleet.config_path.write_text(yaml.safe_dump({**theirs, "port": fleet.port}))
        with fleet:
            wait_healthy(fleet, 2)
            reply = complete(fleet, "Hello")
            assert transfer_id(generation.requests[0]) == int(reply.headers["x-fleet-request-id"])
            assert generation.requests[0].body["disaggregated_params"]["schedule_style"] == 1
            assert "fleet.yaml:1: backend has no effect" in fleet.log()
