"""DeepSpeed on two CPU ranks."""

import gc
import logging
from types import SimpleNamespace

import deepspeed
import torch
from deepspeed.ops.transformer.inference.op_binding.base import BaseOp


def join():
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    # The fused kernels need a GPU; with this, DeepSpeed takes its own fallbacks.
    BaseOp.inference_module = SimpleNamespace()
    gc.freeze()  # ZeRO-3 collects at every switch, and the libraries' heap makes that slow
    return torch.distributed.get_rank()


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


def update(engine, tokens):
    loss = engine(tokens, labels=tokens, use_cache=False).loss
    engine.backward(loss)
    engine.step()
    return loss.item().hex()
