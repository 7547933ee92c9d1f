"""Which build of Fleet a process runs."""

import hashlib
import importlib.metadata
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

_PACKAGES = ("coordinator", "fleet", "frontends", "ipc")
_SOURCE_SUFFIXES = (".py", ".html", ".css", ".js")
_START_TIME_FIELD = 19  # in /proc/PID/stat, counted from the field after the program's name


def source_files() -> list[str]:
    root = Path(__file__).parent.parent
    return sorted(
        os.path.join(folder, name)
        for package in _PACKAGES
        for folder, _, names in os.walk(root / package)
        for name in names
        if name.endswith(_SOURCE_SUFFIXES)
    )


def source_digest(paths: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.hexdigest()


def code_fingerprint() -> str:
    """Changes with our own files, and with the version of any installed package."""
    installed = [path.name for folder in sys.path for path in Path(folder).glob("*.dist-info")]
    return hashlib.sha256(repr((source_digest(source_files()), sorted(installed))).encode()).hexdigest()[:16]


def running_version(started_at: float | None = None) -> str | None:
    """The release and a digest of its files, such as `0.1.0+3f9a1c2e`. Call this once, as the process starts.

    It is None if an install has touched the files since the process began, as the process may have imported either.
    A process that has executed itself again gives the time of that, since the kernel's start time stays as it was.
    """
    try:
        paths = source_files()
        version = f"{importlib.metadata.version('fleetctl')}+{source_digest(paths)[:8]}"
        changed_at = [os.stat(path).st_ctime for path in paths]
    except (OSError, importlib.metadata.PackageNotFoundError):
        return None
    started_at = started_at or process_start_time()
    now = time.time()
    return None if any(started_at < moment <= now for moment in changed_at) else version


def process_start_time() -> float:
    """In Unix time. psutil's figure rests on the boot time in whole seconds, which is too coarse here."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    since_boot = int(fields[_START_TIME_FIELD]) / os.sysconf("SC_CLK_TCK")
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot
