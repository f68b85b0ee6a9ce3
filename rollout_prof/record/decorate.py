"""Runs a function of any kind inside a context manager."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from rollout_prof.record import tracing


def timed_function(
    function: Callable[..., Any], scope: AbstractContextManager[None]
) -> Callable[..., Any]:
    """A generator is timed only while it runs, not while its consumer does."""
    import inspect  # too slow for `import rollout_prof`

    def plain(*args: Any, **kwargs: Any) -> Any:
        if tracing.being_traced():
            return function(*args, **kwargs)
        with scope:
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with scope:
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        inner = function(*args, **kwargs)
        resume, value = inner.send, None
        while True:
            try:
                with scope:
                    item = resume(value)
            except StopIteration as end:
                return end.value
            try:
                resume, value = inner.send, (yield item)
            except BaseException as error:
                resume, value = inner.throw, error

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        inner = function(*args, **kwargs)
        resume, value = inner.asend, None
        while True:
            try:
                with scope:
                    item = await resume(value)
            except StopAsyncIteration:
                return
            try:
                resume, value = inner.asend, (yield item)
            except BaseException as error:
                resume, value = inner.athrow, error

    wrapper: Callable[..., Any] = plain
    if inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    return functools.wraps(function)(wrapper)
