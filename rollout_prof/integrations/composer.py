"""Composer's automatic microbatching.

Its hooks are never wrapped, so they come and go as Composer pleases. Each makes two all-reduces,
and `oom_sync` runs from the first to the end of the second.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from rollout_prof.integrations.kit import Kit, Table
from rollout_prof.integrations.phases import OOM_RETRY, OOM_SYNC
from rollout_prof.record.patching import Around, Target
from rollout_prof.record.tree import Node
from rollout_prof.store.format import OVERLAY

SYNC_HOOKS = frozenset({"sync_hook", "unshard_with_sync"})


def targets(kit: Kit) -> Table:
    books, timeline = kit.session.books, kit.session.timeline
    attempts: list[Callable[[Node], None]] = []
    latest: dict[str, Any] = {}

    def note(event: str, size: float | None = None) -> None:
        # An inferred step has ended with its update by the time that the hooks are removed.
        window = latest["step"] if attempts else books.steps.window
        books.outbox.add_record(
            "microbatching", {"window": window.index, "event": event, "size": size}
        )

    def all_reduce(tensor: Any, reduce_operation: str = "SUM", *args: Any, **kwargs: Any) -> Around:
        if _composer_caller() not in SYNC_HOOKS:
            return
        if reduce_operation == "MAX":
            OOM_SYNC.__enter__()
        try:
            yield
        except GeneratorExit:
            reduce_operation = "MIN"  # it raised, so no second call will come
        if reduce_operation == "MIN":
            OOM_SYNC.__exit__(None, None, None)

    def train_batch(trainer: Any, *args: Any, **kwargs: Any) -> Around:
        if not trainer.state.auto_microbatching:
            return
        books.steps.before("forward", timeline.current())
        attempts[:], latest["step"] = [books.beside.begin_overlay()], books.steps.window
        if (size := trainer.state.device_train_microbatch_size) != latest.get("size"):
            latest["size"] = size
            note("size", size)
        try:
            yield
        finally:
            attempts.clear()

    def retry(state: Any) -> Around:
        yield
        latest["size"] = state.device_train_microbatch_size
        note("retry", latest["size"])
        if attempts and (node := books.tree.child(timeline.current(), OOM_RETRY, OVERLAY)):
            attempts[0](node)
            attempts[0] = books.beside.begin_overlay()

    def hooks_change(auto_microbatch_size_found: bool = False) -> None:
        if "step" in latest:  # else the trainer is only being built
            note("hooks_removed" if auto_microbatch_size_found else "hooks_added")

    return {
        "composer.utils.dist": [Target("all_reduce", all_reduce)],
        "composer.trainer.trainer": [
            Target("Trainer._train_batch", train_batch),
            Target("_adjust_device_train_microbatch_size", retry),
            Target("patch_unshard_for_automicrobatching", hooks_change),
        ],
    }


def _composer_caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("rollout_prof."):
        frame = frame.f_back
    return frame.f_code.co_name if frame else ""
