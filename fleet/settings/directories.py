"""Where a fleet keeps its files when the settings do not say."""

import os
from pathlib import Path


def _from_environment(name: str) -> Path | None:
    """systemd separates several directories with colons."""
    value = os.environ.get(name, "").partition(":")[0]
    return Path(value) if value.startswith("/") else None


def run_roots() -> list[Path]:
    """The parents of default run directories. A new fleet takes the first; other commands search them all."""
    roots = []
    if unit := _from_environment("RUNTIME_DIRECTORY"):
        roots.append(unit)
    session = _from_environment("XDG_RUNTIME_DIR")
    if session and session.is_dir() and session.stat().st_uid == os.getuid():
        roots.append(session / "fleet")
    return [*roots, Path(f"/tmp/fleet-{os.getuid()}"), *sorted(Path("/run").glob("fleet*/"))]


def default_run_dir(port: int) -> Path:
    return run_roots()[0] / str(port)


def default_state_dir(port: int) -> Path:
    home = _from_environment("XDG_STATE_HOME") or Path(os.path.expanduser("~/.local/state"))
    return _from_environment("STATE_DIRECTORY") or home / "fleet" / str(port)
