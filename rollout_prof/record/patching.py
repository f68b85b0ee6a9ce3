"""The one mechanism that wraps libraries' functions, and puts them back."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Generator
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

from rollout_prof.record import tracing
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
    everywhere: bool = False  # also in every module that has imported it by name
    eager: bool = False  # keep torch.compile out of it, where it could not trace it anyway


class Patcher:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._active = True
        self._patches: dict[tuple[Any, str], tuple[Any, Any]] = {}
        self._wrappers: dict[Any, Any] = {}  # by original function
        self._originals: dict[Any, Any] = {}  # by wrapper; several may wrap one function
        self._imported_names: set[str] = set()
        self._clean_ups: list[Callable[[], object]] = []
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
            previous = vars(owner).get(name, _INHERITED)
            is_descriptor = isinstance(found, staticmethod | classmethod)
            original = getattr(found, "__func__", found)  # a C++ method is wrapped too
            inherited = previous is _INHERITED and not is_descriptor
            called = _next_in_line(owner, name) if inherited else original
            wrapper = functools.wraps(original)(self._wrap(called, target, what))
            if target.eager:
                wrapper = sys.modules["torch"].compiler.disable(wrapper)
            installed = type(found)(wrapper) if is_descriptor else wrapper
            self._patches[owner, name] = (previous, installed)
            self._originals[wrapper] = original
            if not inherited:
                self._wrappers[original] = wrapper
            setattr(owner, name, installed)
            if target.everywhere:
                self._imported_names.add(name)
                _replace_in_modules({name}, {original: wrapper})

    def at_removal(self, clean_up: Callable[[], object]) -> None:
        self._clean_ups.append(clean_up)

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
        _replace_in_modules(self._imported_names, self._originals)
        for clean_up in self._clean_ups:
            with self._session.faults.contained("removing patches"):
                clean_up()

    def _wrap(self, original: Any, target: Target, what: str) -> Callable[..., Any]:
        action: Any = target.action
        timeline, faults, doing = self._session.timeline, self._session.faults, f"timing {what}"
        pick = (lambda *args, **kwargs: action) if isinstance(action, Phase) else action

        def timed(*args: Any, **kwargs: Any) -> Any:
            phase = None
            if not tracing.being_traced() and self._active:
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
            if tracing.being_traced() or not self._active:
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


def _next_in_line(owner: Any, name: str) -> Callable[..., Any]:
    """What the call would reach without us, which depends on the instance's own class."""

    def next_in_line(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, self), name)(*args, **kwargs)

    return next_in_line


def _replace_in_modules(names: set[str], replacements: dict[Any, Any]) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            attributes = object.__getattribute__(module, "__dict__")  # wakes no lazy module
            for name in names & attributes.keys():
                if type(attributes[name]) is FunctionType:
                    attributes[name] = replacements.get(attributes[name], attributes[name])


def _rebind(holder: Any, replacements: dict[Any, Any]) -> None:
    attributes = vars(holder)
    for name, value in list(attributes.items()):
        while type(value) is MethodType and value.__func__ in replacements:
            value = attributes[name] = MethodType(replacements[value.__func__], value.__self__)
