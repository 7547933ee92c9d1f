"""Hand-offs between real generators, over each transport."""

import json
import signal
from itertools import count
from pathlib import Path

import psutil
import pytest

from fleet.generator.engines.sim import continuation
from fleet.generator.kv.shared_memory import SEGMENT_NAME
from ipc import metrics
from ipc.generation.messages import End, Transfer
from tests.support.engine_conformance import prompt_of
from tests.support.generator_process import Rig
from tests.support.tiny_model import write_tiny_model

TOKEN_BYTES = 1024
OPTIONS = {"kv_bytes_per_token": TOKEN_BYTES, "prefill_tokens_per_second": 4000, "decode_tokens_per_second": 2000}
LATE_WRITER = "tests.support.custom_engines:LateWriter"
LONG = 400_000  # Its prefill outlasts any test.
seeds = count(1)


class Handoffs(Rig):
    def __init__(self, directory, model, transport):
        super().__init__(directory, model)
        self.transport = transport

    def add(self, *names, timeout=600, secret=None, **settings):
        transfer = {"transport": self.transport, "timeout": timeout, "secret": secret}
        for name in names:
            self.launch(name, **{"engine": LATE_WRITER, "engine_options": OPTIONS, "kv_transfer": transfer, **settings})
        self.wait_ready(*names)

    @property
    def moved(self):
        return self.metric(metrics.KV_TRANSFER_BYTES, self.transport) // TOKEN_BYTES

    def begin_long(self, prefill, decode):
        before, legs = self.moved, self.hand_off(prefill, decode, prompt_of(LONG, next(seeds)), 5)
        self.until(lambda: self.moved > before, "the first pages")
        return legs

    def holdings(self, name):
        pid = self.processes[name].popen.pid
        process = psutil.Process(pid)
        return process.num_fds(), process.num_threads(), SEGMENT_NAME in Path(f"/proc/{pid}/maps").read_text()

    def assert_sound(self, prefill="prefill-0", decode="decode-0", **fields):
        prompt = prompt_of(40, next(seeds))
        legs = self.hand_off(prefill, decode, prompt, 5, **fields)
        self.finish(*legs)
        assert [(leg.end, leg.tokens) for leg in legs] == [
            (End.STOP, []),
            (End.LENGTH, continuation(self.model, prompt, 5)),
        ]


@pytest.fixture(scope="module", params=["shm", "tcp"])
def pair(request, tmp_path_factory, model):
    with Handoffs(tmp_path_factory.mktemp("run"), model, request.param) as rig:
        rig.add("prefill-0", "decode-0")
        rig.at_rest = {name: rig.holdings(name) for name in ("prefill-0", "decode-0")}
        yield rig


@pytest.fixture
def rig(pair):
    yield pair
    pair.assert_sound()
    for name, holdings in pair.at_rest.items():
        pair.until(lambda: pair.holdings(name) == holdings, f"{name} to free everything")  # noqa: B023


def test_many_at_once_and_of_every_length_give_the_right_text(rig, model):
    prompts = [prompt_of(length, next(seeds)) for length in [1, 2, 16, 17, 18, 32, 33, 500] * 4]
    before, legs = rig.moved, [rig.hand_off("prefill-0", "decode-0", prompt, 20) for prompt in prompts]
    for prompt, (prefill, decode) in zip(prompts, legs, strict=True):
        rig.finish(prefill, decode)
        assert (prefill.end, decode.tokens) == (End.STOP, continuation(model, prompt, 20))
    assert rig.moved - before == sum(len(prompt) - 1 for prompt in prompts)


@pytest.mark.parametrize(("held", "moved"), [(50, 112 - 48), (113, 0)])
def test_only_what_decode_lacks_moves(rig, model, held, moved):
    prompt = prompt_of(113, next(seeds))
    rig.generate("decode-0", prompt[:held], 1)
    before, (prefill, decode) = rig.moved, rig.hand_off("prefill-0", "decode-0", prompt, 1)
    rig.finish(prefill, decode)
    assert (rig.moved - before, decode.cached_tokens) == (moved, 112 - moved)
    assert (prefill.end, decode.tokens) == (End.STOP, continuation(model, prompt, 1))


def test_the_legs_may_arrive_in_either_order(rig, model):
    for number, order in enumerate([("prefill", "decode"), ("decode", "prefill")]):
        prompt, legs = prompt_of(40, next(seeds)), {}
        for leg in order:
            transfer = Transfer(leg=leg, id=10**9, part=number, peer="decode-0" if leg == "prefill" else "prefill-0")
            legs[leg] = rig.submit(f"{leg}-0", prompt, 5, transfer=transfer)
            rig.generate(f"{leg}-0", [5], 20)
        rig.finish(*legs.values())
        assert legs["decode"].tokens == continuation(model, prompt, 5)


@pytest.mark.parametrize("cancelled", [0, 1])
def test_cancelling_one_leg_in_the_middle_ends_the_other(rig, cancelled):
    legs = rig.begin_long("prefill-0", "decode-0")
    rig.cancel(legs[cancelled])
    rig.finish(*legs)
    assert (legs[cancelled].end, legs[1 - cancelled].end) == (End.CANCELLED, End.PEER_FAILED)


@pytest.mark.parametrize("victim", ["prefill-1", "decode-1"])
def test_a_peer_killed_in_the_middle_is_named(rig, victim):
    rig.add(victim)
    names = (victim, "decode-0") if victim == "prefill-1" else ("prefill-0", victim)
    survivor = rig.begin_long(*names)[victim == "prefill-1"]
    rig.processes[victim].popen.kill()
    assert rig.finish(survivor).end == End.PEER_FAILED
    assert f"{victim.partition('-')[0]} side ({victim})" in survivor.error


def test_a_peer_that_freezes_never_comes_or_does_not_exist_is_given_up(rig):
    rig.add("prefill-2", timeout=0.05)
    rig.add("decode-2", timeout=1)
    prefill, decode = rig.begin_long("prefill-0", "decode-2")
    rig.processes["prefill-0"].popen.send_signal(signal.SIGSTOP)
    lonely = rig.submit("prefill-2", [5, 6], 1, transfer=Transfer(leg="prefill", id=1, peer="decode-0"))
    unknown = rig.submit("decode-0", [5, 6], 1, transfer=Transfer(leg="decode", id=2, peer="prefill-2"))
    absent = rig.submit("decode-0", [5, 6], 1, transfer=Transfer(leg="decode", id=3, peer="prefill-9"))
    rig.finish(decode, lonely, unknown, absent)
    rig.processes["prefill-0"].popen.send_signal(signal.SIGCONT)
    rig.finish(prefill)
    assert {leg.end for leg in (prefill, decode, lonely, unknown, absent)} == {End.PEER_FAILED}
    assert "silent" in decode.error and "never asked" in lonely.error and "prefill-9" in absent.error


def test_other_weights_are_refused_at_the_handshake(rig, tmp_path):
    rig.add("decode-3", directory=str(write_tiny_model(tmp_path, weights=True, seed=1)))
    before, legs = rig.moved, rig.hand_off("prefill-0", "decode-3", prompt_of(40), 5)
    rig.finish(*legs)
    assert [leg.end for leg in legs] == [End.FAILED, End.PEER_FAILED] and rig.moved == before
    assert all("differ in weights" in leg.error for leg in legs)


def test_another_machine_dials_the_endpoint_with_the_shared_secret(tmp_path, model):
    with Handoffs(tmp_path, model, "shm") as rig:
        rig.add("prefill-0", "decode-0", secret="shared")
        address = json.loads((tmp_path / "prefill-0.kv-address").read_text())
        assert address["host"] == "127.0.0.1"
        rig.assert_sound(endpoint=f"127.0.0.1:{address['port']}")
        assert (rig.metric(metrics.KV_TRANSFERS, "tcp", "ok"), rig.moved) == (1, 0)
