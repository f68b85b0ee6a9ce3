"""The demo's own job, with each forward pass queueing more device work than the host takes."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers

from rollout_prof.demo import job
from tests.simulated_device import SimulatedDevice

PASS_S = 0.06 + 0.03 * int(os.environ["RANK"])

device = SimulatedDevice(hip=os.environ["RANK"] == "1").install()
device.run_autograd_on_its_own_thread()
forward, train_step = transformers.Qwen2ForCausalLM.forward, job.train_step


def forward_on_device(*args, **kwargs):
    device.launch(PASS_S)
    device.allocate(1000)
    return forward(*args, **kwargs)


def step_then_read_reward(*args):
    reward = train_step(*args)
    device.wait()
    return reward


transformers.Qwen2ForCausalLM.forward = forward_on_device
job.train_step = step_then_read_reward
job.main()
facts = {"violations": device.violations, "polling_threads": len(device.polling_threads)}
out = Path(sys.argv[sys.argv.index("--out") + 1])
(out / f"facts.{os.environ['RANK']}.json").write_text(json.dumps(facts))
assert torch.cuda.is_initialized()
