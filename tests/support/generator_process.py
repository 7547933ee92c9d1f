"""Real generator and proxy processes, with the test standing in for the supervisor and for one frontend."""

import os
import select
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field
from itertools import count

import msgspec
import zmq

from ipc import counters
from ipc.child import Boot, CannotBoot, Ready, ToSupervisor
from ipc.generation.connection import ProxyConnection
from ipc.generation.control import Directory, Gone, Register
from ipc.generation.messages import PROXY_SOCKET, Cancel, Credit, Delta, End, Sampling, Submit, Transfer
from ipc.rundir import RunDir
from ipc.settings.generation import ProxySettings
from ipc.settings.generator import GeneratorSettings
from ipc.wire import WIRE_VERSION, FrameReader, frame
from tests.support.paths import ROOT


class Process:
    def __init__(self, module, boot, counters_fd, env):
        self.channel, theirs = socket.socketpair()
        self.messages = []
        self._reader = FrameReader(ToSupervisor)
        with theirs:
            command = [sys.executable, "-m", module, str(theirs.fileno())]
            self.popen = subprocess.Popen(command, pass_fds=[theirs.fileno(), counters_fd], cwd=ROOT, env=env)
        self.send(boot)

    def send(self, message):
        self.channel.sendall(frame(message))

    def read(self):
        if select.select([self.channel], [], [], 0)[0]:
            self.messages += self._reader.feed(self.channel.recv(2**16))
        return self.messages

    def said(self, kind):
        return [message for message in self.read() if isinstance(message, kind)]


@dataclass
class Reply:
    number: int
    address: bytes
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    cached_tokens: int = 0
    end: End | None = None
    error: str = ""
    lost: bool = False


class Rig:
    def __init__(self, directory, model):
        self.model = model
        self.run_dir = RunDir(directory)
        self.run_dir.path.mkdir(exist_ok=True)
        self.processes = {}
        self._started = []
        self._counters = counters.create_memory()
        self._numbers = count(1)
        self._replies = {}
        self._generators = {}
        self._spawn("fleet.proxy", "proxy", "proxy", ProxySettings())
        self.context = zmq.Context()
        self._connection = ProxyConnection(
            self.context, self.run_dir.zmq_endpoint(PROXY_SOCKET), Register(WIRE_VERSION)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.popen.kill()
            process.popen.wait()
            process.channel.close()
        self._connection.close()
        self.context.destroy(linger=0)
        os.close(self._counters)

    def launch(self, name, env=None, **settings):
        """Does not wait. The role follows from the name."""
        role = {"prefill": "context", "decode": "generation"}.get(name.partition("-")[0], "any")
        given = {"model": "tiny", "directory": str(self.model), "engine": "sim", "role": role, **settings}
        return self._spawn("fleet.generator", "generator", name, msgspec.convert(given, GeneratorSettings), env)

    def wait_ready(self, *names):
        def ready(name):
            process = self.processes[name]
            assert not process.said(CannotBoot), process.said(CannotBoot)
            assert process.popen.poll() is None, f"{name} exited with {process.popen.returncode}"
            return process.said(Ready) and name in self._generators

        self.until(lambda: all(ready(name) for name in names), f"{names} to be ready", 90)

    def start(self, name, **settings):
        process = self.launch(name, **settings)
        self.wait_ready(name)
        return process

    def submit(self, name, prompt, max_tokens, sampling=None, **fields):
        reply = Reply(next(self._numbers), self._generators[name])
        self._replies[reply.number] = reply
        chosen = Sampling(**{"max_tokens": max_tokens, "temperature": 0, **(sampling or {})})
        message = Submit(**{"stream": reply.number, "prompt": prompt, "sampling": chosen, "credit": 2**30, **fields})
        self._connection.send(reply.address, [message])
        return reply

    def hand_off(self, prefill, decode, prompt, max_tokens, endpoint="", **fields):
        """Sends both legs, and returns their replies."""
        number = next(self._numbers)
        ours = Transfer(leg="prefill", id=number, peer=decode)
        theirs = Transfer(leg="decode", id=number, peer=prefill, peer_endpoint=endpoint)
        return (
            self.submit(prefill, prompt, max_tokens, transfer=ours, **fields),
            self.submit(decode, prompt, max_tokens, transfer=theirs, **fields),
        )

    def generate(self, name, prompt, max_tokens, **fields):
        return self.finish(self.submit(name, prompt, max_tokens, **fields))

    def cancel(self, reply):
        self._connection.send(reply.address, [Cancel(reply.number)])

    def credit(self, reply, amount):
        self._connection.send(reply.address, [Credit(reply.number, amount)])

    def finish(self, *replies):
        self.until(lambda: all(reply.end or reply.lost for reply in replies), "the streams to end")
        return replies[0]

    def until(self, condition, what="the condition", timeout=60):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timed out waiting for {what}"
            self._connection.socket.poll(10)
            while (message := self._connection.receive()) is not None:
                self._take(message)

    def metric(self, metric, *labels):
        return counters.CounterReader(self._counters).read(range(counters.SHARDS)).get((metric.name, labels), [0])[0]

    def _take(self, message):
        if isinstance(message, Directory):
            self._generators = message.generators
        elif isinstance(message, Gone):
            for reply in self._replies.values():
                reply.lost |= reply.address == message.address and not reply.end
        elif isinstance(message, tuple):
            for delta in msgspec.msgpack.decode(message[1], type=list[Delta]):
                reply = self._replies[delta.stream]
                assert reply.end is None, "a stream went on after its end"
                reply.tokens += delta.tokens
                reply.logprobs += delta.logprobs or []
                reply.cached_tokens, reply.end, reply.error = delta.cached_tokens, delta.end, delta.error

    def _spawn(self, module, role, name, settings, env=None):
        number = next(self._numbers)
        boot = Boot(
            role=role,
            slot=0,
            name=name,
            spawn_serial=number,
            shard=64 + len(self._started),
            node=0,
            run_dir=str(self.run_dir.path),
            counters_fd=self._counters,
            settings=msgspec.msgpack.encode(settings),
        )
        environment = {**os.environ, "CACHE_DIRECTORY": str(self.run_dir.path / "cache"), **(env or {})}
        process = self.processes[name] = Process(module, boot, self._counters, environment)
        self._started.append(process)
        return process
