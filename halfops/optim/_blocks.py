"""The 8-bit state, for both modules: which parameters get it, and its shape.

docs/int8-state.md defines it. A distributed checkpoint is read into the arrays of a new optimizer,
so which parameters get it must not change between releases.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from halfops import _core
from halfops.optim._algorithms import Algorithm
from halfops.optim._options import dtype_name

# HO_STATE_BLOCK and HO_STATE_BLOCK_BYTES.
_ELEMENTS, _BYTES = 32, 34
_LEAST_SIZE = 4096


def suits(shape: Sequence[int]) -> bool:
    """Small parameters would save little, and so would rows that are mostly padding."""
    size = math.prod(shape)
    return size >= _LEAST_SIZE and (len(shape) == 1 or size >= shape[0] * _ELEMENTS // 2)


def shape_for(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of the int8 array that holds a moment of such a parameter."""
    rows, row = (shape[:1], shape[1:]) if len(shape) > 1 else ((), shape)
    return (*rows, -(-math.prod(row) // _ELEMENTS), _BYTES)


def in_blocks(array: Any) -> bool:
    return dtype_name(getattr(array, "dtype", None)) == "int8"


def stored_shape(array: Any, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape that an array of this dtype has in the state of such a parameter."""
    return shape_for(shape) if in_blocks(array) else tuple(shape)


def without_blocks(dtypes: dict[str, str]) -> dict[str, str]:
    """Return the dtypes of a state whose parameter blocks do not suit."""
    return {name: "float32" if dtype == "int8" else dtype for name, dtype in dtypes.items()}


def moments_among(names: Iterable[str]) -> list[str]:
    return [name for name in names if name != "remainder"]


def convert(algorithm: Algorithm, sources: Sequence[Any], targets: Sequence[Any]) -> None:
    """Fill blocks from plain moments, or those from blocks. Each lists them in the rule's order."""
    encode = in_blocks(targets[0])
    plain, blocks = (sources, targets) if encode else (targets, sources)
    _core.convert_state(algorithm.rule, tuple(plain), tuple(blocks), encode, None)
