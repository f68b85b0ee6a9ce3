"""An RL loop in plain PyTorch under each kind of sharding, with no DeepSpeed and no marked step."""

import os
import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

sys.modules["deepspeed"] = None
os.environ["ENABLE_NCCL_BASE_COLLECTIVES"] = "0"

import torch
from fairscale.nn.data_parallel import fully_sharded_data_parallel as fairscale
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torchao import float8
from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

import rollout_prof as rp
from tests.jobs import harness

STEPS, NEW_TOKENS = 3, 4
rank = harness.join()
mesh = init_device_mesh("cpu", (2,))
ids, mask = harness.prompts(rank, width=12)


def llama():
    return harness.tiny_model("Llama", vocab_size=128)


def with_fsdp2(fp8_type=None):
    model = llama()
    if fp8_type:
        weights = float8.CastConfig(target_dtype=fp8_type)
        config = float8.Float8LinearConfig(
            cast_config_weight=weights, enable_fsdp_float8_all_gather=True, emulate=True
        )
        float8.convert_to_float8_training(
            model, config=config, module_filter_fn=lambda module, name: name != "lm_head"
        )
    policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def with_fsdp1():
    model = llama()
    policy = fsdp.wrap.ModuleWrapPolicy({type(model.model.layers[0])})
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu")
    )


def with_fairscale(**options):
    wrap = partial(
        fairscale.FullyShardedDataParallel, compute_device=torch.device("cpu"), **options
    )
    torch.manual_seed(0)
    return wrap(torch.nn.Sequential(wrap(torch.nn.Linear(16, 16)), torch.nn.Linear(16, 4)))


def train(model, generates=False, precomputes=False, loss_of=None):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    for _ in range(STEPS):
        tokens = ids
        if precomputes:
            precompute_float8_dynamic_scale_for_fsdp(model)
        if generates:
            model.eval()
            limits = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
            tokens = model.generate(ids, attention_mask=mask, synced_gpus=False, **limits)
            model.train()
        loss = loss_of(model) if loss_of else model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item().hex())
    return losses


def compare(name, build, **options):
    facts = {}
    for state in ("off", "on"):
        model = build()
        with rp.profile(harness.FOLDER / name) if state == "on" else nullcontext():
            facts[state] = harness.count_collectives(partial(train, model, **options))
    harness.keep(name, **facts, patched=harness.still_patched())


compare("fsdp2_bf16", with_fsdp2, generates=True)
compare("fsdp2_fp8", partial(with_fsdp2, torch.float8_e4m3fn), generates=True)
compare(
    "fsdp2_precomputed", partial(with_fsdp2, torch.float8_e4m3fn), generates=True, precomputes=True
)
compare("fsdp1", with_fsdp1)
compare("ddp", lambda: torch.nn.parallel.DistributedDataParallel(llama()))
for fp8_type in ("float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"):
    with rp.profile(harness.FOLDER / fp8_type), torch.no_grad():
        with_fsdp2(getattr(torch, fp8_type))(ids)


def setup_streams(self):
    self._streams = dict.fromkeys(("fp32_to_fp16", "all_gather", "post_backward"), STREAM)
    self._reducer = fairscale.ReduceScatterBucketer(self.bucket_cap_mb)
    for module in self.modules():
        if isinstance(module, fairscale.FullyShardedDataParallel):
            module._streams, module._reducer = self._streams, self._reducer


# fairscale uses CUDA streams even on a CPU.
STREAM = mock.Mock()
torch.cuda.stream, torch.cuda.current_stream = nullcontext, lambda: STREAM
torch.Tensor.record_stream = lambda *args: None
fairscale.FullyShardedDataParallel._setup_streams = setup_streams
compare(
    "fairscale",
    partial(with_fairscale, mixed_precision=True, compute_dtype=torch.bfloat16),
    loss_of=lambda model: model(torch.ones(2, 16, dtype=torch.bfloat16)).float().sum(),
)


def rebuild_as_the_fp8_branch(self):
    """The branch needs a GPU. This makes its calls: scales, cast, FP8 weights, bf16 norms."""
    fairscale.amax_and_scale_update()
    self._cast_fp32_param_shards_to_fp16()
    for shard in (self.params[0].data, torch.ones(8, dtype=torch.bfloat16)):
        torch.distributed.all_gather([torch.empty_like(shard) for _ in range(2)], shard)


fairscale.amax_and_scale_update = lambda: torch.distributed.all_reduce(torch.ones(1))
fairscale.FullyShardedDataParallel._zero2_rebuild_full_params = rebuild_as_the_fp8_branch
branch = with_fairscale(mixed_precision=True, compute_dtype=torch.int8)
branch._lazy_init()
branch.requires_grad_(False)
with rp.profile(harness.FOLDER / "fairscale_fp8"):
    branch._zero2_rebuild_full_params()
harness.leave()
