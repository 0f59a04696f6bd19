"""Tensors as the weights that they stand for, read a piece at a time.

Each is seen as a matrix whose rows lie along its last axis. Only the bytes of one piece are mapped
at a time, because the pages of a larger mapping would stay in the process's resident memory.
"""

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import halfops
from halfops.checkpoint._errors import CheckpointError, reason

Array = NDArray[Any]
Shape = tuple[int, ...]

# The most values in a piece. It is a power of two, so that a cut within a row splits no block.
PIECE = 1 << 20

BFLOAT16, FLOAT32 = np.dtype(halfops.bfloat16), np.dtype(np.float32)
WIDE: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    "F16": np.dtype(np.float16),
    "F32": FLOAT32,
    "F64": np.dtype(np.float64),
}
FLOAT8: dict[str, np.dtype[Any]] = {
    "F8_E4M3": np.dtype(halfops.float8_e4m3fn),
    "F8_E5M2": np.dtype(halfops.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(halfops.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(halfops.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(halfops.float8_e8m0fnu),
}
_INTEGERS = {
    f"{kind.upper()}{8 * n}": np.dtype(f"{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)
}
# By safetensors' names. Its F4 and F6 are packed, and have no NumPy dtype.
DTYPES = WIDE | FLOAT8 | _INTEGERS | {"BOOL": np.dtype(bool), "C64": np.dtype(np.complex64)}

# For each byte, its two e2m1 values as e4m3, which holds them exactly. The low half comes first.
_E2M1 = np.arange(16, dtype=np.uint8).view(halfops.float4_e2m1fn).astype(halfops.float8_e4m3fn)
_PAIRS = _E2M1[np.stack([np.arange(256) & 15, np.arange(256) >> 4], axis=1)].view(np.uint16).ravel()


class Piece(NamedTuple):
    rows: range
    columns: range


def matrix_shape(shape: Shape) -> tuple[int, int]:
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def _runs(whole: range, length: int) -> Iterator[range]:
    return (whole[start : start + length] for start in range(0, len(whole), length))


def pieces(shape: Shape) -> Iterator[Piece]:
    """Whole rows, or parts of one row that is too long, in the order of the file."""
    height, width = matrix_shape(shape)
    if width:
        for rows in _runs(range(height), max(PIECE // width, 1)):
            for columns in _runs(range(width), PIECE):
                yield Piece(rows, columns)


class Tensor:
    """`kind` is safetensors' name for the dtype, or that of a quantized layout."""

    path: Path
    kind: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return True

    def read(self, piece: Piece) -> Array:
        """The exact values: float8 as bfloat16, and scaled weights as float32."""
        raise NotImplementedError

    def read_as(self, piece: Piece, dtype: np.dtype[Any]) -> Array:
        x = self.read(piece)
        rounded: Array = x if x.dtype == dtype else halfops.cast(x, dtype)
        return rounded


@dataclass(slots=True)
class Stored(Tensor):
    """A tensor as a file has it, from the byte at `offset` on."""

    path: Path
    name: str
    kind: str
    shape: Shape
    offset: int

    @property
    def is_float(self) -> bool:
        return self.kind in WIDE or self.kind in FLOAT8

    def _map(self, start: int, length: int) -> Array:
        lead = start % mmap.ALLOCATIONGRANULARITY
        try:
            with open(self.path, "rb", buffering=0) as file:
                window = mmap.mmap(
                    file.fileno(), lead + length, offset=start - lead, access=mmap.ACCESS_READ
                )
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {self.path} any more: {reason(error)}") from None
        return np.frombuffer(window, np.uint8, length, lead)

    def check_dtype(self) -> None:
        if self.kind not in DTYPES:
            raise CheckpointError(
                f"{self.name} in {self.path} is packed {self.kind}, in no layout that halfops knows"
            )

    def raw(self, piece: Piece) -> Array:
        """The piece in the dtype of the file."""
        self.check_dtype()
        rows, columns = piece
        dtype, width = DTYPES[self.kind], matrix_shape(self.shape)[1]
        start = self.offset + (rows.start * width + columns.start) * dtype.itemsize
        span = self._map(start, ((len(rows) - 1) * width + len(columns)) * dtype.itemsize)
        strides = width * dtype.itemsize, dtype.itemsize
        x: Array = np.ndarray((len(rows), len(columns)), dtype, span, strides=strides)
        return x if x.flags.c_contiguous and x.flags.aligned else x.copy()

    def read(self, piece: Piece) -> Array:
        x = self.raw(piece)
        return halfops.cast(x, BFLOAT16) if self.kind in FLOAT8 else x


@dataclass(slots=True)
class Scaled(Tensor):
    """Elements of 8 bits, or of 4 in bytes, and a scale for each block of each matrix.

    `scales` has the shape (matrices, blocks down, blocks across), or one element. A scale is first
    multiplied by `factor` and divided by `divisor` in float32, as the layouts' own libraries do.
    """

    path: Path
    kind: str
    shape: Shape
    elements: Stored
    scales: Stored
    block: tuple[int, int]
    factor: float = 1.0
    divisor: float = 1.0

    def _scales_by_row(self, piece: Piece, across: int) -> Array:
        """For each row of the piece, the float32 scale of each run of `across` columns."""
        rows, columns = piece
        if self.scales.size == 1:
            down = np.zeros(len(rows), np.intp)
        else:
            matrix, row = np.divmod(np.arange(rows.start, rows.stop), self.shape[-2])
            down = matrix * self.scales.shape[-2] + row // self.block[0]
        along = np.arange(columns.start, columns.stop, across) // self.block[1]
        stored = self.scales.raw(Piece(*(range(i[0], i[-1] + 1) for i in (down, along))))
        if stored.dtype == np.uint8:
            stored = stored.view(halfops.float8_e8m0fnu)
        scales: Array = halfops.cast(stored, FLOAT32)
        with np.errstate(all="ignore"):
            scales *= np.float32(self.factor)
            scales /= np.float32(self.divisor)
        if len(scales) != len(down):
            scales = scales[down - down[0]]
        return scales if scales.shape[1] == len(along) else scales[:, along - along[0]]

    def read(self, piece: Piece) -> Array:
        return self.read_as(piece, FLOAT32)

    def read_as(self, piece: Piece, dtype: np.dtype[Any]) -> Array:
        rows, columns = piece
        if self.elements.kind == "U8":
            packed = self.elements.raw(Piece(rows, range(columns.start // 2, columns.stop // 2)))
            data = _PAIRS.take(packed, mode="clip").view(halfops.float8_e4m3fn)
        else:
            data = self.elements.raw(piece)
        # A piece that starts within a block is cut into runs that each lie in one.
        across = min(math.gcd(self.block[1], columns.start), len(columns))
        if columns.start // self.block[1] == (columns.stop - 1) // self.block[1]:
            across = len(columns)
        parts = halfops.Quantized(
            data,
            np.ascontiguousarray(self._scales_by_row(piece, across)),
            scheme="fp8_e5m2" if self.elements.kind == "F8_E5M2" else "fp8_e4m3",
            shape=data.shape,
            block=(1, across),
        )
        values: Array = halfops.dequantize(parts, dtype)
        return values


class Transposed(Tensor):
    """A stack of matrices that are stored transposed, in blocks along the stored rows."""

    def __init__(self, stored: Scaled) -> None:
        matrices, height, width = stored.shape
        self.path, self.kind, self.shape = stored.path, stored.kind, (matrices, width, height)
        self._stored = stored

    def read(self, piece: Piece) -> Array:
        _, height, width = self.shape
        block = self._stored.block[1]
        values = np.empty((len(piece.rows), len(piece.columns)), FLOAT32)
        for matrix in range(piece.rows.start // height, (piece.rows.stop - 1) // height + 1):
            start = piece.rows.start - matrix * height
            top, bottom = max(start, 0), min(start + len(piece.rows), height)
            blocks = range(top - top % block, bottom + -bottom % block)
            # Few stored rows at once, since all that lies between them is mapped, and to turn them
            # in the cache.
            for run in _runs(piece.columns, max(PIECE // height, 16)):
                rows = range(matrix * width + run.start, matrix * width + run.stop)
                part = self._stored.read(Piece(rows, blocks))
                left = run.start - piece.columns.start
                values[top - start : bottom - start, left : left + len(run)] = part.T[
                    top - blocks.start : bottom - blocks.start
                ]
        return values
