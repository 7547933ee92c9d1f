"""8-bit weights and activations with one scale for each row, which is what the CPU's fast integer product takes.

A few of a token's activations are often far larger than the rest, which one scale would then round away. So both
sides of a product are first rotated by the same orthogonal matrix. That leaves the product as it was, and spreads
the outliers over the whole row. The matrix is a Kronecker product of two small ones, so applying it costs little.
"""

import math

import numpy as np
from numpy.typing import NDArray

LEVELS = 127
_ROWS_AT_ONCE = 1024

Matrix = NDArray[np.float32]


def rotation_factors(size: int) -> tuple[Matrix, Matrix]:
    """Seen as a matrix `X` with as many rows as `left`, a row of this size is rotated to `(X @ right).T @ left`."""
    rows = max(divisor for divisor in range(1, math.isqrt(size) + 1) if size % divisor == 0)
    return _spreading_matrix(rows), _spreading_matrix(size // rows)


def _spreading_matrix(size: int) -> Matrix:
    """The DCT-IV, whose entries are all small. Random signs keep it from gathering a smooth input in one place."""
    centres = np.arange(size) + 0.5
    cosines = np.cos(np.pi / size * np.outer(centres, centres)) * math.sqrt(2 / size)
    signs = np.random.default_rng(size).choice([-1, 1], (size, 1))
    return np.asarray(signs * cosines, np.float32)


def quantize(weight: Matrix) -> tuple[NDArray[np.int8], Matrix]:
    """The rotated rows as integers, and the scale of each."""
    left, right = rotation_factors(weight.shape[1])
    values = np.empty(weight.shape, np.int8)
    scales = np.empty(len(weight), np.float32)
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        folded = weight[rows].reshape(-1, len(left), len(right))
        rotated = ((folded @ right).swapaxes(1, 2) @ left).reshape(len(folded), -1)
        scales[rows] = np.maximum(np.abs(rotated).max(axis=1) / LEVELS, np.finfo(np.float32).tiny)
        values[rows] = np.rint(rotated / scales[rows, None])
    return values, scales
