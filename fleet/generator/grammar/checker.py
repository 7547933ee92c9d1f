"""Tries each new grammar in a child process first, within limits.

A grammar of a few kilobytes can overflow llguidance's stack or keep it busy for minutes, and a thread can be neither
stopped nor survived. An upgrade can start this module beside an older generator, so its messages stay as they are.
"""

import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from msgspec import Struct

from fleet.generator.grammar.matcher import GrammarMatcher, load_tokenizer, translate
from fleet.generator.sampling import GrammarError
from ipc.generation.messages import Grammar
from ipc.wire import FrameReader, frame

MAX_CPU_SECONDS = 2.0
_MAX_MEMORY_BYTES = 512 * 2**20
# Far less than the generator's threads have, so that what passes here cannot overflow their stacks.
_MAX_STACK_BYTES = 2**20
_REPLY_SECONDS = 60
_READ_BYTES = 2**16
_LIMITS_BY_SIGNAL = {
    signal.SIGPROF: f"it is too large: compiling it takes over {MAX_CPU_SECONDS:g} s",
    signal.SIGABRT: f"it is too large: compiling it takes over {_MAX_MEMORY_BYTES >> 20} MiB",
    signal.SIGSEGV: "it is too large: it has too long a chain of rules or properties",
}


class Verdict(Struct, array_like=True):
    """The grammar in llguidance's format, or else what is wrong with it."""

    source: str = ""
    error: str = ""


class GrammarChecker:
    """The generator's end, for one thread at a time. The child starts with the first grammar, and after each death."""

    def __init__(self, directory: Path, vocab_size: int) -> None:
        self._command = [sys.executable, "-P", "-m", __name__, str(directory), str(vocab_size)]
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def check(self, grammar: Grammar) -> Verdict:
        """Raises `OSError` if the child fails through no fault of the grammar."""
        process, channel = self._running_child()
        reader = FrameReader[Verdict](Verdict)
        try:
            channel.sendall(frame(grammar))
            while data := channel.recv(_READ_BYTES):
                if verdicts := reader.feed(data):
                    return verdicts[0]
        except OSError:
            self.close()
            raise
        status = process.wait()
        self.close()
        if error := next((text for number, text in _LIMITS_BY_SIGNAL.items() if status == -number), None):
            return Verdict(error=error)
        raise ChildProcessError(f"the grammar checker exited with status {status}")

    def close(self) -> None:
        if child := self._child:
            self._child = None
            process, channel = child
            process.kill()
            process.wait()
            channel.close()

    def _running_child(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        if self._child and self._child[0].poll() is None:
            return self._child
        self.close()
        ours, theirs = socket.socketpair()
        ours.settimeout(_REPLY_SECONDS)
        with theirs:
            self._child = subprocess.Popen(self._command, stdin=theirs.fileno()), ours
        return self._child


def _serve(directory: Path, vocab_size: int) -> None:
    """Answers until the generator has gone. A grammar beyond a limit ends this process with that limit's signal."""
    tokenizer = load_tokenizer(directory, vocab_size)
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_STACK, _MAX_STACK_BYTES)
    _lower_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + _MAX_MEMORY_BYTES)
    channel = socket.socket(fileno=sys.stdin.fileno())
    reader = FrameReader[Grammar](Grammar)
    while data := channel.recv(_READ_BYTES):
        for grammar in reader.feed(data):
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
            try:
                source = translate(grammar)
                GrammarMatcher(tokenizer, source)
                verdict = Verdict(source)
            except GrammarError as error:
                verdict = Verdict(error=str(error))
            signal.setitimer(signal.ITIMER_PROF, 0)
            channel.sendall(frame(verdict))


def _lower_limit(kind: int, limit: int) -> None:
    current, ceiling = resource.getrlimit(kind)
    if current == resource.RLIM_INFINITY or limit < current:
        resource.setrlimit(kind, (limit, ceiling))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
