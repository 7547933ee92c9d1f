"""The supervisor's end of the guardian, the small process that ends all descendants if the supervisor is killed."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from ipc import process_tree


class GuardianState(Struct):
    pid: int
    pipe: int  # to its standard input


class Guardian:
    def __init__(self, mark: str, state: GuardianState | None) -> None:
        self.state = state
        self._mark = mark
        # Kept as text, so that a guardian can be restarted while the package is being upgraded.
        self._source = Path(process_tree.__file__).read_text()

    @property
    def pid(self) -> int | None:
        return self.state.pid if self.state else None

    def start(self, sessions: Iterable[int]) -> None:
        """A guardian that is running already ends only once the new one knows the sessions. Raises `OSError`."""
        read_end, write_end = os.pipe()
        try:
            popen = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", "import os; exec(os.environ['_FLEET_GUARDIAN'])", self._mark],
                env={"_FLEET_GUARDIAN": self._source, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
                stdin=read_end,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError:
            os.close(write_end)
            raise
        finally:
            os.close(read_end)
        popen.returncode = 0  # The spawner reaps it.
        os.set_blocking(write_end, False)
        old = self.state
        self.state = GuardianState(popen.pid, write_end)
        for session in sessions:
            self.add(session)
        if old:
            os.kill(old.pid, signal.SIGKILL)  # First, or it would take the closed pipe for the supervisor's death.
            os.close(old.pipe)

    def add(self, session: int) -> None:
        self._tell(f"+{session}")

    def remove(self, session: int) -> None:
        self._tell(f"-{session}")

    def forget(self) -> None:
        """Call this once the guardian has exited."""
        if self.state:
            os.close(self.state.pipe)
            self.state = None

    def _tell(self, line: str) -> None:
        if self.state:
            with contextlib.suppress(OSError):  # A restarted guardian is sent all sessions again.
                os.write(self.state.pipe, f"{line}\n".encode())
