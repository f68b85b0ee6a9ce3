"""Makes a phase's attributes safe to store."""

from __future__ import annotations

import itertools
import math
import os
from numbers import Integral, Real
from typing import Any

from rollout_prof.record.phase import MAX_TEXT

MAX_ITEMS = 32
MAX_DEPTH = 3


def storable(value: Any, depth: int = 0) -> Any:
    """Plain data stays. Anything else becomes its type's name: printing a tensor synchronises."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return str(value)[:MAX_TEXT]
    if isinstance(value, Integral):
        return int(value) if int(value).bit_length() < 64 else "<huge int>"
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, dict) and depth < MAX_DEPTH:
        items = itertools.islice(value.items(), MAX_ITEMS)
        return {str(storable(key, MAX_DEPTH)): storable(item, depth + 1) for key, item in items}
    if isinstance(value, list | tuple) and depth < MAX_DEPTH:
        return [storable(item, depth + 1) for item in value[:MAX_ITEMS]]
    return f"<{type(value).__name__}>"
