"""The fleet under the soak, with a worker of every kind. The HTTP engines are stand-ins in this process."""

import contextlib
import json
import os
import zlib
from collections import deque

from aiohttp import web

from tests.support.encoder_rig import EncoderRig
from tests.support.engine import Engine
from tests.support.fleet import Fleet, wait_until
from tests.support.media_engine import MediaEngine
from tests.support.paths import ROOT
from tests.support.sim_oracle import sim_oracle
from tests.support.standins import Vllm
from tests.support.standins.tool_caller import tool_caller
from tests.support.supervised_fleet import model_entry
from tests.support.task_engines import write_pipeline_index
from tests.support.tiny_encoder import write_tiny_encoder
from tests.support.tiny_model import WORDS, write_tiny_model

KEY, SPENT_KEY, ADMIN_TOKEN = "key-of-the-team", "key-with-no-tokens-left", "token-of-the-operator"
FAULT_HEADER = "x-stand-in-fault"
# Fleet reads only the model in these routes' requests, so their engine answers with a checksum of the request.
OPAQUE_ROUTES = (
    *("/generate", "/v1/tokenize", "/v1/detokenize", "/v2/embed", "/encode", "/v1/classify", "/extra"),
    *("/v1/audio/speech", "/v1/audio/transcriptions", "/v1/audio/translations", "/v1/videos/generations"),
)
_PATIENCE_SECONDS = 300  # On a busy machine, a slow process must not pass for a hung one.


class _Vllm(Vllm):
    """Fails the first attempt of a request as its `FAULT_HEADER` says, and remembers few requests."""

    inference_routes = (*Vllm.inference_routes, *OPAQUE_ROUTES)

    def __init__(self, model, role="any", failed=None):
        super().__init__(role)
        self.model = model
        self.requests = deque(maxlen=16)
        self._failed = failed

    async def _post(self, request):
        if request.path in OPAQUE_ROUTES:
            return web.json_response({"checksum": zlib.crc32(await request.read())})
        fault = request.headers.get(FAULT_HEADER)
        if fault and request.headers["x-request-id"] not in self._failed:
            self._failed.append(request.headers["x-request-id"])
            self.faults.append(json.loads(fault))
        return await super()._post(request)


class Site(contextlib.ExitStack):
    def __init__(self, directory, python_path=()):
        super().__init__()
        self._directory = directory
        self._python_path = os.pathsep.join(map(str, (ROOT, *python_path)))

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def forget_requests(self):
        """Keeps the stand-ins' records of a long run small."""
        self.media.calls.clear()
        self.media.jobs.clear()
        self._busy.seen.clear()
        self.unlisted.seen.clear()
        self._prefill.held.clear()

    def _start(self):
        failed = deque(maxlen=16)
        plain = [self.enter_context(_Vllm("stand-in", failed=failed)) for _ in range(2)]
        agents = [self.enter_context(tool_caller(kind)) for kind in ("vllm", "chat-only")]
        self._prefill = self.enter_context(_Vllm("pair", "prefill"))
        decode = self.enter_context(_Vllm("pair", "decode"))
        self.media = self.enter_context(MediaEngine("media"))
        self.unlisted = self.enter_context(Engine("added"))
        self._busy = self.enter_context(Engine("busy"))
        self._busy.default_script = lambda visit: visit.send_json({"error": {"message": "busy"}}, 503)
        config = {
            "upstreams": [engine.url for engine in (*plain, *agents, self.media, self._busy)],
            "prefill": [self._prefill.url],
            "decode": [decode.url],
            "engines": [
                *self._generators(),
                model_entry("on-demand", min_replicas=0, liveness_timeout=_PATIENCE_SECONDS),
                {"name": "helper", "command": ["sleep", "infinity"], "probe": "none", "routed": False},
            ],
            "aliases": {"either": {"stand-in": 1, "pair": 1}},
            "fallbacks": {"on-demand": ["stand-in"]},
            "api_keys": [
                {"name": "team", "key": KEY, "max_in_flight": 64, "requests_per_minute": 10**6},
                {"name": "spent", "key": SPENT_KEY, "tokens_per_month": 1},
            ],
            "admin_token": ADMIN_TOKEN,
            "relay": {"extra_routes": ["/extra"]},
            "log": {"access": True},
            # These two bounds are small, so that they are reached in the warm-up.
            "http": {"max_body_bytes": 2**20},
            "store": {"max_bytes": 2**19},
            "batching": {"step_timeout": _PATIENCE_SECONDS},
            "kv_transfer": {"timeout": _PATIENCE_SECONDS},
            "timeouts": dict.fromkeys(("connect", "silence", "headers", "keep_alive"), _PATIENCE_SECONDS),
            "hang_timeout": _PATIENCE_SECONDS,
        }
        self.fleet = Fleet(self._directory, config=config, env={"PYTHONPATH": self._python_path}, wait=False)
        self.fleet.prefix = ("setpriv", "--pdeathsig", "TERM")  # A soak that is killed leaves no fleet behind.
        self.enter_context(self.fleet)
        self.fleet.wait_ready(_PATIENCE_SECONDS)
        wait_until(self._are_healthy, "every worker to be healthy", _PATIENCE_SECONDS)

    def _are_healthy(self):
        return all(worker["state"] == "healthy" for worker in self.fleet.status()["workers"])

    def _generators(self):
        model = write_tiny_model(self._directory / "model")
        encoder = write_tiny_encoder(self._directory / "encoder")
        self.sim_text = sim_oracle(model)
        self.embeddings = dict(zip(WORDS, EncoderRig(encoder).embed(WORDS), strict=True))
        sim = {"model": str(model), "engine": "sim", "engine_options": {"decode_tokens_per_second": 1000}}
        entries = [
            {"served_name": "sim", **sim},
            *({"served_name": "sim-pair", "name": role, "role": role, **sim} for role in ("prefill", "decode")),
            {"served_name": "embed", "model": str(encoder)},
        ]
        for task in ("image", "video"):
            pipeline = str(write_pipeline_index(self._directory / task, task))
            entries.append(
                {"served_name": task, "model": pipeline, "engine": "tests.support.task_engines:NoiseRenderer"}
            )
        return [{"preset": "embedded", **entry} for entry in entries]
