"""bfloat16 for NumPy, with reductions and optimizer steps on vector units, threads and CUDA."""

import importlib as _importlib
import typing as _typing

from halfops import _dtype, _runtime
from halfops._core import bfloat16
from halfops._runtime import get_num_threads, set_num_threads
from halfops._tabulate import tabulate

__version__ = "0.1.0"

__all__ = [
    "bfloat16",
    "get_num_threads",
    "set_num_threads",
    "tabulate",
]

_dtype.register()
_runtime.apply_environment()

# Submodules that few programs need load on first use. A type checker must not see the hook, or it
# would accept any name.
if _typing.TYPE_CHECKING:
    from halfops import special as special
else:

    def __getattr__(name: str) -> object:
        if name in ("special",):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
