"""HybridEngine jobs that each have one thing particular about them."""

import copy
import pickle
from unittest import mock

import deepspeed
import peft
import torch

import rollout_prof as rp
from tests.jobs import engines, harness
from tests.jobs.engines import hybrid_engine, update
from tests.jobs.harness import END, PAD, tiny_model

PARTITIONING = "deepspeed.runtime.zero.partition_parameters"

rank = engines.join()
ids, mask = harness.prompts(rank)


def profiled(name):
    return rp.profile(harness.FOLDER / name)


def sample(engine, **options):
    engine.eval()
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "synced_gpus": True, **options}
    return engine.module.generate(ids, attention_mask=mask, **options)


def iterate(engine, steps=2):
    results = []
    for _ in range(steps):
        tokens = sample(engine)
        engine.train()
        results.append([harness.digest(tokens), update(engine, tokens)])
    return results


def padding():
    engine = hybrid_engine(tiny_model())

    def ending_with(tokens):
        def force(so_far, scores):
            scores = torch.full_like(scores, -1e9)
            for row, length in enumerate((4, 64)):
                scores[row, tokens[row] if so_far.shape[1] - 6 == length - 1 else 9] = 0
            return scores

        return {"logits_processor": [force], "max_new_tokens": 80}

    def first_row_at_four(so_far, scores, **_):
        return torch.tensor([so_far.shape[1] - 6 >= 4, False])

    for name, options in {
        "plain": ending_with([END, END]),
        "pad_is_end": {**ending_with([END, END]), "pad_token_id": END},
        "several_ends": {**ending_with([5, END]), "eos_token_id": [END, 5]},
        "dictionary": {**ending_with([END, END]), "return_dict_in_generate": True},
        "own_criteria": {
            **ending_with([9, END]),
            "stopping_criteria": [first_row_at_four],
            "pad_token_id": END,
        },
    }.items():
        with profiled(f"padding-{name}"), rp.step():
            engine.module.generate(input_ids=ids[:2], attention_mask=mask[:2], **options)


def accumulation():
    engine = hybrid_engine(tiny_model(), zero=2, gradient_accumulation_steps=4)
    with profiled("accumulation"):
        for _ in range(3):
            tokens = sample(engine)
            for _ in range(4):
                engine.train()
                update(engine, tokens)
    with profiled("no_rollouts"):
        for _ in range(12):
            with rp.phase("update"):
                engine.backward(engine(tokens, labels=tokens).loss)
            with rp.phase("optimizer"):
                engine.step()


def memory_peak():
    engine = hybrid_engine(tiny_model(hidden_size=1024, intermediate_size=12288), zero=3)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # forget the peak of building it
    with profiled("memory_peak"), rp.step():
        engine.eval()
        with deepspeed.zero.GatheredParameters(engine.parameters()):
            engine.module.generate(ids[:1], max_new_tokens=2, min_new_tokens=2)
    harness.keep("memory_peak", bytes=4 * sum(p.ds_numel for p in engine.parameters()))


def several_engines():
    actor, reference = hybrid_engine(tiny_model(), zero=3), hybrid_engine(tiny_model())
    with profiled("several_engines"):
        critic = hybrid_engine(tiny_model("Llama"), hybrid={"enabled": False})
        critic.rollout_prof_label = "critic"
        for _ in range(3):
            tokens = sample(actor)
            reference.eval()
            critic.eval()
            with torch.no_grad():
                actor(tokens)
                reference(tokens)
                with rp.phase("reward"):
                    critic(tokens)
            for engine in (actor, critic):
                engine.train()
                update(engine, tokens)


def with_lora(model):
    """As DeepSpeed-Chat marks its LoRA layers."""
    for layer in model.model.layers:
        linear = layer.mlp.up_proj
        linear.lora_right_weight = torch.nn.Parameter(torch.randn(64, 2))
        linear.lora_left_weight = torch.nn.Parameter(torch.randn(2, 128) / 100)
        linear.lora_scaling = 0.5
        for name in ("lora_right_weight", "lora_left_weight", "lora_scaling"):
            setattr(linear.weight, name, getattr(linear, name))
    return model


def lora_and_cache():
    def build():
        return hybrid_engine(
            with_lora(tiny_model("Llama")), hybrid={"release_inference_cache": True}
        )

    off = iterate(build())
    with profiled("lora_and_cache"):
        on = iterate(build())
    harness.keep("lora_and_cache", off=off, on=on)


def unpinned():
    engine = hybrid_engine(tiny_model("Llama"), zero=3, hybrid={"pin_parameters": False})
    with profiled("unpinned"):
        iterate(engine)


def wrapped_by_peft():
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(task_type="CAUSAL_LM"))
    engine = hybrid_engine(model)
    with profiled("peft"):
        iterate(engine)


def checkpoint_and_copies():
    engine = hybrid_engine(tiny_model())
    with profiled("checkpoint"):
        for _ in range(2):
            with rp.step():
                iterate(engine, 1)
                engine.save_checkpoint(harness.FOLDER / "saved")
        model = tiny_model()
        model.generate(ids, max_new_tokens=1)
        pickled = pickle.dumps(copy.deepcopy(model))
    harness.keep("checkpoint", mentions_us=b"rollout_prof" in pickled)


def tensor_parallel():
    settings = {"tensor_parallel": {"autotp_size": 2}, "hybrid": {"enabled": False}}
    engine = hybrid_engine(tiny_model(), **settings)
    same_ids, same_mask = harness.prompts(0)
    with profiled("tensor_parallel"), rp.step():
        engine.module.generate(
            same_ids, attention_mask=same_mask, max_new_tokens=5, min_new_tokens=5
        )


def unwritable():
    off = iterate(hybrid_engine(tiny_model()))
    with rp.profile("/dev/null/run"):
        on = iterate(hybrid_engine(tiny_model()))
    harness.keep("unwritable", off=off, on=on)


def job_raises():
    engine = hybrid_engine(tiny_model())
    try:
        with profiled("job_raises"):
            iterate(engine)
            sample(engine, no_such_option=PAD)
    except ValueError as error:
        patched = harness.still_patched(engine, engine.module)
        harness.keep(
            "job_raises", error=str(error), context=repr(error.__context__), patched=patched
        )


def zero3_collectives():
    def job():
        results = []
        for _ in range(2):
            with rp.step():
                results += iterate(engine, 1)
        return results

    engine = hybrid_engine(tiny_model(), zero=3)
    off = harness.count_collectives(job)
    engine = hybrid_engine(tiny_model(), zero=3)
    with profiled("zero3"):
        on = harness.count_collectives(job)
    harness.keep("zero3", off=off, on=on, bytes=4 * sum(p.ds_numel for p in engine.parameters()))


def quantised_gathers():
    class Quantizer:
        """The real one is a GPU kernel."""

        def quantize(self, tensor):
            scale = tensor.abs().max().float().reshape(1) / 127
            return (tensor / scale[0]).round().to(torch.int8), scale

        def dequantize(self, values, scales, dtype):
            return (values.view(len(scales), -1) * scales.view(-1, 1)).flatten()

    engine = hybrid_engine(tiny_model(), zero=3)
    weight = engine.module.lm_head.weight
    with mock.patch(f"{PARTITIONING}.get_weight_quantizer", Quantizer), profiled("quantised"):
        weight.all_gather_coalesced([weight], quantize=True).wait()


def value_model():
    class Critic(torch.nn.Module):
        """As DeepSpeed-Chat's, whose `forward_value` never goes through `__call__`."""

        def __init__(self):
            super().__init__()
            self.transformer = tiny_model().model

        def forward_value(self, tokens):
            return self.transformer(tokens).last_hidden_state.mean()

    actor, critic = hybrid_engine(tiny_model()), hybrid_engine(Critic(), hybrid={"enabled": False})
    judge = tiny_model()
    with profiled("value_model"):
        for _ in range(2):
            tokens = sample(actor)
            with rp.phase("reward"):
                judge.generate(tokens, max_new_tokens=2)
            with torch.no_grad():
                critic.forward_value(tokens)
            critic.backward(critic.forward_value(tokens))
            critic.step()


for scenario in (
    *(zero3_collectives, quantised_gathers, value_model),
    *(padding, accumulation, memory_peak, several_engines, lora_and_cache, unpinned),
    *(wrapped_by_peft, checkpoint_and_copies, unwritable, job_raises, tensor_parallel),
):
    scenario()
harness.leave()
