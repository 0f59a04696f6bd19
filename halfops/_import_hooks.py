"""Running code when another module is imported, without importing it or depending on the order."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Takes the module and a function that executes it, and must call that function.
Hook = Callable[[ModuleType, Callable[[], None]], None]

_hooks: dict[str, Hook] = {}
_called: set[str] = set()
_this_thread = threading.local()


def around_import(name: str, hook: Hook) -> None:
    """Call `hook` now if the module has been imported, and each time that it runs from now on."""
    if name in _hooks:
        return
    _hooks[name] = hook
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if (module := _wait_for(name)) is not None and name not in _called:
        hook(module, lambda: None)


def _wait_for(name: str) -> ModuleType | None:
    """The module, once any thread that is importing it has finished. This never loads it.

    A thread may be past the finders and not yet in sys.modules. Only an import waits for it, so
    this begins one, which _Finder refuses if it comes to that.
    """
    package = name.rpartition(".")[0]
    if package and package not in sys.modules:
        return None
    _this_thread.refused = name
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return None
    finally:
        _this_thread.refused = None


class _Finder:
    """Finds nothing by itself. It wraps the loader that the other finders give."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _hooks:
            return None
        if name == getattr(_this_thread, "refused", None):
            raise ModuleNotFoundError(name)
        # Only the later ones: an earlier one may be a wrapper too, which has just asked this one.
        for finder in sys.meta_path[sys.meta_path.index(_Finder) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """The module's own loader, but for the hook. It takes itself out before the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        _hooks[self._spec.name](module, lambda: self._loader.exec_module(module))
        _called.add(self._spec.name)
