"""A strict stand-in for `torch.cuda`.

Work queues up behind the host on several streams, the device's clock drifts, and elapsed times
are float32. Whatever would stall or break a real job is kept in `violations` as well as raised,
since the profiler contains its own faults.
"""

import math
import struct
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import torch

CYCLES_A_SECOND = 1e9


class SimulatedDevice:
    def __init__(self, *, hip=False, drift_ppm=80, clock=time):
        self.hip = hip
        self.rate = 1 + drift_ppm / 1e6
        self.clock = clock
        self.violations = []
        self.calls = Counter()
        self.initialized = False
        self.has_context = False
        self.synchronising_allowed = False
        self.capture = None
        self.index = 0
        self.streams = []
        self.default_streams = {index: Stream(self, index) for index in (0, 1)}
        self.allocated = self.peak = 0
        self.polling_threads = set()
        self._local = threading.local()

    def install(self, set_attribute=setattr):
        device = self

        class BoundEvent(Event):
            owner = device

        class BoundStream(Stream):
            def __init__(self, *args, **kwargs):
                super().__init__(device, device.index)

        class BoundGraph(Graph):
            owner = device
            capture_begin, capture_end, replay = (
                Graph.capture_begin,
                Graph.capture_end,
                Graph.replay,
            )

        class graph:
            def __init__(self, graph, pool=None, stream=None):
                self.graph, self.on_own_stream = graph, device.stream(Stream(device, device.index))

            def __enter__(self):
                device.wait()
                self.on_own_stream.__enter__()
                self.graph.capture_begin()

            def __exit__(self, *exception):
                self.graph.capture_end()
                self.on_own_stream.__exit__(*exception)

        for name, value in {
            "is_initialized": lambda: self.initialized,
            "current_device": lambda: self.index,
            "current_stream": self.current_stream,
            "is_current_stream_capturing": self.is_current_stream_capturing,
            "synchronize": lambda device=None: self.synchronise("torch.cuda.synchronize"),
            "memory_stats_as_nested_dict": self.memory_stats,
            "reset_peak_memory_stats": lambda *args: self.violate("the peak was reset"),
            "get_device_name": lambda *args: "simulated device",
            "_sleep": lambda cycles: self.launch(cycles / CYCLES_A_SECOND),
            "Event": BoundEvent,
            "Stream": BoundStream,
            "stream": self.stream,
            "CUDAGraph": BoundGraph,
            "graph": graph,
        }.items():
            set_attribute(torch.cuda, name, value)
        set_attribute(torch._C, "_cuda_hasPrimaryContext", lambda index: self.has_context)
        set_attribute(torch.version, "hip", "7.0" if self.hip else None)
        return self

    def run_autograd_on_its_own_thread(self, set_attribute=setattr):
        """As on a real device, where backward hooks do not run on the caller's thread."""
        worker, run = ThreadPoolExecutor(1), torch.autograd._engine_run_backward
        set_attribute(
            torch.autograd,
            "_engine_run_backward",
            lambda *args, **kwargs: worker.submit(run, *args, **kwargs).result(),
        )

    def now(self):
        return self.clock.perf_counter_ns() / 1e9

    def violate(self, what):
        self.violations.append(what)
        raise RuntimeError(what)

    def use(self, what):
        self.calls[what] += 1
        if not self.has_context:
            self.violate(f"{what} made a context that the job had not")
        if self.capture:
            self.violate(f"{what} during graph capture")

    def synchronise(self, what):
        if not self.synchronising_allowed:
            self.violate(f"{what} synchronised")
        self.wait()

    # What the job does.

    def launch(self, seconds):
        self.initialized = self.has_context = True
        if self.capture:
            self.capture.seconds += seconds
        else:
            stream = self.current_stream()
            stream.free_at = max(stream.free_at, self.now()) + seconds

    def wait(self):
        """The job's own synchronisation, such as an `.item()`."""
        self.clock.sleep(max(0, *(stream.free_at - self.now() + 1e-9 for stream in self.streams)))

    def job_event(self, stream=None):
        event = SimpleNamespace(runs_at=0.0)

        def record(stream=None):
            event.runs_at = max((stream or self.current_stream()).free_at, self.now())

        event.record = record
        record(stream)
        return event

    def allocate(self, count):
        self.allocated += count
        self.peak = max(self.peak, self.allocated)

    def tensor(self, values):
        return DeviceTensor.on(self, torch.tensor(values))

    @contextmanager
    def stream(self, stream):
        before = getattr(self._local, "stream", None)
        self._local.stream = stream
        try:
            yield
        finally:
            self._local.stream = before

    # What the profiler asks.

    def current_stream(self, device=None):
        return getattr(self._local, "stream", None) or self.default_streams[self.index]

    def is_current_stream_capturing(self):
        return self.capture is not None and self.capture.stream is self.current_stream()

    def memory_stats(self, device=None):
        return {
            "allocated_bytes": {"all": {"current": self.allocated, "peak": self.peak}},
            "reserved_bytes": {"all": {"current": 2 * self.peak}},
        }


class Stream:
    def __init__(self, owner, index):
        self.owner, self.device, self.free_at = owner, torch.device("cuda", index), 0.0
        owner.streams.append(self)

    def record_event(self):
        return self.owner.job_event(self)

    def wait_event(self, event):
        self.free_at = max(self.free_at, event.runs_at)

    def wait_stream(self, other):
        self.free_at = max(self.free_at, other.free_at)

    def synchronize(self):
        self.owner.synchronise("Stream.synchronize")


class Event:
    def __init__(self, enable_timing=False):
        self.timing, self.runs_at, self.device = enable_timing, None, None
        self.owner.calls["Event"] += 1

    def record(self, stream=None):
        self.owner.use("record")
        stream = stream or self.owner.current_stream()
        if self.device not in (None, stream.device):
            self.owner.violate("an event was recorded on a second device")
        self.device, self.runs_at = stream.device, max(stream.free_at, self.owner.now())

    def query(self):
        self.owner.use("query")
        self.owner.polling_threads.add(threading.get_ident())
        return self.runs_at is None or self.runs_at <= self.owner.now()

    def elapsed_time(self, end):
        self.owner.use("elapsed_time")
        for event in (self, end):
            if not event.timing or event.runs_at is None or event.runs_at > self.owner.now():
                self.owner.violate("elapsed_time before completion")
        if self.device != end.device:
            self.owner.violate("elapsed_time across devices")
        milliseconds = (end.runs_at - self.runs_at) * self.owner.rate * 1000
        return struct.unpack("f", struct.pack("f", milliseconds))[0]

    def synchronize(self):
        self.owner.synchronise("Event.synchronize")


class Graph:
    seconds = 0.0

    def capture_begin(self):
        self.stream, self.owner.capture = self.owner.current_stream(), self

    def capture_end(self):
        self.owner.capture = None

    def replay(self):
        self.owner.launch(self.seconds)

    def pool(self):
        return self


class DeviceTensor(torch.Tensor):
    """Reading it synchronises. A non-blocking copy may be read once its stream gets that far."""

    READS = frozenset({"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__index__"})
    READS |= {"__float__", "__repr__", "__iter__", "nonzero"}
    owner = None
    ready_at = math.inf

    @classmethod
    def on(cls, owner, tensor):
        cls.owner = owner
        return tensor.as_subclass(cls)

    @property
    def device(self):
        return self.owner.current_stream().device

    def to(self, device, non_blocking=False):
        if not non_blocking:
            self.owner.violate("a blocking copy synchronised")
        copy = self.clone()
        copy.ready_at = self.owner.current_stream().free_at
        return copy

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in cls.READS and args[0].ready_at > cls.owner.now():
            cls.owner.violate(f"{function.__name__} of a device tensor synchronised")
        return super().__torch_function__(function, types, args, kwargs)
