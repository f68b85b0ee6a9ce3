"""Works out real lengths from a generator's tensors, in device operations that never wait."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any


@dataclass
class Lengths:
    prompts: Any
    responses: Any
    prompt_count: int
    prompt_width: int
    response_width: int


def response_lengths(responses: Any, end_tokens: Any, stopped: Any = None) -> Any:
    """Each row's tokens up to and including its first end token, or its first stop."""
    torch = sys.modules["torch"]
    ends = _is_any_of(responses, end_tokens)
    if stopped is not None:
        ends = ends | stopped
    before_end = (ends.cumsum(dim=1) == 0).sum(dim=1)
    return torch.clamp(before_end + 1, max=responses.shape[1])


def lengths_from_generate(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, stop_flags: Any
) -> Lengths | None:
    """From a Hugging Face style call. None where the end token or the layout is unknown."""
    torch = sys.modules["torch"]
    output = getattr(result, "sequences", result)
    if not hasattr(model, "generation_config") or not torch.is_tensor(output) or output.dim() != 2:
        return None
    given = args[0] if args else kwargs.get("inputs")
    ids = kwargs.get("input_ids") if given is None else given
    prompts = kwargs.get("inputs_embeds") if ids is None else ids
    if prompts is None:
        return None
    count, width = prompts.shape[:2]
    if getattr(model.config, "is_encoder_decoder", False):
        responses = output[:, 1:]  # after the decoder's start token
    else:
        responses = output if ids is None else output[:, width:]

    configs = [args[1] if len(args) > 1 else kwargs.get("generation_config")]
    configs.append(model.generation_config)
    end_tokens = _setting("eos_token_id", kwargs, configs)
    mask = kwargs.get("attention_mask")
    if mask is None:
        mask = _inferred_mask(prompts, _setting("pad_token_id", kwargs, configs), end_tokens)
    stopped = None
    if stop_flags and (_setting("num_beams", kwargs, configs) or 1) == 1:
        flags = torch.stack(stop_flags, dim=1)[:, : responses.shape[1]]
        stopped = flags if flags.shape == responses.shape else None
    return Lengths(
        repeat_rows(mask.ne(0).sum(dim=1), len(output)),
        response_lengths(responses, end_tokens, stopped),
        *(count, width, responses.shape[1]),
    )


def repeat_rows(values: Any, rows: int) -> Any:
    """A prompt's value, once for each of its samples."""
    return values[:, None].expand(-1, rows // len(values)).reshape(-1)


def _setting(name: str, kwargs: dict[str, Any], configs: list[Any]) -> Any:
    if name in kwargs:  # None here turns the setting off
        return kwargs[name]
    values = (getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def _inferred_mask(prompts: Any, pad_token: Any, end_tokens: Any) -> Any:
    """As `generate` does: the pad token is padding, unless it is also an end token."""
    if prompts.dim() != 2:
        return prompts.new_ones(prompts.shape[:2])
    return ~_is_any_of(prompts, pad_token) | _is_any_of(prompts, end_tokens)


def _is_any_of(ids: Any, tokens: Any) -> Any:
    # Against plain numbers, since copying a list to the device would synchronise.
    torch = sys.modules["torch"]
    if torch.is_tensor(tokens):
        tokens = tokens.reshape(-1).unbind()
    elif not isinstance(tokens, list | tuple):
        tokens = [] if tokens is None else [tokens]
    found = torch.zeros_like(ids, dtype=torch.bool)
    for token in tokens:
        found = found | (ids == token)
    return found
