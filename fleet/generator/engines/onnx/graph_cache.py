"""Converted models on disk. One process converts under a lock, and publishes the result by an atomic rename."""

import fcntl
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from xxhash import xxh3_128_hexdigest

from fleet.generator.engines.onnx.architecture import Architecture
from fleet.generator.engines.onnx.checkpoint import Checkpoint
from fleet.generator.errors import ModelError
from fleet.generator.fetch import cache_directory, weight_files
from ipc.settings.generator import Precision

# Raise this version with any change to what `graph` writes.
FORMAT_VERSION = 3
_GRAPH_FILE = "model.onnx"
_REPORT_SECONDS = 1.0


def cached_graph(directory: Path, model: Architecture, precision: Precision, progress: Callable[[str], None]) -> Path:
    checkpoint = Checkpoint(directory)
    files = [(file.stat().st_size, file.stat().st_mtime_ns) for file in weight_files(directory)]
    home = cache_directory() / "onnx" / f"{_digest(os.fsencode(directory.resolve()))}-{precision}"
    folder = home / _digest((FORMAT_VERSION, model, files))
    try:
        if not _is_complete(folder):
            home.mkdir(parents=True, exist_ok=True)
            with (home / "lock").open("w") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    progress("waiting for another generator to convert the model")
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_complete(folder):
                    _convert(folder, model, checkpoint, precision, progress)
    except OSError as error:
        raise ModelError(
            f"cannot convert the model into {home}: {error.strerror}; XDG_CACHE_HOME chooses another place"
        ) from None
    return folder / _GRAPH_FILE


def _digest(value: object) -> str:
    return xxh3_128_hexdigest(msgspec.msgpack.encode(value))[:16]


def _sizes(folder: Path) -> bytes:
    return msgspec.json.encode({file.name: file.stat().st_size for file in sorted(folder.glob("*.*"))})


def _is_complete(folder: Path) -> bool:
    """Whether every file has its recorded size. A cache cleaner may have deleted some of them."""
    try:
        return (folder / "sizes").read_bytes() == _sizes(folder)
    except FileNotFoundError:
        return False


def _convert(
    folder: Path, model: Architecture, checkpoint: Checkpoint, precision: Precision, progress: Callable[[str], None]
) -> None:
    from fleet.generator.engines.onnx.graph import write_graph  # Importing onnx is slow, and most starts need none.

    report_at = 0.0

    def on_layer(layer: int) -> None:
        nonlocal report_at
        if time.monotonic() >= report_at:
            report_at = time.monotonic() + _REPORT_SECONDS
            progress(f"converting the model to {precision} ONNX, layer {layer + 1} of {model.num_hidden_layers}")

    # Delete the other folders here. They come from older weights of this model, or from a killed conversion.
    for stale in folder.parent.iterdir():
        if stale.is_dir():
            shutil.rmtree(stale)
    partial = folder.with_name("partial")
    partial.mkdir()
    try:
        write_graph(partial / _GRAPH_FILE, model, checkpoint, precision, on_layer)
        (partial / "sizes").write_bytes(_sizes(partial))
        for file in partial.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
