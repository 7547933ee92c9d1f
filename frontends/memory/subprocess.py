"""Does the work on a large body in a forked process.

A thread would not do: one call of a JSON library holds the GIL throughout, and may build a tree of 30 times the body's
size. The fork reads the frontend's memory without a copy, the kernel limits what it adds, and its exit frees all of it.
Only the forking thread lives on in it, so its work must be pure computation that takes no lock.
"""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import struct
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn
from weakref import WeakKeyDictionary

import msgspec
import psutil
from msgspec import Struct

from frontends.api.errors import ApiError, internal_error
from frontends.memory.budget import Claim, MemoryBudget

# Work goes by a body's bytes and by its strings. Within these limits it takes about 20 ms at most.
HEAVY_BYTES = 2 * 2**20
LIGHT_BYTES = 2**18
_HEAVY_QUOTES = 2**15
# The most that a tree, and what is made from it, takes for each byte of JSON.
_EXPANSION = 64
_LEAST_BYTES = 16 * 2**20  # what the interpreter may need for any work
_SECONDS = 120
_LENGTH = struct.Struct("<Q")

Work = Callable[[], Sequence[bytes]]

log = logging.getLogger(__name__)
# One process runs at a time, since each may take the part of the bound that is set aside for it.
_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


class _Refusal(Struct):
    kind: str  # the error's class
    status: int
    message: str
    code: str | None
    param: str | None
    retry_after: int


class _Report(Struct):
    """What the process writes first. Its results follow. With no report, it ran out of memory."""

    sizes: list[int] = []
    refusal: _Refusal | None = None
    bug: str = ""


def is_heavy(body: bytes) -> bool:
    """Whether reading or editing this body on the event loop would hold other requests up."""
    size = len(body)
    return size > LIGHT_BYTES and (size > HEAVY_BYTES or body.count(b'"') > _HEAVY_QUOTES)


async def run_forked(work: Work, claim: Claim, input_bytes: int) -> list[bytes]:
    """Returns what `work` returns, which `claim` then covers. Raises `ApiError`, also the one that `work` raises."""
    budget = claim.budget
    async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        wanted = _EXPANSION * input_bytes
        loan = Claim(budget)
        budget.shared_with_fork = budget.held
        loan.resize(max(min(wanted, budget.room * 3 // 4), 0))  # The rest stays free for other requests.
        try:
            results = await _run(work, max(budget.limit // 4, _LEAST_BYTES) + loan.size, loan, claim)
        except OSError as error:
            log.warning("this frontend cannot start a process for a large request: %s", error.strerror)
            message = f"The frontend cannot start a process for a large request: {error.strerror}."
            raise ApiError(503, message, code="overloaded", retry_after=1) from None
        finally:
            budget.end_fork()
            loan.release()
    if results is None:
        others_hold_much = budget.held - claim.size - input_bytes > budget.limit // 8
        raise budget.refusal(0 if others_hold_much else budget.limit + 1)
    return results


async def _run(work: Work, allowance: int, loan: Claim, claim: Claim) -> list[bytes] | None:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            pid = os.fork()
            if not pid:
                _serve(work, allowance, theirs, claim.budget)
        try:
            header = await _receive(ours, _LENGTH.size)
            encoded = header and await _receive(ours, _LENGTH.unpack(header)[0])
            if not encoded:
                return None
            report = msgspec.msgpack.decode(encoded, type=_Report)
            _raise_its_error(report)
            claim.budget.shared_with_fork = 0  # It is about to end, and the loan was never among those pages.
            loan.release()
            claim.grow(sum(report.sizes))
            results = [await _receive(ours, size) for size in report.sizes]
            return results if list(map(len, results)) == report.sizes else None
        finally:
            os.kill(pid, signal.SIGKILL)
            await asyncio.shield(asyncio.to_thread(os.waitpid, pid, 0))


async def _receive(channel: socket.socket, size: int) -> bytes:
    """Empty if the process has died. The kernel fills the result on a thread, so nothing is copied under the GIL."""
    data = await asyncio.to_thread(channel.recv, size, socket.MSG_WAITALL) if size else b""
    # A stop and a continuation of this process end the call early.
    while data and len(data) < size and (rest := await _receive(channel, size - len(data))):
        data += rest
    return data if len(data) == size else b""


def _raise_its_error(report: _Report) -> None:
    if report.bug:
        log.error("the work on a large request failed\n%s", report.bug)
        raise internal_error()
    if refusal := report.refusal:
        # A variable for the error would make a cycle with its traceback, and so keep the callers' large bodies.
        raise _error_of(refusal)


def _error_of(refusal: _Refusal) -> ApiError:
    kind = next((each for each in ApiError.__subclasses__() if each.__name__ == refusal.kind), ApiError)
    error = kind.__new__(kind)
    details = {"code": refusal.code, "param": refusal.param}
    ApiError.__init__(error, refusal.status, refusal.message, retry_after=refusal.retry_after, **details)
    return error


def _serve(work: Work, allowance: int, channel: socket.socket, budget: MemoryBudget) -> NoReturn:
    """The forked process."""
    try:
        _detach(channel.fileno())
        for body in budget.arriving:
            body.close()
        limit = psutil.Process().memory_info().data + allowance
        if (own_limit := resource.getrlimit(resource.RLIMIT_DATA)[0]) != resource.RLIM_INFINITY:
            limit = min(limit, own_limit)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        report, results = _outcome(work)
        encoded = msgspec.msgpack.encode(report)
        channel.sendall(_LENGTH.pack(len(encoded)) + encoded)
        while results:
            channel.sendall(results.pop(0))
    finally:
        os._exit(0)


def _detach(kept: int) -> None:
    """A copy of a connection's descriptor would keep the connection open after the frontend has closed it."""
    gc.disable()  # A collection would touch, and so copy, the frontend's pages.
    signal.set_wakeup_fd(-1)
    os.closerange(0, kept)
    os.closerange(kept + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS)


def _outcome(work: Work) -> tuple[_Report, list[bytes]]:
    try:
        results = list(work())
    except ApiError as error:
        message = error.message.encode(errors="replace").decode()
        refusal = _Refusal(type(error).__name__, error.status, message, error.code, error.param, error.retry_after)
        return _Report(refusal=refusal), []
    except MemoryError:
        raise
    except Exception:
        return _Report(bug=traceback.format_exc().encode(errors="replace").decode()), []
    return _Report(list(map(len, results))), results
