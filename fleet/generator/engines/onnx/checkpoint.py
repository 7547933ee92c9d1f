"""Reads safetensors one tensor at a time. The format's own library has no bfloat16 for numpy."""

import math
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fleet.generator.errors import ModelError
from fleet.generator.fetch import weight_files

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_HEADER_BYTES = 100 * 2**20


class _Tensor(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class Checkpoint:
    """The tensors in a model's safetensors files, by name."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._tensors: dict[str, tuple[Path, int, _Tensor]] = {}
        for path in weight_files(directory):
            try:
                self._index(path)
            except (OSError, ValueError, msgspec.DecodeError) as error:
                raise ModelError(f"cannot read the safetensors file {path}: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, *shape: int) -> NDArray[np.float32]:
        if name not in self._tensors:
            raise ModelError(f"the weights in {self._directory} have no tensor {name}")
        path, offset, tensor = self._tensors[name]
        if tensor.shape != shape:
            raise ModelError(f"{name} in {path} has the shape {tensor.shape}, where config.json implies {shape}")
        if tensor.dtype not in _DTYPES:
            raise ModelError(f"{name} in {path} is {tensor.dtype}; the onnx engine reads {', '.join(_DTYPES)}")
        values = np.fromfile(path, _DTYPES[tensor.dtype], math.prod(shape), offset=offset).reshape(shape)
        if tensor.dtype == "BF16":  # the upper half of a float32
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)

    def _index(self, path: Path) -> None:
        size = path.stat().st_size
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > min(size, _MAX_HEADER_BYTES):
                raise ValueError("it has no valid header; it may be a Git LFS pointer")
            header = msgspec.json.decode(file.read(header_bytes), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        for name, entry in header.items():
            tensor = msgspec.json.decode(entry, type=_Tensor)
            start, end = (8 + header_bytes + offset for offset in tensor.data_offsets)
            if end > size:
                raise ValueError("it is cut short")
            self._tensors[name] = path, start, tensor
