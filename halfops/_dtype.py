"""The names by which NumPy finds bfloat16."""

import numpy as np

from halfops._core import bfloat16


class _Swapped:
    """Stands for the other byte order in np.sctypeDict, whose readers expect classes."""

    dtype = np.dtype(bfloat16).newbyteorder()


def register_names() -> None:
    """Make np.dtype(name) work for the names in .npy headers and in __array_interface__."""
    names: dict[str, type] = np.sctypeDict  # type: ignore[assignment]
    names["halfops.bfloat16"] = names["<E2" if np.little_endian else ">E2"] = bfloat16
    names[_Swapped.dtype.str] = _Swapped
    # JAX breaks if the bare name is taken from ml_dtypes.
    names.setdefault("bfloat16", bfloat16)
