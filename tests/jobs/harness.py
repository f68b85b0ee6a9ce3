"""What the two-rank jobs share. A launch is slow, so each job runs many scenarios."""

import gc
import hashlib
import json
import logging
import sys
from collections import Counter
from pathlib import Path
from types import FunctionType, MethodType, SimpleNamespace

import deepspeed
import torch
import transformers
from deepspeed.ops.transformer.inference.op_binding.base import BaseOp

PAD, END, VOCABULARY = 0, 1, 32
FOLDER = Path(sys.argv[1])


def join():
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    # The fused kernels need a GPU; with this, DeepSpeed takes its own fallbacks.
    BaseOp.inference_module = SimpleNamespace()
    gc.freeze()  # ZeRO-3 collects at every switch, and the libraries' heap makes that slow
    return torch.distributed.get_rank()


def leave():
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def keep(scenario, **facts):
    (FOLDER / f"{scenario}.{torch.distributed.get_rank()}.json").write_text(json.dumps(facts))


def tiny_model(family="Qwen2", **settings):
    """Llama gets inference containers; Qwen2 has none."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        **{
            "vocab_size": VOCABULARY,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "pad_token_id": PAD,
            "eos_token_id": END,
            **settings,
        }
    )
    return getattr(transformers, f"{family}ForCausalLM")(config)


def hybrid_engine(model, zero=0, hybrid=None, **settings):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
        "hybrid_engine": {"enabled": True, **(hybrid or {})},
        "zero_optimization": {
            "stage": zero,
            "stage3_param_persistence_threshold": 0,
            "stage3_prefetch_bucket_size": 50_000,
            "reduce_bucket_size": 1_000_000,
            "allgather_bucket_size": 1_000_000,
        },
        **settings,
    }
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine, *_ = deepspeed.initialize(model=model, model_parameters=trained, config=config)
    containers = getattr(engine, "_inference_containers", ())
    for container, forward in zip(containers, getattr(engine, "_orig_fwds", ()), strict=True):
        container.module.forward = forward
    return engine


def prompts(seed, count=4, width=6):
    """The first is padded on the left."""
    ids = torch.randint(
        2, VOCABULARY, (count, width), generator=torch.Generator().manual_seed(seed)
    )
    ids[0, :2] = PAD
    return ids, (ids != PAD).long()


def real_lengths(responses, end_tokens=(END,)):
    return [
        next((at + 1 for at, token in enumerate(row) if token in end_tokens), len(row))
        for row in responses.tolist()
    ]


def update(engine, tokens):
    loss = engine(tokens, labels=tokens, use_cache=False).loss
    engine.backward(loss)
    engine.step()
    return loss.item().hex()


def digest(tensor):
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()


def count_passes(model):
    counts = Counter()
    model.register_forward_pre_hook(lambda *_: counts.update(["passes"]))
    return counts


def still_patched(*holders):
    """Whatever of ours is left in a library's classes or modules, or in `holders`."""
    libraries = ("torch", "deepspeed", "transformers", "peft", "torchao", "fairscale")
    modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] in libraries]
    values = [value for module in modules for value in list(vars(module).values())]
    classes = {value for value in values if issubclass(type(value), type)}
    values += [value for owner in (*classes, *holders) for value in vars(owner).values()]
    found = []
    for value in [*values, *gc.callbacks]:
        function = (
            value.__func__ if type(value) in (MethodType, staticmethod, classmethod) else value
        )
        if type(function) is FunctionType and "rollout_prof" in function.__code__.co_filename:
            found.append(function.__qualname__)
    return found + [str(finder) for finder in sys.meta_path if "rollout_prof." in str(finder)]
