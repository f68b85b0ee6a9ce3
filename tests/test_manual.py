import re

import rollout_prof as rp
from rollout_prof.analysis.summary import summarise
from tests.support import FIXTURES, ROOT


def names_in(page):
    return set(re.findall(r"`(\w+)(?:\[\])?`", (ROOT / "docs" / page).read_text()))


def keys_of(value):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item)}
    if not isinstance(value, dict):
        return set()
    inner = [item for key, item in value.items() if not key.endswith(("by_dtype", "versions"))]
    return set(value) | keys_of(inner)


def test_every_column_is_listed():
    run = rp.load(FIXTURES / "format-1")
    for table in (run.steps, run.phases, run.rollouts, run.sequences, run.collectives):
        assert set(table.columns) - names_in("python.md") == set()


def test_every_json_key_is_listed():
    assert keys_of(summarise(FIXTURES / "format-1")) - names_in("report.md") == set()


def test_every_link_leads_to_a_file():
    for page in (ROOT / "README.md", ROOT / "reports" / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
