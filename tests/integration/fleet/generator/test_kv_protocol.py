"""The transfer path's two ends, back to back in threads. `nixl` and `nccl` take the same tests in tests/real/."""

import contextlib
import os
import stat
from pathlib import Path

import msgspec
import pytest

from fleet.generator.kv.protocol import refusal_reason
from fleet.generator.kv.shared_memory import SEGMENT_NAME
from tests.support.kv_ends import CONTENT, IDENTITY, PULL
from tests.support.kv_protocol_conformance import Pair, ProtocolConformance


def segments():
    found = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if SEGMENT_NAME in os.readlink(descriptor):
                found.append(stat.S_IMODE(descriptor.stat().st_mode))
    return found


class TestSharedMemory(ProtocolConformance):
    @pytest.fixture
    def transport(self):
        yield "shm"
        assert segments() == [] and SEGMENT_NAME not in Path("/proc/self/maps").read_text()

    def test_a_segment_is_private(self, connect):
        pair = connect()
        pair.offer(CONTENT[:1])
        pair.arrived.get(timeout=30)
        modes = segments()
        pair.offer(CONTENT[1:])
        assert set(modes) == {0o600}


class TestTcp(ProtocolConformance):
    @pytest.fixture
    def transport(self):
        return "tcp"

    def test_a_peer_with_another_secret_gets_nothing(self, end, pool):
        prefill = end(secret="one")
        prefill.listen()
        pair = Pair(prefill, end(secret="other"), pool, endpoint=f"127.0.0.1:{prefill.listener.getsockname()[1]}")
        pair.offer(CONTENT)
        assert all("kv_transfer.secret" in str(side.exception(30)) for side in (pair.sent, pair.received))
        assert pair.arrived.empty()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        *(
            ({"identity": msgspec.structs.replace(IDENTITY, **{key: "x"})}, key)
            for key in ("model", "weights", "kv_format", "transport", "page_memory")
        ),
        ({"identity": msgspec.structs.replace(IDENTITY, page_tokens=8)}, "page_tokens (16 against 8)"),
        ({"version": 99}, "versions"),
        ({"tokens_hash": 1}, "different prompts"),
        ({"start": 3}, "malformed"),
        ({"slots": 0}, "malformed"),
    ],
)
def test_the_handshake_names_what_differs(change, named):
    assert refusal_reason(PULL, IDENTITY, 0, PULL.end) == ""
    assert named in refusal_reason(msgspec.structs.replace(PULL, **change), IDENTITY, 0, PULL.end)
