"""Hand-offs between real generators. `nixl` and `nccl` take the same tests in tests/real/."""

import json

import pytest

from ipc import metrics
from ipc.generation.messages import End, Transfer
from tests.support.engine_conformance import prompt_of
from tests.support.kv_handoff_conformance import HandoffConformance, Handoffs
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(scope="module", params=["shm", "tcp"])
def transport(request):
    return request.param


class TestHandoffs(HandoffConformance):
    def test_a_peer_that_never_comes_or_does_not_exist_is_given_up(self, rig):
        rig.add("prefill-2", timeout=0.05)
        lonely = rig.submit("prefill-2", [5, 6], 1, transfer=Transfer(leg="prefill", id=1, peer="decode-0"))
        unknown = rig.submit("decode-0", [5, 6], 1, transfer=Transfer(leg="decode", id=2, peer="prefill-2"))
        absent = rig.submit("decode-0", [5, 6], 1, transfer=Transfer(leg="decode", id=3, peer="prefill-9"))
        rig.finish(lonely, unknown, absent)
        assert {leg.end for leg in (lonely, unknown, absent)} == {End.PEER_FAILED}
        assert "never asked" in lonely.error and "prefill-9" in absent.error

    def test_other_weights_are_refused_at_the_handshake(self, rig, tmp_path):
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
