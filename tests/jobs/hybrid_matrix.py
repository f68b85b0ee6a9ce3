"""Both HybridEngine paths under each ZeRO stage, profiler off and on, with no step marked."""

import time
from contextlib import nullcontext

import torch

import rollout_prof as rp
from tests.jobs import engines, harness

STEPS = 4


def train(engine, rank, through_engine):
    passes = harness.count_passes(engine.module)
    torch.manual_seed(rank)
    steps = []
    for step in range(STEPS):
        ids, mask = harness.prompts(10 * step + rank)
        engine.eval()
        generate = engine.generate if through_engine else engine.module.generate
        before, start = passes["passes"], time.perf_counter()
        tokens = generate(
            ids, attention_mask=mask, do_sample=True, max_new_tokens=16, synced_gpus=True
        )
        seconds, generation_passes = time.perf_counter() - start, passes["passes"] - before
        with torch.no_grad():
            engine(tokens, use_cache=False)
        engine.train()
        steps.append(
            {
                "seconds": seconds,
                "passes": generation_passes,
                "prompt": int(mask.sum()),
                "lengths": harness.real_lengths(tokens[:, ids.shape[1] :]),
                "width": tokens.shape[1] - ids.shape[1],
                "result": [harness.digest(tokens), engines.update(engine, tokens)],
            }
        )
    return steps


def scenario(family, zero, built, rank):
    def build():
        return engines.hybrid_engine(harness.tiny_model(family), zero)

    name = f"{family}-{zero}-{built}"
    engine = None if built == "after" else build()
    with nullcontext() if built == "off" else rp.profile(harness.FOLDER / name):
        engine = engine or build()
        steps = train(engine, rank, through_engine=family == "Llama" and zero != 2)
    harness.keep(
        name,
        steps=steps,
        containers=len(engine._inference_containers),
        patched=harness.still_patched(engine, engine.module),
    )


rank = engines.join()
for family in ("Qwen2", "Llama"):
    for zero in (0, 2, 3):
        for built in ("off", "before", "after"):
            scenario(family, zero, built, rank)
harness.leave()
