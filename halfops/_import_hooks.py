"""Running code when another module is imported, without importing it or depending on the order."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Takes the module and a function that executes it, and must call that function.
Hook = Callable[[ModuleType, Callable[[], None]], None]

_waiting: dict[str, Hook] = {}


def around_import(name: str, hook: Hook) -> None:
    """Call `hook` once: now if the module has been imported, or else when it is."""
    if (module := sys.modules.get(name)) is not None:
        hook(module, lambda: None)
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _waiting[name] = hook


class _Finder:
    """Finds nothing by itself. It wraps the loader that the other finders give."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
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
        hook = _waiting.get(self._spec.name, lambda _, execute: execute())
        hook(module, lambda: self._loader.exec_module(module))
        _waiting.pop(self._spec.name, None)
