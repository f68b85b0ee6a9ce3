import time

import pytest
import torch

import rollout_prof as rp
from rollout_prof.analysis.summary import summarise
from tests.support import paths, row


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)


def train(model, optimizer, scheduler, style="plain"):
    def closure():
        loss = model(torch.ones(4)).sum()
        loss.backward()
        time.sleep(0.01)
        return loss

    losses = []
    for _ in range(4):
        if style == "closure":
            loss = optimizer.step(closure=closure)
        elif style == "named":
            loss = closure()
            with rp.phase("optimizer"):
                optimizer.step()
        else:
            loss = closure()
            optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("style", ["plain", "closure", "named"])
@pytest.mark.parametrize("built_before", [True, False])
def test_passes_updates_and_steps_are_found(tmp_path, built_before, style):
    without = train(*build(), style)
    built = build() if built_before else None
    with rp.profile(tmp_path):
        assert train(*(built or build()), style) == without
    report = summarise(tmp_path)
    assert (report["steps"]["measured"], report["steps"]["unfinished"]) == (3, 0)
    assert paths(report) == {"forward", "backward", "optimizer"}
    assert [row(report, name)["calls"] for name in ("forward", "backward", "optimizer")] == [3] * 3
    assert report["unattributed_per_step_s"] >= 0.01
    assert "__call__" not in vars(torch.nn.Sequential)


def test_a_model_compiled_after_its_optimizer_was_made(tmp_path):
    with rp.profile(tmp_path):
        model, *rest = build()
        train(torch.compile(model, backend="eager", fullgraph=True), *rest)
    assert row(summarise(tmp_path), "forward")["calls"] == 3
