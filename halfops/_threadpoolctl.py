"""Lets threadpoolctl see and limit the thread pool. Importing it is left to the program."""

import sys
from collections.abc import Callable
from types import ModuleType

from halfops import _core
from halfops._import_hooks import around_import


def register() -> None:
    around_import("threadpoolctl", _add_controller)


def _add_controller(threadpoolctl: ModuleType, execute: Callable[[], None]) -> None:
    execute()
    if not hasattr(threadpoolctl, "register"):  # before version 3.2
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc, name-defined]
        user_api = internal_api = "halfops"
        # Other packages have a _core too.
        filename_prefixes = ("_core.",)
        check_symbols = ("ho_has_thread_pool",)

        def get_num_threads(self) -> int:
            return _core.get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            # One limit goes to every library, and BLAS and OpenMP refuse none.
            _core.set_num_threads(max(1, min(num_threads, _core.MAX_THREADS)))

        def get_version(self) -> str:
            return str(sys.modules["halfops"].__version__)

    threadpoolctl.register(Controller)
