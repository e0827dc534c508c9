"""Runs code once one of torch's modules is imported, without importing it.

The compiler and the FLOP counter take seconds to load, and most programs never use them.
"""

import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]


# By module, what to call once it is imported.
_waiting: dict[str, list[Callback]] = {}


def _call(callback: Callback, module: ModuleType) -> None:
    try:
        callback(module)
    except AttributeError as error:  # A later torch must still import.
        warnings.warn(f"fastrnn cannot extend this version of torch: {error}", stacklevel=1)


class _Watcher:
    """A finder that lets the others find the module, and adds a step to its loader."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (finder.find_spec(name, *where) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, found), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            for callback in _waiting.pop(module.__name__, ()):
                _call(callback, module)

        spec.loader.exec_module = execute_and_call
        return spec


sys.meta_path.insert(0, _Watcher())


def when_imported(name: str) -> Callable[[Callback], None]:
    """Decorates a function to call with the module `name`: now, or when it is first imported."""

    def register(callback: Callback) -> None:
        if name in sys.modules:
            _call(callback, sys.modules[name])
        else:
            _waiting.setdefault(name, []).append(callback)

    return register
