"""`HybridEngineRollout` with its own profiling on, then on graphs on the simulated device."""

import time
from types import SimpleNamespace

import deepspeed
import torch
from deepspeed.runtime.rollout.base import RolloutRequest, SamplingConfig
from deepspeed.runtime.rollout.hybrid_engine_rollout import (
    HybridEngineRollout,
    HybridEngineRolloutConfig,
)

import rollout_prof as rp
from tests.jobs import engines, harness
from tests.simulated_device import SimulatedDevice

TOKENIZER = SimpleNamespace(pad_token_id=harness.PAD, eos_token_id=harness.END)
CALLS = 5
PASS_S = 0.02

rank = engines.join()


def generate(engine, settings, sampling):
    rollout = HybridEngineRollout(engine, TOKENIZER, HybridEngineRolloutConfig(**settings))
    torch.manual_seed(rank)
    calls, marks = [], []
    hooks = [
        engine.module.register_forward_pre_hook(
            lambda *_: marks.append(time.perf_counter()), prepend=prepend
        )
        for prepend in (True, False)
    ]
    for call in range(CALLS):
        ids, mask = harness.prompts(10 * call + rank, count=6)
        with rp.step():
            batch = rollout.generate(RolloutRequest(ids, mask), SamplingConfig(16, **sampling))
            rollout.sync_weights(call)
        calls.append(
            {
                "theirs": rollout.get_last_profile(),
                "lengths": harness.real_lengths(batch.input_ids[:, ids.shape[1] :]),
                "prompt": int(mask.sum()) * sampling.get("n_samples_per_prompt", 1),
                "tokens": harness.digest(batch.input_ids),
                "hooks_ms": [1000 * (b - a) for a, b in zip(marks[::2], marks[1::2], strict=True)],
            }
        )
        marks.clear()
    for hook in hooks:
        hook.remove()
    return calls


def compare(name, engine, sampling, **settings):
    engine.eval()
    off = generate(engine, settings, sampling)
    with rp.profile(harness.FOLDER / name):
        on = generate(engine, {**settings, "enable_profiling": True}, sampling)
    harness.keep(name, off=off, on=on, patched=harness.still_patched(engine, engine.module))


def build(family="Qwen2", zero=0, **hybrid):
    return engines.hybrid_engine(harness.tiny_model(family), zero, hybrid)


compare("batched", build(), {})
compare("samples", build(zero=2), {"n_samples_per_prompt": 3})
compare("zero3", build(zero=3), {"n_samples_per_prompt": 2})
compare("containers", build("Llama", zero=3), {})
compare("continuous", build(), {"continuous_batch_size": 3})
compare("aligned", build(), {"continuous_batch_size": 3}, align_decode_fronts=True)

# Graphs need a device. A simulated replay computes nothing, so only counts and times are real.
device = SimulatedDevice()
accelerator = type(deepspeed.get_accelerator())
engine = build()
engine.module.lm_head.register_forward_hook(lambda *_: device.launch(PASS_S))
accelerator.is_graph_capture_supported = lambda self: True
with_containers = build("Llama", enable_graph_capture=True)
with_containers.module.lm_head.register_forward_hook(lambda *_: device.launch(PASS_S))
device.install()
torch.manual_seed = torch.default_generator.manual_seed  # the real one would seed the device
accelerator.create_graph = lambda self: torch.cuda.CUDAGraph()
accelerator.capture_to_graph = lambda self, graph, pool=None: torch.cuda.graph(graph)
accelerator.replay_graph = lambda self, graph: graph.replay()
accelerator.Stream = staticmethod(torch.cuda.Stream)
accelerator.stream = staticmethod(torch.cuda.stream)
accelerator.current_stream = staticmethod(torch.cuda.current_stream)
device.launch(0)
engine.eval()
for name, sampling in {"graph": {}, "continuous_graph": {"continuous_batch_size": 3}}.items():
    with rp.profile(harness.FOLDER / name):
        on = generate(engine, {"use_graph_capture": True, "enable_profiling": True}, sampling)
    harness.keep(name, on=on, violations=device.violations)

with rp.profile(harness.FOLDER / "engine_graph"):
    with_containers.eval()
    for _ in range(2):
        with rp.step():
            with_containers.generate(harness.prompts(0)[0], max_new_tokens=5, min_new_tokens=5)
harness.keep("engine_graph", violations=device.violations)
harness.leave()
