import errno
import os
import threading
import time
from io import FileIO

import rollout_prof as rp
from rollout_prof.analysis.summary import summarise
from rollout_prof.record import session
from rollout_prof.store import writer
from rollout_prof.store.format import Batch
from tests.support import row


def steps(count):
    for _ in range(count):
        with rp.step(), rp.phase("work"):
            time.sleep(0.02)


def test_a_disk_that_fills_and_clears_warns_once_and_loses_nothing(tmp_path, monkeypatch, caplog):
    full = threading.Event()

    class Filling(FileIO):
        def write(self, data):
            if full.is_set():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[:100])

    monkeypatch.setattr(writer, "FileIO", Filling)
    monkeypatch.setattr(writer, "RETRY_S", 0.01)
    with rp.profile(tmp_path):
        steps(3)
        full.set()
        while not caplog.records:
            steps(1)
        steps(3)
        full.clear()
        count = rp.metrics()["rollout_prof/step"] + 1
    assert ["No space left" in record.message for record in caplog.records] == [True]
    assert row(summarise(tmp_path, warmup=0), "work")["calls"] == count


def test_a_write_that_never_returns_holds_up_neither_steps_nor_stop(tmp_path, monkeypatch, caplog):
    release = threading.Event()

    class Stuck(FileIO):
        def write(self, data):
            release.wait()
            return len(data)

    monkeypatch.setattr(writer, "FileIO", Stuck)
    monkeypatch.setattr(session, "DISK_DEADLINE_S", 0.2)
    with rp.profile(tmp_path):
        steps(5)
        assert rp.metrics()["rollout_prof/step"] == 4
    release.set()
    assert "do not return" in caplog.text
    for thread in threading.enumerate():
        if thread.name == "rollout-prof-writer":
            thread.join()


def test_the_backlog_is_bounded_and_detail_goes_first(monkeypatch):
    monkeypatch.setattr(writer, "DETAIL_BACKLOG_BYTES", 20_000)
    monkeypatch.setattr(writer, "MAX_BACKLOG_BYTES", 30_000)
    essentials, detail = Batch(), Batch()
    detail.tables["spans"].frombytes(os.urandom(8_000))
    warnings = []
    log = writer.Writer("/dev/null/log", lambda topic, message: warnings.append(message))
    for _ in range(10_000):
        log.put(essentials, detail)
    sizes = [len(frames) for frames in log._backlog]
    log.close(5)
    assert sum(sizes) < 31_000
    assert sum(size > 8_000 for size in sizes) == 3
    assert len(sizes) > 100
    assert any("recording ends here" in message for message in warnings)
