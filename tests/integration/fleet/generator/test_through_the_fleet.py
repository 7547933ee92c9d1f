"""The onnx engine behind `fleetctl up`, aggregated and disaggregated."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fleet import Fleet, wait_until
from tests.support.tiny_model import WORDS

PROMPTS = [" ".join(WORDS[start:] * repeats) for start, repeats in [(30, 1), (0, 1), (5, 40)]]


def complete(fleet, model, prompt, **sampling):
    with fleet.openai() as client:
        reply = client.completions.create(
            model=str(model), prompt=prompt, max_tokens=24, extra_body={"ignore_eos": True}, **sampling
        )
    assert reply.usage.completion_tokens == 24 * len(reply.choices)
    return reply


def texts(fleet, model):
    with ThreadPoolExecutor() as pool:
        replies = [
            pool.submit(complete, fleet, model, prompt, **sampling)
            for prompt in PROMPTS
            for sampling in ({"temperature": 0}, {"seed": 5, "n": 2})
        ]
    return [choice.text for reply in replies for choice in reply.result().choices]


@pytest.fixture(scope="module")
def aggregated(tmp_path_factory, model):
    directory = tmp_path_factory.mktemp("aggregated")
    with Fleet(directory, "--model", model, "--precision", "fp32", env={"CACHE_DIRECTORY": str(directory)}) as fleet:
        answers = texts(fleet, model)
        assert complete(fleet, model, PROMPTS[2]).usage.prompt_tokens_details.cached_tokens > 1000
    assert "converting the model" in fleet.log()
    return answers


def test_disaggregated_generators_answer_as_one_generator_does_and_leave_no_socket(tmp_path, model, aggregated):
    flags = ["--model", model, "--precision", "fp32", "--prefill-generators", 1, "--decode-generators", 1]
    with Fleet(tmp_path, *flags, "--max-local-prefill", 0) as fleet:
        wait_until(lambda: {worker["state"] for worker in fleet.status()["workers"]} == {"healthy"})
        assert texts(fleet, model) == aggregated and len(set(aggregated)) == 9
        wait_until(lambda: fleet.metric("fleet_kv_transfer_bytes_total", transport="shm") > 1000 * 512)
        fleet.wait_idle()
    assert [path for path in fleet.run_dir.glob("*") if path.is_socket()] == []
