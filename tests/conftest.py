import gc
import importlib
import sys
import time

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


class FakeClock:
    def __init__(self):
        self.now = 10**12

    def perf_counter_ns(self):
        return self.now

    def sleep(self, seconds):
        self.now += round(seconds * 1e9)


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only in `clock.sleep`, so that answers are exact."""
    importlib.import_module("rollout_prof.integrations")
    fake = FakeClock()
    for name, module in list(sys.modules.items()):
        for function in ("perf_counter_ns", "sleep") if name.startswith("rollout_prof.") else ():
            if getattr(module, function, None) is getattr(time, function):
                monkeypatch.setattr(module, function, getattr(fake, function))
    gc.disable()
    yield fake
    gc.enable()


@pytest.fixture
def device(clock, monkeypatch):
    from tests.simulated_device import SimulatedDevice

    simulated = SimulatedDevice(clock=clock)
    simulated.install(lambda *what: monkeypatch.setattr(*what, raising=False))
    simulated.launch(0)
    yield simulated
    assert simulated.violations == []


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "ROLLOUT_PROF_DISABLE"):
        monkeypatch.delenv(name, raising=False)
