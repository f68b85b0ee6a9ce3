import random
import struct
import time
import zlib

import pytest

import rollout_prof as rp
from rollout_prof.analysis.summary import summarise
from rollout_prof.store import format
from rollout_prof.store.reader import RunError, read_log
from tests.support import FIXTURES, assert_adds_up, row, slices_by_track, trace_of


@pytest.fixture
def log(tmp_path, clock):
    with rp.profile(tmp_path / "whole"):
        for _ in range(4):
            with rp.step(), rp.phase("work"):
                clock.sleep(1)
            time.sleep(0.05)  # lets each step have a frame of its own
    return next((tmp_path / "whole").iterdir()).read_bytes()


def read(folder, data):
    (folder / "log.rplog").write_bytes(data)
    return summarise(folder / "log.rplog", warmup=0)


def test_a_log_cut_at_any_byte_gives_its_whole_steps_or_a_message(tmp_path, log):
    counts = []
    for size in range(0, len(log), 3):
        try:
            report = read(tmp_path, log[:size])
        except RunError as error:
            assert "log.rplog" in str(error)
            continue
        assert report["steps"]["mean_s"] in (None, 1)
        counts.append(report["steps"]["measured"])
    assert counts == sorted(counts)
    assert set(counts) >= {1, 2, 3, 4}


def test_a_flipped_bit_is_reported_and_never_misread(tmp_path, log):
    chance = random.Random(0)
    for position in range(0, len(log), 5):
        damaged = bytearray(log)
        damaged[position] ^= 1 << chance.randrange(8)
        try:
            report = read(tmp_path, damaged)
        except RunError as error:
            assert "log.rplog" in str(error)
            continue
        assert report["steps"]["mean_s"] in (None, 1)
        assert report["warnings"]


def frame(body):
    body = zlib.compress(body)
    return struct.pack("<II", len(body), zlib.crc32(body)) + body


def test_records_and_tables_from_a_later_release_are_passed_over(tmp_path, log):
    extra = frame(b'{"records":{"novel":[1]},"tables":{"novel":1}}\n' + bytes(8))
    report = read(tmp_path, log + extra)
    assert (report["steps"]["measured"], report["warnings"]) == (4, [])


def test_records_that_do_not_fit_together_are_damage(tmp_path, log):
    no_such_node = bytes([0, 1, 99, 1, 1]) + bytes(35)
    with pytest.raises(RunError, match="is damaged"):
        read(tmp_path, log + frame(b'{"records":{},"tables":{"totals":5}}\n' + no_such_node))


def test_a_frame_past_the_size_limit_is_refused(tmp_path, log, monkeypatch):
    monkeypatch.setattr(format, "MAX_FRAME_BYTES", 100_000)
    (tmp_path / "log.rplog").write_bytes(log + frame(b" " * 200_000))
    assert f"damaged at byte {len(log):,}" in read_log(tmp_path / "log.rplog").damage


def test_a_run_of_format_1_opens_whole(tmp_path):
    report = summarise(FIXTURES / "format-1")
    assert report["warnings"] == []
    assert [process["timer"] for process in report["processes"]] == ["cuda", "hip"]
    assert (report["steps"]["measured"], row(report, "rollout/decode")["calls"]) == (2, 92)
    assert row(report, "rollout/decode")["mean_s"] == pytest.approx(0.075, rel=0.01)
    assert report["tokens"]["generated"] + report["tokens"]["padding"] == 2 * 2 * 32 * 24
    assert report["memory"]["kind"] == "allocated"
    assert_adds_up(report)
    tracks = slices_by_track(trace_of(FIXTURES / "format-1", tmp_path / "trace.json"))
    assert len(tracks["trainer rank 1", "steps"]) == 3
