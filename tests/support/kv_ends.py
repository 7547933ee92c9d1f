"""The two ends of the transfer path with no generator around them, and the pages that tests send through it.

`python -m tests.support.kv_ends TRANSPORT DIRECTORY` makes peers that get killed: see `Victims`.
"""

import contextlib
import os
import signal
import subprocess
import sys
from itertools import count
from queue import SimpleQueue

import numpy as np

from fleet.generator.engine import Page
from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.endpoints import Endpoints, open_links
from fleet.generator.kv.identity import KvIdentity
from fleet.generator.kv.libraries import LIBRARIES, import_library
from fleet.generator.kv.messages import PeerFailed, Pull
from fleet.generator.kv.protocol import PageSender, make_pull, receive_pages
from fleet.generator.kv.transport import accept, connect
from ipc.rundir import RunDir
from ipc.settings.generator import KvTransferSettings
from tests.support.paths import ROOT

IDENTITY = KvIdentity(model="m", weights="w", engine="e", kv_format="f", kv_bytes_per_token=2**15)
# Twenty whole pages and a part of one, through eight slots.
PULL = make_pull(IDENTITY, (1, 0), 0, 32, 32 + 20 * 16 + 5)
CONTENT = [np.random.default_rng(n).integers(1, 256, 2**15 * (16 if n < 20 else 5), np.uint8) for n in range(21)]
SHORT_PULL = make_pull(IDENTITY, (1, 0), 0, 0, 32)


class End:
    """What a generator has for its transfers. It is prefill once it listens, and decode when it dials."""

    def __init__(self, transport, directory, timeout=30, page_device="", secret=None):
        settings = KvTransferSettings(transport=transport, timeout=timeout, secret=secret)
        links = open_links(settings, IDENTITY.page_bytes, page_device) if transport in LIBRARIES else None
        self.timeout = timeout
        self.listener = None
        self._endpoints = Endpoints(settings, RunDir(directory), links)

    def listen(self, name="prefill"):
        ((self.listener, self._transport),) = self._endpoints.listen(name, 0).items()
        self.listener.settimeout(30)

    def send(self, queue_for, connected=lambda connection: None):
        """Serves one pull, from the queue that `queue_for(pull)` gives."""
        with contextlib.closing(accept(self._transport, self.listener.accept()[0], self.timeout)) as connection:
            connected(connection)
            pull = connection.receive(Pull)
            PageSender(connection, self._transport, pull).send_pages(queue_for(pull))

    def receive(self, pull, deliver, connected=lambda connection: None, peer="prefill", endpoint=""):
        transport = self._endpoints.transport_to(peer, endpoint)
        with contextlib.closing(connect(transport, self.timeout)) as connection:
            connected(connection)
            receive_pages(connection, transport, pull, deliver)

    def close(self):
        self._endpoints.close()
        if self.listener:
            self.listener.close()


def queue_of(contents):
    pages = SimpleQueue()
    for data in contents:
        pages.put(Page(data))
    return pages


class Victims:
    """Peers in other processes, each of which does one short transfer. They are forked, to import a library once."""

    def __init__(self, transport, directory):
        command = [sys.executable, "-m", __name__, transport, str(directory)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True, start_new_session=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def start(self, side, fatal_step):
        """The peer gets SIGKILL at that step. Each send on any of its connections is a step, and so is its return."""
        print(side, fatal_step, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "ready\n"

    def was_killed(self):
        return {"0\n": False, f"{-signal.SIGKILL}\n": True}[self._process.stdout.readline()]


def _be_victim(transport, side, directory, fatal_step):
    steps = count(1)
    send_bytes = KvConnection.send_bytes

    def step():
        if next(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    def send_between_steps(connection, data):
        step()
        send_bytes(connection, data)
        step()

    KvConnection.send_bytes = send_between_steps
    end = End(transport, directory)
    if side == "prefill":
        end.listen()
    print("ready", flush=True)
    with contextlib.suppress(PeerFailed):
        if side == "prefill":
            end.send(lambda pull: queue_of(CONTENT[:2]))
        else:
            end.receive(SHORT_PULL, lambda page: None)


def _fork_victims(transport, directory):
    if transport in LIBRARIES:
        import_library(transport)("127.0.0.1", on_cuda=False)
    for line in sys.stdin:
        if not (pid := os.fork()):
            side, fatal_step = line.split()
            _be_victim(transport, side, directory, int(fatal_step))
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    _fork_victims(*sys.argv[1:])
