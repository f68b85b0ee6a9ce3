import csv
import io
import json

import pytest
from markdown_it import MarkdownIt

import rollout_prof as rp
from rollout_prof.render import text
from tests.support import FIXTURES, assert_perfetto_reads, cli, slices_by_track, trace_of

RUN = FIXTURES / "format-1"
NAMES = [
    "[bold red]x[/]",
    "<img src=x onerror=y>",
    "a|b *c* `d` _e_",
    "[f](http://g.example)",
    "=cmd()",
    "line\nbreak\x1b[31m",
    "\udcff 奖励",
    "long " * 30,
]


@pytest.fixture
def odd_names(tmp_path, clock):
    with rp.profile(tmp_path / "run", role="[/]<b>"):
        for name in NAMES:
            with rp.phase(name, note=name):
                clock.sleep(1)
    return tmp_path / "run"


def report(run, *options):
    result = cli("report", run, *options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_json_has_the_promised_keys_and_null_for_what_was_not_measured():
    found = json.loads(report(RUN, "--format", "json"))
    assert found["schema"] == 1
    assert {"measured", "warmup", "mean_s"} <= set(found["steps"])
    assert {"role", "steps", "unattributed_per_step_s"} <= set(found["roles"][0])
    assert {"role", "rank", "host", "timer", "state"} <= set(found["processes"][0])
    times = {"per_step_s", "self_per_step_s", "host_per_step_s", "share"}
    assert {"role", "path", "label", "calls", *times} <= set(found["phases"][0])
    assert set(found["tokens"]) == {"prompt", "generated", "padding", "generated_per_s"}
    split = {"bytes_by_dtype", "transfer_per_step_s", "wait_per_step_s"}
    assert {"role", "path", "op", "calls", *split} <= set(found["collectives"][0])
    assert found["device"] == {"busy_s": None, "span_s": None}


def test_csv_has_the_figures_of_json():
    found = json.loads(report(RUN, "--format", "json"))
    *rows, rest = csv.DictReader(io.StringIO(report(RUN, "--format", "csv")))
    assert [(r["path"], float(r["per_step_s"])) for r in rows] == [
        ("/".join(phase["path"]), phase["per_step_s"]) for phase in found["phases"]
    ]
    assert float(rest["self_per_step_s"]) == found["unattributed_per_step_s"]


def test_all_shows_the_small_phases():
    assert "Not shown" in report(RUN)
    assert "Not shown" not in report(RUN, "--all")


def test_names_stay_text_in_the_terminal(odd_names):
    table = report(odd_names)
    assert "[bold red]x[/]" in table
    assert r"line\nbreak\x1b[31m" in table
    assert "…" not in table
    assert max(map(len, table.splitlines())) <= 80


def test_names_stay_text_in_markdown(odd_names):
    tokens = MarkdownIt("commonmark").enable("table").parse(report(odd_names, "--format", "md"))
    inline = [child for token in tokens if token.type == "inline" for child in token.children]
    assert {child.type for child in inline} == {"text"}
    assert set(NAMES[:5]) <= {child.content for child in inline}


def test_names_stay_text_in_csv(odd_names):
    found = [
        row["path"] for row in csv.DictReader(io.StringIO(report(odd_names, "--format", "csv")))
    ]
    assert found[:5] == [*NAMES[:4], "'=cmd()"]
    assert len(found) == len(NAMES) + 1


def test_names_stay_text_in_the_trace(odd_names, tmp_path):
    (spans,) = slices_by_track(trace_of(odd_names, tmp_path / "trace.json")).values()
    assert [span["name"] for span in spans[:5]] == NAMES[:5]
    assert_perfetto_reads(tmp_path / "trace.json")


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [
        (None, "not measured"),
        (0.9996, "1 s"),
        (0.01234, "12.3 ms"),
        (1234.5, "1,234 s"),
        (1e-8, "<1 us"),
    ],
)
def test_durations(seconds, shown):
    assert text.duration(seconds) == shown
