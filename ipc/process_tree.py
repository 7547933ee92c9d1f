"""Finds and ends every descendant of a supervisor. A parent-death signal would miss the grandchildren.

As a script, on the standard library alone, it is the guardian: it reads `+PID` and `-PID` lines that name the sessions
of the supervisor's children. The end of that input means that the supervisor is gone.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Collection

# Set in each child's environment, which finds a descendant that has left both its session and its parent.
MARK_VARIABLE = "_FLEET_FAMILY"


def find_tree(sessions: Collection[int], mark: str) -> set[int]:
    """The live processes in those sessions or with that mark, and all of their descendants."""
    wanted = f"\0{MARK_VARIABLE}={mark}".encode()
    members = set()
    children = dict[int, list[int]]()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, ValueError):
            with open(f"/proc/{pid}/stat", "rb") as file:
                state, parent, _, session, *rest = file.read().rpartition(b")")[2].split()
            if state == b"Z" and rest[13] == b"1":  # A zombie with more threads is still running.
                continue
            children.setdefault(int(parent), []).append(pid)
            if int(session) in sessions:
                members.add(pid)
                continue
            with open(f"/proc/{pid}/environ", "rb") as file:
                if wanted in b"\0" + file.read():
                    members.add(pid)
    pending = list(members)
    while pending:
        found = set(children.get(pending.pop(), ())) - members
        members |= found
        pending += found
    return members - {os.getpid()}


def kill_tree(sessions: Collection[int], mark: str) -> set[int]:
    """Kills what `find_tree` finds, and repeats, as a process can fork between the search and the signal."""
    killed: set[int] = set()
    for _ in range(20):
        found = find_tree(sessions, mark) - killed
        if not found:
            break
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= found
    return killed


def main(mark: str) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("fleet-guardian")
    sessions: set[int] = set()
    for line in sys.stdin:
        (sessions.add if line[0] == "+" else sessions.discard)(int(line[1:]))
    kill_tree(sessions, mark)
    # Search once more: a child between its fork and its exec did not have the mark in its environment yet.
    time.sleep(0.2)
    kill_tree(sessions, mark)


if __name__ == "__main__":
    main(sys.argv[1])
