"""Puts a function of ours in front of operators, inside torch's dispatcher.

Every route to a collective passes there: Python, DDP's reducer, DTensor and compiled code.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# Takes a function that goes on with the call, and the call's arguments.
Handler = Callable[[Callable[[], Any], tuple[Any, ...]], Any]

# For the process, not the profile: torch takes one such kernel for each operator.
_handlers: dict[Any, Handler] = {}
_libraries: dict[Any, Any] = {}


def intercept(torch: Any, operator: Any, handler: Handler) -> None:
    if operator not in _libraries:
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            def proceed() -> Any:
                return operator.redispatch(keys & below, *args, **kwargs)

            current = _handlers.get(operator)
            return current(proceed, args) if current else proceed()

        library = torch.library.Library(operator.namespace, "IMPL")
        library.impl(operator, torch.compiler.disable(kernel), "BackendSelect", with_keyset=True)
        _libraries[operator] = library
    _handlers[operator] = handler


def release(*, unregister: bool) -> None:
    """Unregistering a kernel that another thread is about to enter would crash the process."""
    _handlers.clear()
    while unregister and _libraries:
        _libraries.popitem()[1]._destroy()
