"""Runs the real coordinator process, with the test as its supervisor and its frontends."""

import contextlib
import os
import socket
import subprocess
import sys
from collections import deque

import httpx
import msgpack
import msgspec

from ipc.addresses import parse_addresses
from ipc.child import Boot, FleetState, ProcessInfo, ProcessTable, Ready, Reconfigure, ToSupervisor
from ipc.counters import create_memory
from ipc.link import Declare, Finish, Outcome, Ping, Pong, Select, ToFrontend, upgrade_request
from ipc.routing_key import RoutingKey
from ipc.rundir import COORDINATOR_SOCKET, RunDir
from ipc.settings.coordinator import CoordinatorSettings
from ipc.wire import FrameReader, frame
from ipc.workers import Topology, WorkerSpec
from tests.support.fleet import wait_until

MODEL = "m"
SHARD = 63


def upstream(url, **fields):
    (address,) = parse_addresses(url)
    return WorkerSpec(**{"id": address.name, "url": address.url, "dp_rank": address.dp_rank, **fields})


def generator(name, **fields):
    return WorkerSpec(**{"id": name, "kind": "generator", "supervised": True, "models": (MODEL,), **fields})


def frontend(state="ready", slot=0, **fields):
    """This process, as links show its pid."""
    defaults = {"name": f"frontend-{slot}", "pid": os.getpid(), "restarts": 0, "shard": slot}
    return ProcessInfo(role="frontend", slot=slot, state=state, **{**defaults, **fields})


def roster(*workers, processes=None, states=None, **fields):
    states = {worker.id: "ready" for worker in workers} | (states or {})
    processes = (frontend(),) if processes is None else tuple(processes)
    return ProcessTable(processes=processes, workers=workers, worker_states=states, **fields)


class Supervised:
    def __init__(self, directory, roster=None, host="127.0.0.1", **settings):
        self.run_dir, self.settings = RunDir(directory), CoordinatorSettings(**settings)
        self.roster = roster or ProcessTable(processes=(frontend(),))
        self.socket_path = self.run_dir.socket_path(COORDINATOR_SOCKET)
        self._unix = socket.create_server(self.socket_path, family=socket.AF_UNIX)
        self._tcp = socket.create_server((host, 0))
        self.port = self._tcp.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.counters_fd = create_memory()
        self.log_path = self.run_dir.path / "coordinator.log"
        self._closing = contextlib.ExitStack()
        self._connect()

    def _connect(self):
        transport = httpx.HTTPTransport(uds=self.socket_path, verify=False)
        self.unix = self._closing.enter_context(httpx.Client(transport=transport, base_url="http://fleet", timeout=20))
        self.tcp = httpx.Client(base_url=self.url, timeout=20, trust_env=False, verify=False)
        self._closing.enter_context(self.tcp)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        self._closing.close()
        self._unix.close()
        self._tcp.close()
        os.close(self.counters_fd)
        print(self.log())
        assert "Traceback" not in self.log()

    def start(self):
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(60)
        self._reader, self._inbox, self._state = FrameReader(ToSupervisor), deque(), None
        sockets = self._unix.fileno(), self._tcp.fileno()
        with theirs, self.log_path.open("ab") as log:
            command = [sys.executable, "-P", "-m", "coordinator", str(theirs.fileno())]
            inherited = [theirs.fileno(), self.counters_fd, *sockets]
            self.process = subprocess.Popen(command, pass_fds=inherited, stdout=log, stderr=log)
        place = {"role": "coordinator", "slot": 0, "name": "coordinator", "spawn_serial": 1, "shard": SHARD, "node": 0}
        settings, run_dir = msgspec.msgpack.encode(self.settings), str(self.run_dir.path)
        self.send(Boot(**place, run_dir=run_dir, counters_fd=self.counters_fd, sockets=sockets, settings=settings))
        self.send(self.roster)
        while not isinstance(self._receive(), Ready):
            pass

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._channel.close()

    def restart(self):
        self.kill()
        self._connect()
        self.start()

    def send(self, message):
        self._channel.sendall(frame(message))

    def set_roster(self, roster):
        self.roster = roster
        self.send(roster)

    def reconfigure(self, **settings):
        self.settings = msgspec.structs.replace(self.settings, **settings)
        self.send(Reconfigure(msgspec.msgpack.encode(self.settings)))

    def _receive(self):
        while not self._inbox:
            data = self._channel.recv(2**16)
            assert data, f"the coordinator exited:\n{self.log()}"
            self._inbox += self._reader.feed(data)
        message = self._inbox.popleft()
        if isinstance(message, FleetState):
            self._state = message
        return message

    def fleet_state(self, condition):
        """The first `FleetState` that meets the condition, from the last one read."""
        wait_until(lambda: (self._state and condition(self._state)) or not self._receive(), "a fleet state")
        return self._state

    def log(self):
        return self.log_path.read_text()

    def status(self):
        return self.unix.get("/status").json()

    def workers(self):
        return {worker["id"]: worker for worker in self.unix.get("/workers").json()["workers"]}

    def wait_for(self, worker_id, **fields):
        def matching():
            worker = self.workers().get(worker_id)
            return worker if worker and fields.items() <= worker.items() else None

        return wait_until(matching, f"{worker_id} to have {fields}")

    def call(self, path, **body):
        reply = self.unix.post(path, content=msgpack.packb(body))
        return reply.status_code, msgpack.unpackb(reply.content)

    def link(self, held=()):
        """`held=None` leaves the declaration to the caller."""
        connection = self._closing.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(self.socket_path)
        return Link(connection, held)


class Link:
    def __init__(self, connection, held=(), token=None):
        self.connection, self._reader, self._inbox = connection, FrameReader(list[ToFrontend]), deque()
        self.topologies = []
        connection.settimeout(30)
        connection.sendall(upgrade_request(token) + (b"" if held is None else frame([Declare(list(held))])))
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += connection.recv(1) or b"\r\n"
        self.status = int(head.split()[1])

    def send(self, *messages):
        self.connection.sendall(frame(messages))

    def _next(self):
        while not self._inbox:
            data = self.connection.recv(2**16)
            if not data:
                raise ConnectionResetError
            for batch in self._reader.feed(data):
                self._inbox += batch
        message = self._inbox.popleft()
        if isinstance(message, Topology):
            self.topologies.append(message)
        return message

    def answer(self):
        # A loaded machine can stall the coordinator, which then asks for the load.
        while isinstance(message := self._next(), Topology) or message == Pong(0, asks_to_declare=True):
            pass
        return message

    def sync(self, active=()):
        """Returns the answers that come before those of any later call."""
        self.send(Ping(0, list(active)))
        return list(iter(self.answer, Pong(0)))

    def topology(self, condition=lambda _: True):
        while not (self.topologies and condition(self.topologies[-1])):
            assert isinstance(self._next(), Topology)
        return self.topologies[-1]

    def select(self, req_id, **fields):
        self.send(selection(req_id, **fields))
        return self.answer()

    def serve(self, req_id, worker, outcome=Outcome.OK):
        """One whole request on that worker."""
        assert self.select(req_id, pinned=worker).worker == worker
        self.send(Finish(req_id, "any", outcome))
        self.sync()


def selection(req_id, **fields):
    return Select(**{"req_id": req_id, "role": "any", "attempt": 0, "model": MODEL, "key": RoutingKey(10), **fields})
