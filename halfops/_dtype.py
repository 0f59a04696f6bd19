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
_peers: set[type] = set()


def register() -> None:
    # The names in .npy headers and in __array_interface__.
    names: dict[str, Any] = np.sctypeDict
    names["halfops.bfloat16"] = names["<E2" if np.little_endian else ">E2"] = bfloat16
    names[_DTYPE.newbyteorder().str] = _name_for_swapped(vars(_core)["SwappedBFloat16"])
    # np.vectorize goes by the character. JAX breaks if the bare name is taken from ml_dtypes.
    names.setdefault(_DTYPE.char, bfloat16)
    names.setdefault("bfloat16", bfloat16)

    around_import("numpy.ma.core", _add_fill_values)
    around_import("ml_dtypes", _load_beside)

    # Only now, or an import of ml_dtypes that another thread had begun would find the code taken.
    if register_dlpack := getattr(np.dtypes, "register_dlpack_dtype", None):
        # If another package was first, np.from_dlpack gives its type. Ours is still exported.
        with contextlib.suppress(ValueError):
            register_dlpack(_DLPACK_CODE, _DTYPE)


def _name_for_swapped(scalar_type: type) -> object:
    """The scalar type, if this NumPy makes the byte-swapped dtype of it. Or else that dtype."""
    with contextlib.suppress(TypeError):
        if np.dtype(scalar_type) == _DTYPE.newbyteorder():
            return scalar_type
    return _DTYPE.newbyteorder()


def _add_fill_values(masked: ModuleType, execute: Callable[[], None]) -> None:
    """Without these, np.ma fills with the text "?", and has no min or max."""
    execute()
    getattr(masked, "default_filler", {}).setdefault(_DTYPE.kind, 1e20)
    getattr(masked, "min_filler", {})[bfloat16] = np.inf
    getattr(masked, "max_filler", {})[bfloat16] = -np.inf


def _load_beside(ml_dtypes: ModuleType, execute: Callable[[], None]) -> None:
    """The casts cannot wait for a first use: NumPy remembers for good that one was missing."""
    with _sharing_dlpack_code():
        execute()
    theirs = getattr(ml_dtypes, "bfloat16", None)
    if theirs is None or theirs in _peers:
        return
    _peers.add(theirs)
    try:
        _add_casts(np.dtype(theirs))
    except Exception as error:
        # A warning could be an error, and nothing of ours may fail the import of ml_dtypes.
        import logging

        logging.getLogger("halfops").warning(
            "halfops could not add casts to and from ml_dtypes.bfloat16 (%s); convert with "
            "halfops.asarray(x) and x.view(ml_dtypes.bfloat16)",
            error,
        )


def _add_casts(theirs: np.dtype[Any]) -> None:
    """Only NumPy's legacy interface can do this, so the outcome is checked."""
    _core.add_peer_casts(theirs)
    if not (np.can_cast(theirs, _DTYPE) and np.can_cast(_DTYPE, theirs)):
        raise TypeError("NumPy did not take them")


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
