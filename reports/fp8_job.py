"""A small RL loop under FSDP2, with its weights gathered in FP8 or in bf16.

torchrun --nproc-per-node 2 reports/fp8_job.py OUT [--fp8]
"""

import argparse

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torchao import float8

import rollout_prof as rp

STEPS, BATCH, PROMPT_TOKENS, NEW_TOKENS, VOCABULARY = 8, 4, 8, 8, 128


def build(fp8):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    model = transformers.LlamaForCausalLM(config)
    if fp8:
        # `emulate` multiplies in high precision, as a CPU must. The gathers are real FP8.
        recipe = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        float8.convert_to_float8_training(
            model, config=recipe, module_filter_fn=lambda module, name: name != "lm_head"
        )
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    return model


def train_step(model, optimizer):
    prompts = torch.randint(3, VOCABULARY, (BATCH, PROMPT_TOKENS))
    model.eval()
    tokens = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
    )
    with rp.phase("reward"):
        responses = tokens[:, PROMPT_TOKENS:]
        rewards = (responses % 2 == 0).float().mean(dim=1, keepdim=True)
    model.train()
    logits = model(tokens, use_cache=False).logits[:, PROMPT_TOKENS - 1 : -1]
    log_probs = logits.float().log_softmax(-1).gather(-1, responses[..., None])[..., 0]
    (-(rewards - rewards.mean()) * log_probs).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if ARGUMENTS.fp8:
        float8.precompute_float8_dynamic_scale_for_fsdp(model)


parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--fp8", action="store_true")
ARGUMENTS = parser.parse_args()

dist.init_process_group("gloo")
model = build(ARGUMENTS.fp8)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
torch.manual_seed(dist.get_rank())
with rp.profile(ARGUMENTS.out):
    for _ in range(STEPS):
        train_step(model, optimizer)
dist.destroy_process_group()
