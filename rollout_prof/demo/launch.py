"""Starts the demo's ranks on this machine."""

from __future__ import annotations

import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CPU_RANKS = 2
NEEDS = ("torch", "deepspeed", "transformers")


class DemoError(Exception):
    pass


def launch(
    out: Path, model: str | None, gpus: int, steps: int, module: str = "rollout_prof.demo.job"
) -> None:
    _check_ready(out, gpus)
    ranks = gpus or CPU_RANKS
    arguments = ["--out", str(out.resolve()), "--steps", str(steps)]
    arguments += [f"--model={model}"] if model else []
    with tempfile.TemporaryDirectory() as scratch:
        # Ranks meet through a file, so there is no port to find or to open.
        command = [sys.executable, "-m", module, *arguments, "--meet", f"{scratch}/meet"]
        logs = [Path(scratch, f"{rank}.log") for rank in range(ranks)]
        processes = []
        try:
            for rank, log in enumerate(logs):
                with log.open("wb") as file:
                    environment = _environment(rank, ranks, gpus)
                    processes.append(subprocess.Popen(command, env=environment, stdout=file))
            failed = _first_to_fail(processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        if failed is not None:
            last_words = logs[failed].read_text(errors="replace").strip().splitlines()[-1:]
            status = processes[failed].returncode
            cause = last_words[0] if status == 2 and last_words else f"it exited with {status}"
            raise DemoError(f"the demo's rank {failed} failed: {cause}")


def _check_ready(out: Path, gpus: int) -> None:
    if missing := [name for name in NEEDS if not importlib.util.find_spec(name)]:
        raise DemoError(f"the demo needs {', '.join(missing)}: pip install {' '.join(missing)}")
    if gpus and gpus > (present := importlib.import_module("torch").cuda.device_count()):
        raise DemoError(f"--gpus {gpus} was asked for, but torch finds {present}")
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise DemoError(f"cannot write to {out}: {error.strerror}") from None


def _environment(rank: int, ranks: int, gpus: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        "OMP_NUM_THREADS": str(max(1, min(4, (os.cpu_count() or 1) // ranks))),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        **os.environ,
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), str(ranks)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
        "DS_ACCELERATOR": "cuda" if gpus else "cpu",
    }
    if not gpus:
        environment.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    return environment


def _first_to_fail(processes: list[subprocess.Popen[bytes]]) -> int | None:
    while True:
        statuses = [process.poll() for process in processes]
        failed = next((rank for rank, status in enumerate(statuses) if status), None)
        if failed is not None or None not in statuses:
            return failed
        time.sleep(0.1)
