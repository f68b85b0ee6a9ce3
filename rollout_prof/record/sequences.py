"""Records the lengths of what a rollout produced. Never the tokens themselves."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from rollout_prof.record.session import Session


def record_sequences(
    session: Session, prompt_lengths: Any, response_lengths: Any, **facts: Any
) -> None:
    """Lengths may be tensors on a device; they are read once it has filled them."""
    window = session.books.steps.window
    note = {"window": window.index, "rollout_start": session.timeline.latest_rollout.get(), **facts}
    lengths: dict[str, list[int]] = {}

    def arrived(name: str) -> Callable[[Any], None]:
        def keep(values: Any) -> None:
            with session.faults.contained("counting tokens"):
                lengths[name] = [_length(value) for value in values]
                if len(lengths) == 2:
                    finish(lengths["prompts"], lengths["responses"])

        return keep

    def finish(prompts: list[int], responses: list[int]) -> None:
        if len(prompts) != len(responses):
            raise ValueError(f"{len(prompts)} prompt lengths, {len(responses)} response lengths")
        session.books.outbox.add_record("sequences", {**note, **lengths})
        if facts.get("apart"):
            return
        counts = {"prompt": sum(prompts), "generated": sum(responses)}
        if width := facts.get("response_width"):
            counts["padding"] = width * len(responses) - sum(responses)
        for name, count in counts.items():
            window.tokens[name] = window.tokens.get(name, 0) + count

    with session.faults.contained("counting tokens"), session.timeline.exclusive():
        _read(session, prompt_lengths, arrived("prompts"))
        _read(session, response_lengths, arrived("responses"))


def _read(session: Session, values: Any, deliver: Callable[[Any], None]) -> None:
    torch = sys.modules.get("torch")
    if torch and not torch.is_tensor(values):
        values = list(values)
        if values and all(torch.is_tensor(value) for value in values):
            values = torch.stack(values)  # one by one, each would synchronise
    if torch and torch.is_tensor(values):
        session.books.device.read_later(values.reshape(-1), deliver)
    else:
        deliver(values)


def _length(value: Any) -> int:
    # The message leaves the value out, since it could be a prompt passed by mistake.
    if isinstance(value, str | bytes) or not 0 <= value < 1 << 40 or value != int(value):
        raise ValueError("lengths must be whole numbers, zero or more")
    return int(value)
