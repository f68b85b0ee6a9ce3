"""The package as users install it, run outside the checkout."""

import shutil
import sys
import zipfile

import pytest

from tests.support import FIXTURES, ROOT, python, run

PIP = (sys.executable, "-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")
MAIN = """
import sys, rollout_prof
assert rollout_prof.__file__.startswith(sys.argv.pop(1)), rollout_prof.__file__
from rollout_prof.cli.main import main
main()
"""


def succeeds(result):
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "rollout_prof", folder / "rollout_prof")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(requirement, folder):
    succeeds(run(*PIP, "install", *OFFLINE, "--target", folder / "site", requirement))
    assert (folder / "site" / "bin" / "rollout-prof").exists()

    def program(*arguments, prelude=""):
        site = str(folder / "site")
        return python(prelude + MAIN, site, *arguments, env={"PYTHONPATH": site}, cwd=folder)

    return program


def test_a_wheel_runs_the_demo(source, tmp_path):
    succeeds(run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source))
    (wheel,) = tmp_path.glob("*.whl")
    assert "rollout_prof/py.typed" in zipfile.ZipFile(wheel).namelist()
    assert "rollout" in succeeds(install(wheel, tmp_path)("demo", "--steps", 2)).stdout


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_an_install_from_git_reports_and_traces_without_torch(source, tmp_path):
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        succeeds(run(*git, *command))
    program = install(f"git+file://{source}", tmp_path)
    no_torch = "import sys; sys.modules.update(torch=None, deepspeed=None, transformers=None)"
    assert "Step" in succeeds(program("report", FIXTURES / "format-1", prelude=no_torch)).stdout
    succeeds(program("trace", FIXTURES / "format-1", "-o", "trace.json", prelude=no_torch))
    refused = program("demo", prelude=no_torch)
    assert (refused.returncode, "needs torch" in refused.stderr) == (2, True)
