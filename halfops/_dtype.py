"""What NumPy, np.ma and ml_dtypes must be told about bfloat16."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from halfops import _core
from halfops._core import bfloat16
from halfops._import_hooks import around_import

_DTYPE = np.dtype(bfloat16)
_DLPACK_CODE = (4, 16)


class _Swapped:
    """Stands for the other byte order in np.sctypeDict, whose readers expect classes."""

    dtype = _DTYPE.newbyteorder()


def register() -> None:
    # The names in .npy headers and in __array_interface__.
    names: dict[str, type] = np.sctypeDict
    names["halfops.bfloat16"] = names["<E2" if np.little_endian else ">E2"] = bfloat16
    names[_Swapped.dtype.str] = _Swapped
    # np.vectorize goes by the character. JAX breaks if the bare name is taken from ml_dtypes.
    names.setdefault(_DTYPE.char, bfloat16)
    names.setdefault("bfloat16", bfloat16)

    if register_dlpack := getattr(np.dtypes, "register_dlpack_dtype", None):
        # If another package was first, np.from_dlpack gives its type. Ours is still exported.
        with contextlib.suppress(ValueError):
            register_dlpack(_DLPACK_CODE, _DTYPE)

    around_import("numpy.ma.core", _add_fill_values)
    around_import("ml_dtypes", _add_casts)


def _add_fill_values(masked: ModuleType, execute: Callable[[], None]) -> None:
    """Without these, np.ma fills with the text "?", and has no min or max."""
    execute()
    getattr(masked, "default_filler", {}).setdefault(_DTYPE.kind, 1e20)
    getattr(masked, "min_filler", {})[bfloat16] = np.inf
    getattr(masked, "max_filler", {})[bfloat16] = -np.inf


def _add_casts(ml_dtypes: ModuleType, execute: Callable[[], None]) -> None:
    """This cannot wait for a first use: NumPy remembers for good that a cast was missing."""
    with _sharing_dlpack_code():
        execute()
    if hasattr(ml_dtypes, "bfloat16"):
        _core.add_peer_casts(np.dtype(ml_dtypes.bfloat16))


@contextlib.contextmanager
def _sharing_dlpack_code() -> Iterator[None]:
    """Let ml_dtypes load. It would fail on NumPy's ValueError for a DLPack code that is taken."""
    original = getattr(np.dtypes, "register_dlpack_dtype", None)
    if original is None:
        yield
        return

    def register_dlpack_dtype(key: tuple[int, int], dtype: np.dtype[Any], /) -> None:
        try:
            original(key, dtype)
        except ValueError:
            if tuple(key) != _DLPACK_CODE:
                raise

    vars(np.dtypes)["register_dlpack_dtype"] = register_dlpack_dtype
    try:
        yield
    finally:
        vars(np.dtypes)["register_dlpack_dtype"] = original
