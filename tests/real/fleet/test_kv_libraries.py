"""The `nixl` and `nccl` transports on their real libraries, in host memory: NIXL over UCX's TCP, and torch's Gloo."""

import threading

import pytest

from fleet.generator.engine import TensorPage
from fleet.generator.kv.endpoints import open_links
from fleet.generator.kv.libraries import import_library
from fleet.generator.kv.messages import PeerFailed
from ipc.generation.messages import End
from ipc.settings.generator import KvTransferSettings
from tests.support.engine_conformance import prompt_of
from tests.support.fleet import Fleet, wait_until
from tests.support.kv_ends import CONTENT
from tests.support.kv_handoff_conformance import HandoffConformance
from tests.support.kv_protocol_conformance import Pair, ProtocolConformance, holdings
from tests.support.tiny_model import WORDS, write_tiny_model

pytestmark = [pytest.mark.real, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), weights=True)


@pytest.fixture(scope="module", params=["nixl", "nccl"])
def transport(request):
    # Start the library once, as it keeps a few descriptors for good.
    open_links(KvTransferSettings(transport=request.param), 1)
    return request.param


class TestProtocol(ProtocolConformance):
    def test_a_pair_makes_one_communicator_however_many_transfers_start_at_once(
        self, transport, end, pool, monkeypatch
    ):
        library, sides = import_library(transport), []
        make = library.communicator
        monkeypatch.setattr(library, "communicator", lambda *given: sides.append(given[-1]) or make(*given))
        prefill, decode = end(), end()
        prefill.listen()
        pairs = [Pair(prefill, decode, pool) for _ in range(8)]
        for pair in pairs:
            pair.offer(CONTENT)
        for pair in pairs:
            pair.assert_all_arrived()
        assert sorted(sides) == [False, True]

    @pytest.mark.parametrize("call", ["send", "receive"])
    def test_a_link_that_stalls_inside_the_library_is_dropped_and_made_again(
        self, transport, end, pool, monkeypatch, call
    ):
        def stalling(*given):
            communicator = make(*given)
            move = getattr(communicator, call)
            setattr(communicator, call, lambda size: (size == 1 or released.wait(30)) and move(size))
            return communicator

        library, released = import_library(transport), threading.Event()
        make = library.communicator
        monkeypatch.setattr(library, "communicator", stalling)
        prefill, decode = end(timeout=30 if call == "send" else 1), end(timeout=1 if call == "send" else 30)
        prefill.listen()
        stalled = Pair(prefill, decode, pool)
        stalled.offer(CONTENT)
        errors = [side.exception(30) for side in (stalled.sent, stalled.received)]
        wait_until(lambda: holdings()[1] <= 2, "the side that is not stalled to drop its communicator")
        released.set()
        assert all(isinstance(error, PeerFailed) for error in errors)
        assert "silent for 1 s" in str(errors[call == "send"])
        again = Pair(prefill, decode, pool)
        again.offer(CONTENT)
        again.assert_all_arrived()

    def test_tensor_pages_arrive_as_tensors(self, connect):
        import torch

        pair = connect(page_device="cpu")
        for data in CONTENT:
            pair.pages.put(TensorPage(torch.from_numpy(data)))
        pair.received.result(30)
        assert all(torch.equal(pair.arrived.get_nowait().read(0), torch.from_numpy(data)) for data in CONTENT)


class TestHandoffs(HandoffConformance):
    def test_a_peer_with_another_transport_is_refused_at_the_handshake(self, rig, transport):
        rig.add("decode-3", kv_transfer={"transport": "tcp"})
        legs = rig.hand_off("prefill-0", "decode-3", prompt_of(40), 5)
        rig.finish(*legs)
        assert [leg.end for leg in legs] == [End.FAILED, End.PEER_FAILED]
        assert all(f"differ in transport ({transport} against shm or tcp)" in leg.error for leg in legs)


def test_a_fleet_on_transformers_hands_tensor_pages_over_nixl_and_gives_the_text_of_transformers(tmp_path, model):
    import torch
    import transformers
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    prompt = tokenizer.encode(" ".join(WORDS * 2)).ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    output = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8)[0, len(prompt) :]
    flags = ["--model", model, "--engine", "transformers", "--prefill-generators", 1, "--decode-generators", 1]
    config = {"kv_transfer": {"transport": "nixl"}, "max_local_prefill": 0}
    with Fleet(tmp_path, *flags, config=config) as fleet:
        wait_until(lambda: {worker["state"] for worker in fleet.status()["workers"]} == {"healthy"})
        body = {"model": str(model), "prompt": prompt, "max_tokens": 8, "temperature": 0}
        assert fleet.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == tokenizer.decode(
            output.tolist()
        )
        wait_until(lambda: fleet.metric("fleet_kv_transfer_bytes_total", transport="nixl") == (len(prompt) - 1) * 512)
        assert {each.laddr.ip for process in fleet.tree() for each in process.net_connections()} == {"127.0.0.1"}
