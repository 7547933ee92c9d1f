"""The embedding and rerank path in one process and with no sockets, from a request's JSON to its reply."""

import asyncio
import json
from pathlib import Path

from fleet.generator.loading import load_runner
from frontends.generation.tasks.encoding import read_encoding, tokenized_encoding
from frontends.generation.tokenizer import load_model
from ipc.generation.messages import Delta
from ipc.generation.tasks import task_of
from ipc.settings.generation import LocalModel
from ipc.settings.generator import BatchingSettings, GeneratorSettings
from ipc.workers import Worker, WorkerSpec
from tests.support.generator_wire import Reply, proxy_request

WORKER = Worker(spec=WorkerSpec(id="generator-0", kind="generator"))


class DirectStream:
    """Both ends of a stream."""

    writable = True

    def __init__(self, runner, submit, listener):
        self.runner, self.submit, self.listener, self.ended = runner, submit, listener, False

    def emit_data(self, data):
        if not self.ended:
            self.listener.on_delta(Delta(0, data=data))

    def finish(self, end, error=""):
        if not self.ended:
            self.ended = True
            self.listener.on_delta(Delta(0, end=end, error=error))

    def cancel(self):
        self.ended = True
        self.runner.remove(self)


class EncoderRig:
    def __init__(self, directory, engine="onnx", step_tokens=None):
        batching = BatchingSettings(prefill_chunk=step_tokens)
        settings = GeneratorSettings(model="tiny", directory=str(directory), engine=engine, batching=batching)
        self.runner = load_runner(settings, task_of(Path(directory)), lambda text: None)
        self.model = load_model(LocalModel(name="tiny", directory=str(directory)))
        self.streams = []

    def open(self, worker, submit, listener):
        """Stands in for `Proxies.open`."""
        self.streams.append(DirectStream(self.runner, submit, listener))
        self.runner.add(self.streams[-1])
        return self.streams[-1]

    def prepare(self, **body):
        request = proxy_request("/v1/embeddings", **body)
        return tokenized_encoding(request, self.model, self, *read_encoding(request.body, self.model))

    def send(self, request):
        reply = Reply()
        reply.attempt = request.tokenized.send(request, WORKER, reply)
        return reply

    def step(self):
        """Runs the next step, and returns how many inputs it had."""
        step = self.runner.plan()
        if step:
            step.compute(None)()
        return step.size if step else 0

    def finish(self, reply):
        async def run():
            while self.step() or (reply.status and not reply.ended):  # noqa: ASYNC110
                await asyncio.sleep(0)  # A large reply takes several turns of the event loop.

        asyncio.run(run())
        assert (reply.status, reply.ended) == (200, True)
        return json.loads(reply.body)

    def ask(self, **body):
        return self.finish(self.send(self.prepare(**body)))

    def embed(self, texts, **more):
        return [each["embedding"] for each in self.ask(input=texts, **more)["data"]]

    def scores(self, query, documents, **more):
        results = self.ask(query=query, documents=documents, **more)["results"]
        return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]
