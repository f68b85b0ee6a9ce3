"""What the two-rank jobs share. A launch is slow, so each job runs many scenarios."""

import gc
import hashlib
import json
import sys
from collections import Counter
from pathlib import Path
from types import FunctionType, MethodType

import torch
import transformers
from torch.optim.optimizer import _global_optimizer_pre_hooks

PAD, END, VOCABULARY = 0, 1, 32
FOLDER = Path(sys.argv[1])


def join():
    torch.distributed.init_process_group("gloo")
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


def digest(tensor):
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()


def count_collectives(job):
    """The job's result, and torch.profiler's count of its collectives by our names for them."""
    with torch.profiler.profile() as profiler:
        result = job()
    names = [event.name for event in profiler.events() if event.name.startswith("c10d::")]
    ops = ("all_gather", "all_reduce", "reduce_scatter", "broadcast", "barrier")
    return result, Counter(
        next(op for op in ops if op.replace("_", "") in name.replace("_", "")) for name in names
    )


def count_passes(model):
    counts = Counter()
    model.register_forward_pre_hook(lambda *_: counts.update(["passes"]))
    return counts


def still_patched(*holders):
    """Whatever of ours is left in a library's classes or modules, or in `holders`."""
    libraries = (
        "torch",
        "deepspeed",
        "transformers",
        "peft",
        "torchao",
        "fairscale",
        "composer",
        "__main__",
    )
    modules = [m for name, m in list(sys.modules.items()) if m and name.split(".")[0] in libraries]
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
    found += [hook.__qualname__ for hook in _global_optimizer_pre_hooks.values()]
    if "BackendSelect" in torch._C._dispatch_dump("c10d::allreduce_"):
        found.append("dispatcher")
    return found + [str(finder) for finder in sys.meta_path if "rollout_prof." in str(finder)]
