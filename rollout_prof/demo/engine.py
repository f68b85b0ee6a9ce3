"""A HybridEngine that starts in seconds, with nothing to compile."""

from __future__ import annotations

import logging
import os
from typing import Any
from unittest import mock

import deepspeed
import torch


def join_ranks(meeting_file: str) -> None:
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    accelerator = deepspeed.get_accelerator()
    on_gpu = accelerator.device_name() == "cuda"
    if on_gpu:
        accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # takes minutes to build
    deepspeed.init_distributed(
        "nccl" if on_gpu else "gloo",
        auto_mpi_discovery=False,
        init_method=f"file://{meeting_file}",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )


def build_engine(model: Any, batch_size: int, learning_rate: float, prefetch: int) -> Any:
    config = {
        "train_micro_batch_size_per_gpu": batch_size,
        "optimizer": {"type": "AdamW", "params": {"lr": learning_rate, "torch_adam": True}},
        "gradient_clipping": 1.0,
        "hybrid_engine": {"enabled": True},
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,  # or a small model is never sharded
            "stage3_prefetch_bucket_size": prefetch,
            "reduce_bucket_size": 20_000_000,
        },
    }
    # The inference kernels need a GPU and a compiler, so generate with the model's own code.
    with mock.patch("deepspeed.runtime.hybrid_engine.replace_policies", []):
        engine, *_ = deepspeed.initialize(
            model=model, model_parameters=model.parameters(), config=config
        )
    return engine


def leave_ranks() -> None:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
