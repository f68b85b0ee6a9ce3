"""The one mechanism that wraps libraries' functions, and puts them back."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Generator
from dataclasses import dataclass
from types import MethodType, ModuleType
from typing import Any

from rollout_prof.record.phase import Phase
from rollout_prof.record.session import Session

# A generator that takes the call's arguments, yields once and is sent the call's result.
# What it returns, unless None, replaces that result.
Around = Generator[None, Any, Any]

_INHERITED = object()


@dataclass(frozen=True)
class Target:
    """A function to wrap, and what to do round it.

    `action` is a phase; or a function of the call's arguments that picks a phase or None; or
    a generator function that returns an `Around`.
    """

    attribute: str
    action: Phase | Callable[..., Phase | None] | Callable[..., Around]
    optional: bool = False  # some versions lack it, and nothing goes unmeasured there


class Patcher:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._active = True
        self._patches: dict[tuple[Any, str], tuple[Any, Any]] = {}
        self._wrappers: dict[Any, Any] = {}  # by original function
        self._originals: dict[Any, Any] = {}  # by wrapper; several may wrap one function
        self._holders: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self, root: ModuleType | type, target: Target) -> None:
        what = f"{root.__name__}.{target.attribute}"
        with self._session.faults.contained(f"wrapping {what}"):
            *path, name = target.attribute.split(".")
            try:
                owner = functools.reduce(getattr, path, root)
                found = inspect.getattr_static(owner, name)
            except AttributeError:
                if not target.optional:
                    message = f"this version has no {what}, so its time is not measured"
                    self._session.faults.warn(what, message)
                return
            if (owner, name) in self._patches:
                return
            is_descriptor = isinstance(found, staticmethod | classmethod)
            original = found.__func__ if is_descriptor else found
            wrapper = functools.wraps(original)(self._wrap(original, target, what))
            installed = type(found)(wrapper) if is_descriptor else wrapper
            self._patches[owner, name] = (vars(owner).get(name, _INHERITED), installed)
            self._wrappers[original], self._originals[wrapper] = wrapper, original
            setattr(owner, name, installed)

    def follow_bound_methods(self, holder: Any) -> None:
        """Cover methods that `holder` keeps bound in attributes, where a class patch misses."""
        self._holders.add(holder)
        _rebind(holder, self._wrappers)

    def remove_all(self) -> None:
        self._active = False
        for (owner, name), (previous, installed) in reversed(self._patches.items()):
            # Under someone else's later patch ours has to stay, and now only passes calls on.
            if vars(owner).get(name) is not installed:
                continue
            if previous is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)
        for holder in self._holders:
            _rebind(holder, self._originals)

    def _wrap(self, original: Any, target: Target, what: str) -> Callable[..., Any]:
        action: Any = target.action
        timeline, faults, doing = self._session.timeline, self._session.faults, f"timing {what}"
        compiler = getattr(sys.modules.get("torch"), "compiler", None)
        # While torch.compile traces us we only pass the call on, which adds no graph break.
        being_traced = getattr(compiler, "is_dynamo_compiling", bool)
        pick = (lambda *args, **kwargs: action) if isinstance(action, Phase) else action

        def timed(*args: Any, **kwargs: Any) -> Any:
            phase = None
            if not being_traced() and self._active:
                try:
                    phase = pick(*args, **kwargs)
                    if phase and timeline.already_times(phase):
                        phase = None
                except Exception as error:
                    faults.report(doing, error)
            if phase is None:
                return original(*args, **kwargs)
            with phase:
                return original(*args, **kwargs)

        def surrounded(*args: Any, **kwargs: Any) -> Any:
            if being_traced() or not self._active:
                return original(*args, **kwargs)
            around = None
            with faults.contained(doing):
                around = action(*args, **kwargs)
                next(around, None)
            if around is None:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
                try:
                    around.send(result)
                except StopIteration as end:
                    result = result if end.value is None else end.value
                except Exception as error:
                    faults.report(doing, error)
                return result
            finally:
                with faults.contained(doing):
                    around.close()

        return surrounded if inspect.isgeneratorfunction(action) else timed


def _rebind(holder: Any, replacements: dict[Any, Any]) -> None:
    attributes = vars(holder)
    for name, value in list(attributes.items()):
        while type(value) is MethodType and value.__func__ in replacements:
            value = attributes[name] = MethodType(replacements[value.__func__], value.__self__)
