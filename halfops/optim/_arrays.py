"""The arrays of one parameter's state, for `halfops.optim`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfops import _core
from halfops._exchange import asarray
from halfops.optim import _blocks
from halfops.optim._algorithms import Algorithm, State

_DTYPES: dict[str, Any] = {"bfloat16": _core.bfloat16, "float32": np.float32, "int16": np.int16}


def beside(
    algorithm: Algorithm,
    param: object,
    shape: tuple[int, ...],
    device: str | None,
    dtypes: dict[str, str],
    values: Mapping[str, Any],
) -> State:
    """Return new arrays where the parameter is. Each value is a number, or a stored array."""

    def new(dtype: str) -> NDArray[Any]:
        if dtype == "int8":
            return np.zeros(_blocks.shape_for(shape), np.int8)
        # On the host, with the parameter's order of axes in memory.
        like = np.broadcast_to(0, shape) if device else asarray(param)
        return np.empty_like(like, _DTYPES[dtype], "C" if device else "K")

    dtypes = dtypes if _blocks.suits(shape) else _blocks.without_blocks(dtypes)
    arrays = {name: new(dtype) for name, dtype in dtypes.items()}
    recoded = [
        name
        for name in arrays
        if _blocks.in_blocks(arrays[name]) != _blocks.in_blocks(values[name])
    ]
    for name in arrays.keys() - recoded:
        arrays[name][...] = values[name]
    # Blocks of zero bytes stand for zeros.
    if any(np.ndim(values[name]) or values[name] for name in recoded):
        sources = [_as_source(values[name], shape) for name in recoded]
        _blocks.convert(algorithm, sources, [arrays[name] for name in recoded])
    return {name: _core.to_device(x, device) if device else x for name, x in arrays.items()}


def _as_source(value: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    if _blocks.in_blocks(value):
        return np.ascontiguousarray(value)
    array = np.asarray(value)
    return np.broadcast_to(array if array.itemsize <= 4 else array.astype(np.float32), shape)
