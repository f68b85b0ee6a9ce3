"""Composer's automatic microbatching under FSDP, with out-of-memory errors injected."""

import importlib
import sys
import time
import warnings
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from unittest import mock

import torch
import torchmetrics  # noqa: F401  (before it can find the stand-in for torchvision)

from tests.jobs import harness

# Composer imports these for features that are not used here, and they need its pinned torch.
VISION = (
    "datasets",
    "ops",
    "utils",
    "models",
    "models.resnet",
    "transforms",
    "transforms.functional",
)
for name in ("mcli", "torchvision", *(f"torchvision.{part}" for part in VISION)):
    sys.modules[name] = mock.MagicMock(__spec__=ModuleSpec(name, None))

import composer
from composer.trainer import _patch_pytorch
from composer.trainer import trainer as composer_trainer
from torch.distributed.fsdp._flat_param import FlatParamHandle

import rollout_prof as rp

WORK_S = 0.1
warnings.simplefilter("ignore")
harness.join()

# Composer defines its own `unshard` only for the torch that it pins.
with mock.patch("torch.__version__", "2.7.0"):
    importlib.reload(_patch_pytorch)
# Composer allows "auto", and FSDP, only on a GPU.
composer_trainer._is_auto_microbatching = lambda size, device: size == "auto"
torch.cuda.current_device = lambda: "cpu"


class Model(composer.ComposerModel):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        self.net[0]._fsdp_wrap = True
        self.fits, self.losses = 4, []

    def forward(self, batch):
        output = self.net(batch[0])
        if len(batch[0]) > self.fits:
            time.sleep(WORK_S)
            raise RuntimeError("CUDA out of memory")
        return output

    def loss(self, outputs, batch):
        loss = outputs.square().mean()
        self.losses.append(loss.item().hex())
        return loss


def build():
    torch.manual_seed(0)
    model, data = Model(), torch.utils.data.TensorDataset(torch.randn(256, 4), torch.zeros(256))
    sampler = composer.utils.dist.get_sampler(data)
    trainer = composer.Trainer(
        model=model,
        train_dataloader=torch.utils.data.DataLoader(data, batch_size=16, sampler=sampler),
        optimizers=torch.optim.SGD(model.parameters(), 0.1),
        device="cpu",
        device_train_microbatch_size="auto",
        parallelism_config={"fsdp": {"mixed_precision": "FULL", "sync_module_states": False}},
        max_duration="1ba",
        progress_bar=False,
    )
    composer_trainer.patch_unshard_for_automicrobatching(auto_microbatch_size_found=False)
    return model, trainer


def fit(model, trainer):
    trainer.fit(duration="5ba")
    model.fits = 2
    trainer.fit(duration="1ba")
    return model.losses


facts = {}
for state in ("off", "before", "after"):
    built = None if state == "after" else build()
    with nullcontext() if state == "off" else rp.profile(harness.FOLDER / state):
        model, trainer = built or build()
        facts[state] = harness.count_collectives(lambda: fit(model, trainer))  # noqa: B023
    hooks = len(trainer.state.automicrobatch_fsdp_hook_handles)
    facts[f"{state}_left"] = [hooks, FlatParamHandle.unshard.__name__]
    facts[f"{state}_then"] = harness.count_collectives(lambda: trainer.fit(duration="3ba"))[1]  # noqa: B023
    trainer.close()
harness.keep("composer", **facts, patched=harness.still_patched())
harness.leave()
