"""`phase`, and the fast path of a span."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, TypeVar

from rollout_prof.record import tracing
from rollout_prof.record.decorate import timed_function

if TYPE_CHECKING:
    from rollout_prof.record.timeline import Timeline

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_CACHED_PHASES = 4096
MAX_TEXT = 200

_timeline: Timeline | None = None
_running_loop: Callable[[], object]
_cache: dict[object, Phase] = {}


def record_to(timeline: Timeline | None) -> None:
    global _timeline, _running_loop
    from asyncio import _get_running_loop as _running_loop  # too slow for `import rollout_prof`

    _timeline = timeline


class Phase:
    """A kind of span. It holds no state, so one object serves every thread and call."""

    __slots__ = (
        "attrs",
        "automatic",
        "default_label",
        "key",
        "label",
        "module",
        "name",
        "per_module",
    )

    def __init__(
        self,
        name: str,
        label: str | None = None,
        attrs: dict[str, Any] | None = None,
        *,
        automatic: bool = False,
        default_label: bool = False,
        per_module: bool = False,
        module: str | None = None,
    ) -> None:
        self.name = str(name)[:MAX_TEXT]
        self.label = None if label is None else str(label)[:MAX_TEXT]
        self.attrs = attrs
        self.automatic = automatic
        self.default_label = default_label
        self.per_module = per_module
        self.module = module
        self.key = (self.name, self.label, automatic, per_module, module)

    def __enter__(self) -> None:
        timeline = _timeline
        if timeline is None:
            return
        node = timeline.top.fast_children.get(self)
        if node is not None and get_ident() == timeline.thread and _running_loop() is None:
            # Ctrl-C lands after a call, so none stands between the two changes.
            now = perf_counter_ns()
            timeline.top = node
            node.edges.append(now)
        else:
            timeline.enter(self)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        timeline = _timeline
        if timeline is None:
            return
        node = timeline.top
        if node.fast_phase is self and not timeline.open_beside:
            now = perf_counter_ns()
            timeline.top = node.parent
            node.edges.append(now)
        else:
            timeline.exit(self)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, function: Function) -> Function:
        return timed_function(function, self)  # type: ignore[return-value]


class _Untimed:
    """Compiled code has no edges to time."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass

    def __call__(self, function: Function) -> Function:
        return function


def phase(name: str, *, label: str | None = None, **attrs: Any) -> Phase:
    """Time a block or a function. `label` tells apart phases of one name; `attrs` go to the trace.

    Outside a profile this does nothing.
    """
    if _timeline is not None and tracing.being_traced():
        return _Untimed()  # type: ignore[return-value]
    if attrs:
        return Phase(name, label, attrs)
    key = name if label is None else (name, label)
    try:
        return _cache[key]
    except (KeyError, TypeError):
        created = Phase(name, label)
    if isinstance(name, str) and isinstance(label, str | None) and len(_cache) < MAX_CACHED_PHASES:
        _cache[key] = created
    return created
