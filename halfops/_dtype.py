"""The names by which NumPy finds bfloat16, and living beside ml_dtypes' bfloat16."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from halfops import _core
from halfops._core import bfloat16

_DLPACK_BFLOAT16 = (4, 16)


class _Swapped:
    """Stands for the other byte order in np.sctypeDict, whose readers expect classes."""

    dtype = np.dtype(bfloat16).newbyteorder()


def register() -> None:
    """Tell NumPy the dtype's names and DLPack code, and its casts to and from ml_dtypes' type."""
    # The names in .npy headers and in __array_interface__.
    names: dict[str, type] = np.sctypeDict  # type: ignore[assignment]
    names["halfops.bfloat16"] = names["<E2" if np.little_endian else ">E2"] = bfloat16
    names[_Swapped.dtype.str] = _Swapped
    # JAX breaks if the bare name is taken from ml_dtypes.
    names.setdefault("bfloat16", bfloat16)

    if register_dlpack := getattr(np.dtypes, "register_dlpack_dtype", None):
        # If another package was first, np.from_dlpack gives its type. Ours is still exported.
        with contextlib.suppress(ValueError):
            register_dlpack(_DLPACK_BFLOAT16, np.dtype(bfloat16))

    if not _add_casts(sys.modules.get("ml_dtypes")):
        sys.meta_path.insert(0, _MlDtypesFinder())


def _add_casts(ml_dtypes: ModuleType | None) -> bool:
    theirs = getattr(ml_dtypes, "bfloat16", None)
    return theirs is not None and _core.add_peer_casts(np.dtype(theirs))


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
            if tuple(key) != _DLPACK_BFLOAT16:
                raise

    vars(np.dtypes)["register_dlpack_dtype"] = register_dlpack_dtype
    try:
        yield
    finally:
        vars(np.dtypes)["register_dlpack_dtype"] = original


class _MlDtypesFinder:
    """Waits for ml_dtypes to be imported: NumPy remembers for good that a cast was missing."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "ml_dtypes" or name in sys.modules:
            return None
        for finder in sys.meta_path:
            find = getattr(finder, "find_spec", None)
            if finder is not self and find and (spec := find(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _MlDtypesLoader(spec)
                return spec  # type: ignore[no-any-return]
        return None


class _MlDtypesLoader:
    """The module's own loader, followed by the registration of the casts."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        with _sharing_dlpack_code():
            self._loader.exec_module(module)
        _add_casts(module)
        # A new list, since another thread may be walking the old one.
        sys.meta_path = [each for each in sys.meta_path if not isinstance(each, _MlDtypesFinder)]
