"""Passes, switches and token counts of a real model in this process."""

import pytest
import torch
import transformers

import rollout_prof as rp
from rollout_prof.analysis.summary import summarise
from rollout_prof.integrations.tokens import response_lengths
from tests.support import paths, python, row

IDS = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
FOUR_TOKENS = {"max_new_tokens": 4, "min_new_tokens": 4}


@pytest.fixture
def model():
    config = transformers.Qwen2Config(
        **{"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
        **{
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "pad_token_id": 0,
            "eos_token_id": 1,
        },
    )
    return transformers.Qwen2ForCausalLM(config).eval()


def record(folder, job):
    with rp.profile(folder), rp.step():
        job()
    report = summarise(folder, warmup=0)
    assert report["warnings"] == []
    return report


@pytest.mark.parametrize(
    ("options", "prompt", "generated"),
    [
        ({}, 6, 8),
        ({"attention_mask": torch.ones_like(IDS)}, 8, 8),
        ({"do_sample": True, "num_return_sequences": 3}, 18, 24),
        ({"num_beams": 2}, 6, 8),
        ({"use_cache": False}, 6, 8),
    ],
)
def test_tokens_are_counted(tmp_path, model, options, prompt, generated):
    tokens = record(tmp_path, lambda: model.generate(IDS, **FOUR_TOKENS, **options))["tokens"]
    assert (tokens["prompt"], tokens["generated"], tokens["padding"]) == (prompt, generated, 0)


def test_a_prompt_of_embeddings_is_not_in_the_output(tmp_path, model):
    embeddings = model.get_input_embeddings()(IDS)
    report = record(tmp_path, lambda: model.generate(inputs_embeds=embeddings, **FOUR_TOKENS))
    assert (report["tokens"]["prompt"], report["tokens"]["generated"]) == (8, 8)


def test_each_chunk_of_a_prefill_is_prefill(tmp_path, model):
    report = record(tmp_path, lambda: model.generate(IDS, prefill_chunk_size=2, **FOUR_TOKENS))
    assert (row(report, "rollout/prefill")["calls"], row(report, "rollout/decode")["calls"]) == (
        2,
        3,
    )


def test_a_users_rollout_phase_is_not_counted_twice(tmp_path, model):
    def job():
        with rp.phase("rollout"):
            model.generate(IDS, **FOUR_TOKENS)
            model.generate(IDS, **FOUR_TOKENS)

    report = record(tmp_path, job)
    assert paths(report) == {"rollout", "rollout/prefill", "rollout/decode"}
    assert (row(report, "rollout")["calls"], report["tokens"]["generated"]) == (1, 16)
    assert rp.load(tmp_path).rollouts["generated_tokens"].tolist() == [8, 8]


def test_the_users_phase_decides_what_a_pass_without_gradients_is(tmp_path, model):
    @torch.no_grad()
    def job():
        with rp.phase("experience"):
            model.generate(IDS, **FOUR_TOKENS)
            model(IDS)
        model(IDS)
        for name in ("reward", "value"):
            with rp.phase(name):
                model(IDS)
        with rp.phase("rollout"):
            for _ in range(3):
                model(IDS)

    report = record(tmp_path, job)
    assert {path for path in paths(report) if not path.startswith("experience/rollout")} == {
        *("experience", "experience/log_probs", "log_probs", "reward", "value"),
        *("rollout", "rollout/prefill", "rollout/decode"),
    }
    assert row(report, "rollout/decode")["calls"] == 2


def test_lengths_on_the_device_are_read_without_waiting(tmp_path, device):
    def job():
        device.launch(1.0)
        responses = device.tensor([[5, 1, 0, 0], [5, 5, 5, 5], [2, 1, 1, 1]])
        rp.sequences(device.tensor([3, 3, 3]), response_lengths(responses, [1, 2]))

    record(tmp_path, job)
    assert rp.load(tmp_path).sequences["generated_tokens"].tolist() == [2, 4, 1]


def test_compiling_a_timed_model_adds_no_graph_break(tmp_path, model):
    def graphs():
        torch.compiler.reset()
        found = []
        torch.compile(model, backend=lambda graph, inputs: found.append(graph) or graph)(IDS)
        return len(found)

    without = graphs()
    with rp.profile(tmp_path):
        model.generate(IDS, **FOUR_TOKENS)
        assert graphs() == without


def test_phases_in_compiled_code_add_no_graph_break(tmp_path):
    @rp.phase("inner")
    def inner(x):
        return x.sin()

    def outer(x):
        with rp.phase("outer", size=3):
            return inner(x) + 1

    with rp.profile(tmp_path):
        result = torch.compile(outer, backend="eager", fullgraph=True)(torch.zeros(1))
    assert result.item() == 1


def test_compiled_decoding_has_its_passes_counted(tmp_path, model):
    config = transformers.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config, **FOUR_TOKENS}
    report = record(tmp_path, lambda: model.generate(IDS, **options))
    assert hasattr(model, "_compiled_call")
    assert row(report, "rollout/decode")["calls"] == 3


def test_libraries_imported_inside_the_profile_are_timed(tmp_path):
    result = python(
        """
import sys, rollout_prof as rp
with rp.profile(sys.argv[1]):
    assert not {"torch", "pandas", "numpy", "rich", "deepspeed"} & set(sys.modules)
    import deepspeed, torch
    assert hasattr(deepspeed.DeepSpeedHybridEngine.eval, "__wrapped__")
    assert "rollout_prof" not in str(torch.__spec__.loader)
    torch.cuda.empty_cache()
assert not hasattr(deepspeed.DeepSpeedHybridEngine.eval, "__wrapped__")
""",
        tmp_path,
    )
    assert result.returncode == 0, result.stderr
    assert "rollout-prof:" not in result.stderr
    assert row(summarise(tmp_path), "empty_cache")["calls"] == 1
