"""What every KV transport must do between real generators."""

import signal
from itertools import count
from pathlib import Path

import psutil
import pytest

from fleet.generator.engines.sim import continuation
from fleet.generator.kv.shared_memory import SEGMENT_NAME
from ipc import metrics
from ipc.generation.messages import End, Transfer
from tests.support.custom_engines import GATED
from tests.support.engine_conformance import prompt_of
from tests.support.generator_process import Rig

TOKEN_BYTES = 1024
OPTIONS = {"kv_bytes_per_token": TOKEN_BYTES, "prefill_tokens_per_second": 4000, "decode_tokens_per_second": 2000}
LATE_WRITER = "tests.support.custom_engines:LateWriter"
LONG = 400_000  # Its prefill outlasts any test.
seeds = count(1)


class Handoffs(Rig):
    def __init__(self, directory, model, transport):
        super().__init__(directory, model)
        self.transport = transport
        self.gate = directory / "gate"

    def add(self, *names, timeout=600, secret=None, wait=True, **settings):
        transfer = {"transport": self.transport, "timeout": timeout, "secret": secret}
        options = {**OPTIONS, "gate": str(self.gate)}
        for name in names:
            self.launch(name, **{"engine": LATE_WRITER, "engine_options": options, "kv_transfer": transfer, **settings})
        if wait:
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

    def settled_holdings(self, *names):
        """What the generators keep after a hand-off, such as a link."""
        self.assert_sound()
        history = []

        def settled():
            history.append({name: self.holdings(name) for name in names})
            return history[-20:] == history[-1:] * 20

        self.until(settled, "the hand-off's threads to end")
        return history[-1]

    def assert_sound(self, prefill="prefill-0", decode="decode-0", **fields):
        prompt = prompt_of(40, next(seeds))
        legs = self.hand_off(prefill, decode, prompt, 5, **fields)
        self.finish(*legs)
        assert [(leg.end, leg.tokens) for leg in legs] == [
            (End.STOP, []),
            (End.LENGTH, continuation(self.model, prompt, 5)),
        ]


class HandoffConformance:
    """Needs the fixtures `model` and `transport`, which gives the name, for the whole class."""

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, tmp_path_factory, model, transport):
        with Handoffs(tmp_path_factory.mktemp("run"), model, transport) as rig:
            rig.add("decode-2", timeout=2, wait=False)
            rig.add("prefill-0", "decode-0", "prefill-1", "decode-1")
            rig.wait_ready("decode-2")
            rig.at_rest = rig.settled_holdings("prefill-0", "decode-0")
            yield rig

    @pytest.fixture
    def rig(self, pair):
        yield pair
        pair.assert_sound()
        for name, holdings in pair.at_rest.items():
            pair.until(lambda: pair.holdings(name) == holdings, f"{name} to free everything")  # noqa: B023

    def test_many_at_once_and_of_every_length_give_the_right_text(self, rig, model):
        prompts = [prompt_of(length, next(seeds)) for length in [1, 2, 16, 17, 18, 32, 33, 500] * 4]
        before, legs = rig.moved, [rig.hand_off("prefill-0", "decode-0", prompt, 20) for prompt in prompts]
        for prompt, (prefill, decode) in zip(prompts, legs, strict=True):
            rig.finish(prefill, decode)
            assert (prefill.end, decode.tokens) == (End.STOP, continuation(model, prompt, 20))
        assert rig.moved - before == sum(len(prompt) - 1 for prompt in prompts)

    @pytest.mark.parametrize(("held", "moved"), [(50, 112 - 48), (113, 0)])
    def test_only_what_decode_lacks_moves(self, rig, model, held, moved):
        prompt = prompt_of(113, next(seeds))
        rig.generate("decode-0", prompt[:held], 1)
        before, (prefill, decode) = rig.moved, rig.hand_off("prefill-0", "decode-0", prompt, 1)
        rig.finish(prefill, decode)
        assert (rig.moved - before, decode.cached_tokens) == (moved, 112 - moved)
        assert (prefill.end, decode.tokens) == (End.STOP, continuation(model, prompt, 1))

    def test_the_legs_may_arrive_in_either_order(self, rig, model):
        for number, order in enumerate([("prefill", "decode"), ("decode", "prefill")]):
            prompt, legs = prompt_of(40, next(seeds)), {}
            for leg in order:
                transfer = Transfer(
                    leg=leg, id=10**9, part=number, peer="decode-0" if leg == "prefill" else "prefill-0"
                )
                legs[leg] = rig.submit(f"{leg}-0", prompt, 5, transfer=transfer)
                rig.generate(f"{leg}-0", [5], 20)
            rig.finish(*legs.values())
            assert legs["decode"].tokens == continuation(model, prompt, 5)

    @pytest.mark.parametrize("cancelled", [0, 1])
    def test_cancelling_one_leg_in_the_middle_ends_the_other(self, rig, cancelled):
        legs = rig.begin_long("prefill-0", "decode-0")
        rig.cancel(legs[cancelled])
        rig.finish(*legs)
        assert (legs[cancelled].end, legs[1 - cancelled].end) == (End.CANCELLED, End.PEER_FAILED)

    @pytest.mark.parametrize("victim", ["prefill-1", "decode-1"])
    def test_a_peer_killed_in_the_middle_is_named(self, rig, victim):
        names = (victim, "decode-0") if victim == "prefill-1" else ("prefill-0", victim)
        survivor = rig.begin_long(*names)[victim == "prefill-1"]
        rig.processes[victim].popen.kill()
        assert rig.finish(survivor).end == End.PEER_FAILED
        assert f"{victim.partition('-')[0]} side ({victim})" in survivor.error

    def test_a_cached_prefix_is_sent_before_the_rest_is_computed(self, rig, model):
        prefix = prompt_of(64, next(seeds))
        rig.generate("prefill-0", prefix, 1)
        prompt = [*prefix, GATED, *prompt_of(20)]
        before, legs = rig.moved, rig.hand_off("prefill-0", "decode-0", prompt, 5)
        rig.until(lambda: rig.moved == before + 64, "the prefix to arrive")
        assert [leg.end for leg in legs] == [None, None]
        rig.gate.touch()
        rig.finish(*legs)
        assert legs[1].tokens == continuation(model, prompt, 5)

    def test_a_peer_that_freezes_is_given_up_and_serves_again_once_it_thaws(self, rig):
        prefill, decode = rig.begin_long("prefill-0", "decode-2")
        rig.processes["prefill-0"].popen.send_signal(signal.SIGSTOP)
        rig.finish(decode)
        rig.processes["prefill-0"].popen.send_signal(signal.SIGCONT)
        rig.finish(prefill)
        assert (prefill.end, decode.end) == (End.PEER_FAILED, End.PEER_FAILED) and "silent" in decode.error
        rig.assert_sound(decode="decode-2")
        rig.processes["decode-2"].popen.kill()

    def test_nothing_listens_beyond_the_host(self, rig):
        rig.assert_sound()
        for name in ("prefill-0", "decode-0"):
            connections = psutil.Process(rig.processes[name].popen.pid).net_connections()
            assert {connection.laddr.ip for connection in connections} <= {"127.0.0.1"}
