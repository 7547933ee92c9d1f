"""A child's heartbeats, on a fake clock."""

import os
import socket
import sys
import time
from unittest import mock

import msgspec
import pytest

from ipc import counters
from ipc.child import HEARTBEAT_SECONDS, Boot, Child, Heartbeat, Leaving
from ipc.settings.generation import ProxySettings
from ipc.version import running_version
from ipc.wire import frame


@pytest.fixture
def channel(tmp_path):
    """A booted child, and the supervisor's end of its channel."""
    ours, theirs = socket.socketpair()
    counters_fd = counters.create_memory()
    boot = Boot(
        role="proxy",
        slot=0,
        name="proxy",
        spawn_serial=1,
        shard=64,
        node=0,
        run_dir=str(tmp_path),
        counters_fd=counters_fd,
        settings=msgspec.msgpack.encode(ProxySettings()),
    )
    ours.sendall(frame(boot))
    # Keep the test process's own signal handlers, logging and name.
    with (
        mock.patch.object(sys, "argv", ["proxy", str(theirs.detach())]),
        mock.patch("signal.signal"),
        mock.patch("ipc.child.configure_logging"),
        mock.patch("ipc.child.take_over_output"),
        mock.patch("ipc.child.open", mock.mock_open(), create=True),
    ):
        child = Child(ProxySettings)
    with ours, child._socket:
        yield child, ours
    os.close(counters_fd)


def test_a_child_that_is_woken_early_waits_only_for_the_rest_of_the_interval(channel):
    child, supervisor = channel
    with mock.patch.object(time, "monotonic", side_effect=[100, 100.75, 101]):
        waits = [child.beat() for _ in range(3)]
    assert waits == [HEARTBEAT_SECONDS, 0.25, HEARTBEAT_SECONDS]
    assert supervisor.recv(1024) == 2 * frame(Heartbeat(running_version()))


def test_heartbeats_that_nobody_reads_leave_room_for_other_messages(channel):
    child, supervisor = channel
    child._socket.setblocking(False)  # so that a send that would block raises
    with mock.patch.object(time, "monotonic", side_effect=range(100, 5100)):
        for _ in range(5000):
            child.beat()
    child.send(Leaving())
    assert supervisor.recv(2**20).endswith(frame(Leaving()))
