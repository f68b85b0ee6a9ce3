"""Calls back when the job imports a module, so that we never import a framework ourselves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    def __init__(self, names: Sequence[str], on_import: Callable[[ModuleType], None]) -> None:
        self._on_import = on_import
        self._names = names
        self._waiting: set[str] = set()

    def start(self) -> None:
        self._waiting = {name for name in self._names if sys.modules.get(name) is None}
        sys.meta_path.insert(0, self)
        for name in [name for name in self._names if name not in self._waiting]:
            self._on_import(sys.modules[name])

    def stop(self) -> None:
        self._waiting = set()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        finders = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self, module: ModuleType) -> None:
        if module.__name__ in self._waiting:
            self._waiting.discard(module.__name__)
            self._on_import(module)


class _NotifyingLoader:
    def __init__(self, loader: Any, notify: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._notify = notify

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._notify(module)
