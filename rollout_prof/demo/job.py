"""One rank of the demo: sample, reward, and update by group-relative policy gradient."""

from __future__ import annotations

import argparse
import logging
import sys
import warnings
from typing import Any

import torch

import rollout_prof as rp
from rollout_prof.demo.engine import build_engine, join_ranks, leave_ranks
from rollout_prof.demo.tasks import EvenTokens, ShortAnswers

Task = EvenTokens | ShortAnswers
CLIP = 0.2


def train_step(engine: Any, task: Task, random: Any) -> float:
    with rp.phase("data_load"):
        prompts, prompt_mask = (
            tensor.repeat_interleave(task.samples, dim=0).to(engine.device)
            for tensor in task.prompts(random)
        )
    engine.eval()
    tokens = engine.module.generate(
        prompts,
        attention_mask=prompt_mask,
        do_sample=True,
        max_new_tokens=task.max_new_tokens,
        pad_token_id=task.pad_token,
        eos_token_id=task.end_token,
        synced_gpus=True,
    )
    with rp.phase("reward"):
        responses = tokens[:, prompts.shape[1] :]
        ends = (responses == task.end_token).long()
        response_mask = (ends.cumsum(dim=1) - ends == 0).long()
        rewards = task.reward(responses, response_mask).view(-1, task.samples)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (
            rewards.std(1, keepdim=True) + 1e-4
        )
    mask = torch.cat([prompt_mask, response_mask], dim=1)
    with torch.no_grad():
        old_log_probs = _log_probs(engine, tokens, mask, responses)

    engine.train()
    ratio = (_log_probs(engine, tokens, mask, responses) - old_log_probs).exp()
    advantages = advantages.view(-1, 1)
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    engine.backward(-(gain * response_mask).sum() / response_mask.sum())
    engine.step()
    return float(rewards.mean())


def _log_probs(engine: Any, tokens: Any, mask: Any, responses: Any) -> Any:
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    logits = engine(tokens, attention_mask=mask, position_ids=positions, use_cache=False).logits
    logits = logits[:, -responses.shape[1] - 1 : -1]
    return logits.log_softmax(dim=-1).gather(-1, responses[..., None])[..., 0]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", required=True)
    parser.add_argument("--meet", required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--model")
    arguments = parser.parse_args()

    warnings.simplefilter("ignore", FutureWarning)  # torch's, about DeepSpeed's calls
    logging.disable(logging.WARNING)  # libraries have much to say while they load
    torch.manual_seed(0)
    try:
        task: Task = ShortAnswers(arguments.model) if arguments.model else EvenTokens()
    except (OSError, ValueError) as error:
        print(f"cannot load {arguments.model}: {' '.join(str(error).split())[:300]}")
        sys.exit(2)
    join_ranks(arguments.meet)
    batch_size = task.prompts_per_rank * task.samples
    engine = build_engine(task.model, batch_size, task.learning_rate, task.prefetch)
    logging.disable(logging.NOTSET)
    rank = torch.distributed.get_rank()
    random = torch.manual_seed(1 + rank)
    with rp.profile(arguments.out):
        for number in range(arguments.steps):
            with rp.step():
                reward = train_step(engine, task, random)
            if rank == 0:
                print(f"step {number}: reward {reward:.3f}", file=sys.stderr)
    leave_ranks()


if __name__ == "__main__":
    main()
