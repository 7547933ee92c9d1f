"""Damaged frames of the link and the control socket, and damaged ZMQ messages."""

import asyncio
import socket
from unittest.mock import Mock, patch

import msgspec
import pytest
import zmq
from msgspec.msgpack import encode
from msgspec.structs import replace

from fleet.proxy.broker import Broker, SendResult
from ipc import control, link
from ipc.generation.client import GeneratorClient, Loss
from ipc.generation.control import PROXY, Directory, FromProxy, Gone, Register, Registered, Reset
from ipc.generation.messages import Cancel, Credit, Delta, End, Logprobs, Sampling, Submit, Transfer
from ipc.generation.server import GeneratorServer
from ipc.routing_key import RoutingKey
from ipc.wire import WIRE_VERSION, FrameReader, WireError, frame
from ipc.workers import EngineFacts, Topology, Worker, WorkerSpec
from tests.support.fuzzing import bad_msgpack, fuzz, pieces

WORKER = Worker(spec=WorkerSpec(id="a"), state="healthy", facts=EngineFacts(transfer_params={"a": [1]}))
TO_COORDINATOR = [
    link.Declare([link.HeldReservation(1, "any", "a", "m", 9, "key", True)]),
    link.Select(2, "any", 0, "m", RoutingKey(9, [1, 2], "c"), exclude=("a",), split=link.Split(1, True, ("m",))),
    link.FirstToken(2, "any"),
    link.Finish(2, "any", link.Outcome.OK, 9, 1, 4),
    link.Ping(1, ["a"]),
]
TO_FRONTEND = [link.Selected(2, "any", 0, "a", 0), link.Pong(1), Topology(ready=True, workers=(WORKER,))]
FRAMES = {
    "to the coordinator": (list[link.ToCoordinator], TO_COORDINATOR),
    "to a frontend": (list[link.ToFrontend], TO_FRONTEND),
    "to the supervisor": (control.ControlRequest, control.ScaleModels({"m": 2})),
    "from the supervisor": (control.ControlReply, control.ControlResult(status={"processes": [{"pid": 1}]})),
}
SAMPLING = Sampling(max_tokens=4, logit_bias={1: 0.5}, stop_token_ids=[2])
SUBMIT = Submit(stream=1, prompt=[1], sampling=SAMPLING, transfer=Transfer(leg="decode", id=1, peer="a"))
TO_GENERATOR = [SUBMIT, Credit(1, 8), Cancel(1)]
DELTAS = [Delta(1, [5], 0, [Logprobs(-1.0, [5], [-1.0])]), Delta(1, end=End.FAILED, error="why")]
FROM_PROXY = (Directory({"a": b"address"}), Gone(b"other"), Reset("why"))


@pytest.mark.parametrize("kind", FRAMES)
@fuzz
def test_a_damaged_frame_is_refused_or_read_and_leaves_the_next_frame_whole(kind, rng):
    frame_type, message = FRAMES[kind]
    payload = bad_msgpack(rng, message)
    data = len(payload).to_bytes(4, "big") + payload + frame(message)
    reader = FrameReader(frame_type)
    try:
        frames = [each for part in pieces(rng, data) for each in reader.feed(part)]
    except WireError as error:
        assert str(error)
    else:
        assert frames[1:] == [message]


class FakeZmq:
    """A ZMQ context whose sockets all read from `inbox`, and count in `connections`."""

    def __init__(self, descriptor=-1):
        self.inbox = []
        self.connections = 0
        self._descriptor = descriptor

    def socket(self, kind):
        self.connections += 1
        monitor = Mock(get=lambda _: 0, getsockopt=lambda _: self._descriptor)
        return Mock(
            get=lambda _: zmq.POLLIN * bool(self.inbox),
            getsockopt=lambda _: self._descriptor,
            recv=lambda _: self.inbox.pop(0),
            get_monitor_socket=lambda _: monitor,
        )


@fuzz
def test_a_frontend_that_gets_a_damaged_message_goes_on_or_tells_its_stream_of_the_loss(rng):
    async def scenario(descriptor):
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        context = FakeZmq(descriptor)
        context.inbox += (PROXY, encode(Directory({"a": b"address"})), PROXY, encode(Registered()))
        client = GeneratorClient(context, "ipc://unused", 1)
        listener = Mock()
        client.open("a", replace(SUBMIT), listener)
        await asyncio.sleep(0)
        sender, message = rng.choice([(b"address", DELTAS)] * 3 + [(PROXY, each) for each in FROM_PROXY])
        context.inbox += (sender, bad_msgpack(rng, message))
        client.open("a", replace(SUBMIT), Mock())  # This makes the client read.
        await asyncio.sleep(0)
        client.close()
        assert errors == []
        assert not context.inbox
        if context.connections > 1:
            listener.on_loss.assert_called_once_with(Loss.PROXY_GONE)

    with socket.socket(type=socket.SOCK_DGRAM) as never_readable:
        asyncio.run(scenario(never_readable.fileno()))


@fuzz
def test_a_generator_that_gets_a_damaged_message_goes_on_or_drops_its_work(rng):
    context = FakeZmq()
    with patch("zmq.Context", lambda: context):
        server = GeneratorServer("ipc://unused", "a")
    context.inbox += (PROXY, encode(Registered()), b"address", encode([replace(SUBMIT, stream=7)]))
    (running,) = server.receive()
    sender, message = rng.choice([(b"address", TO_GENERATOR)] * 3 + [(PROXY, each) for each in FROM_PROXY])
    context.inbox += (sender, bad_msgpack(rng, message))
    server.receive()
    server.flush()
    assert running.ended or context.connections == 1


@fuzz
def test_the_proxy_answers_any_registration(rng):
    recipients = []

    def send(recipient, sender, payload):
        msgspec.msgpack.decode(payload, type=FromProxy)
        recipients.append(recipient)
        return SendResult.OK

    broker = Broker(send)
    broker.route(b"frontend", PROXY, encode(Register(WIRE_VERSION)))
    broker.route(b"new", PROXY, bad_msgpack(rng, Register(WIRE_VERSION, "generator-0", 1)))
    assert recipients[-1] == b"new"
