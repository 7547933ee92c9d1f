"""An image from another node's generator, through that node's real proxy."""

import base64
import contextlib
import json

from msgspec.structs import replace

from fleet.generator.tasks.rendering import RenderRunner
from frontends.api.registry import IMAGE_GENERATIONS
from ipc.generation.server import GeneratorServer
from ipc.generation.tasks import IMAGE
from ipc.settings.generation import ProxySettings
from ipc.workers import Worker, WorkerSpec
from tests.support.fleet import free_port
from tests.support.generator_wire import Reply, proxy_request, running_proxy, started_tokenizer, until
from tests.support.task_engines import NoiseRenderer, noise, write_pipeline_index


async def test_a_result_of_more_pieces_than_the_credit_arrives_whole_with_no_shared_memory(
    tmp_path, endpoint, monkeypatch
):
    monkeypatch.delattr("frontends.generation.tasks.rendering.open_shared_file")
    url, runner = f"tcp://127.0.0.1:{free_port()}", RenderRunner(NoiseRenderer())
    with (
        running_proxy(endpoint, ProxySettings(listen=url)),
        contextlib.closing(GeneratorServer(endpoint, "generator-0", task=IMAGE)) as server,
        started_tokenizer(tmp_path, write_pipeline_index(tmp_path / "model", IMAGE)) as tokenizer,
    ):

        def run_generator():
            for stream in server.receive():
                runner.remove(stream) if stream.ended else runner.add(stream)
            if step := runner.plan():
                step.compute(lambda call: call())()
            runner.tick()
            server.flush()
            return server.connected

        await until(run_generator)
        asked = replace(proxy_request(prompt="a", size="4096x2048", n=2, seed=1), endpoint=IMAGE_GENERATIONS)
        request, reply = await tokenizer.for_generators(asked), Reply()
        request.tokenized.send(request, Worker(spec=WorkerSpec(id="7/generator-0", kind="generator", url=url)), reply)
        await until(lambda: run_generator() and reply.ended and runner.idle)
    images = [base64.b64decode(image["b64_json"]) for image in json.loads(reply.body)["data"]]
    assert images == [noise(1, (4096, 2048)), noise(2, (4096, 2048))]
