"""Puts a model into Ollama's models folder, and then becomes the Ollama server.

    python -m fleet.launcher.presets.ollama_setup MODEL SERVED_NAME SETUP_PORT ollama serve

Only a running server can pull or import a model. That is done by a temporary server on another port, because the real
one passes its health check, and so gets requests, as soon as it listens.
"""

import contextlib
import fcntl
import hashlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path


class _Client:
    """Runs `ollama` commands against the temporary server."""

    def __init__(self, program: list[str], port: int) -> None:
        self._program = program
        self._port = port
        self._env = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{port}"}

    @contextlib.contextmanager
    def server(self) -> Iterator[None]:
        """The supervisor's `start_timeout` is the deadline of this wait, and of every command."""
        with subprocess.Popen([*self._program, "serve"], env=self._env) as server:
            try:
                while not self._is_listening():
                    if server.poll() is not None:
                        sys.exit(f"`ollama serve` exited with code {server.returncode}")
                    time.sleep(0.05)
                yield
            finally:
                server.terminate()

    def has(self, name: str) -> bool:
        return subprocess.run([*self._program, "show", name], env=self._env, capture_output=True).returncode == 0

    def run(self, *arguments: str) -> None:
        print("ollama", *arguments, flush=True)
        # The output is a progress bar, drawn ten times a second. Only the error at its end is worth logging.
        result = subprocess.run([*self._program, *arguments], env=self._env, capture_output=True)
        if result.returncode:
            cause = result.stderr.decode(errors="replace").rpartition("Error: ")[2].strip()
            sys.exit(f"`ollama {' '.join(arguments)}` failed: {cause[-1000:]}")

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0


@contextlib.contextmanager
def _models_folder_locked() -> Iterator[None]:
    """Makes instances take turns, because two servers that download one model write to the same files."""
    folder = Path(os.environ.get("OLLAMA_MODELS") or Path.home() / ".ollama/models")
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _import(client: _Client, path: Path) -> str:
    """Imports a GGUF file, a safetensors folder or a Modelfile, once for each version of it. Returns its name."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    version = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    name = f"fleet-import:{hashlib.sha256(repr(version).encode()).hexdigest()[:16]}"
    if client.has(name):
        return name
    if "modelfile" in path.name.lower():
        client.run("create", name, "--file", str(path))
        return name
    with tempfile.NamedTemporaryFile("w", prefix="Modelfile.") as modelfile:
        print(f'FROM """{path}"""', file=modelfile, flush=True)
        client.run("create", name, "--file", modelfile.name)
    return name


def main(model: str, served_name: str, setup_port: str, *command: str) -> None:
    client = _Client(list(command[:-1]), int(setup_port))
    try:
        with _models_folder_locked(), client.server():
            if os.path.isabs(model):
                model = _import(client, Path(model))
            elif not client.has(model):
                client.run("pull", model)
            if served_name != model:
                client.run("cp", model, served_name)
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot set Ollama up: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
