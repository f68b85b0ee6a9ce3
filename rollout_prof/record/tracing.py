"""Whether torch.compile is tracing the caller. We then stand aside, and add no graph break."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

being_traced: Callable[[], bool] = bool  # always False, until torch is imported


def notice_compiler(compiler: ModuleType) -> None:
    global being_traced
    being_traced = getattr(compiler, "is_dynamo_compiling", being_traced)
