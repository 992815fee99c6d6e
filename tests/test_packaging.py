"""The project installs from a wheel and from git, and runs from outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

COLAB = {"torch": "2.11.0", "ipython": "7.34.0", "rich": "13.9.4"}
MAIN_JOB = """
import IPython, inplace_magic
shell = IPython.InteractiveShell.instance()
shell.run_cell("%load_ext inplace_magic\\nimport torch")
shell.run_cell("w = torch.ones(1, requires_grad=True)")
shell.run_cell("%%autograd_check\\ny = w.exp()\\ny += 1\\ny.backward()")
print(inplace_magic.__file__, len(inplace_magic.last_report()._repr_mimebundle_()["text/html"]))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_colabs_versions_satisfy_every_requirement():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        assert COLAB[requirement.name] in requirement.specifier


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_does_the_main_job(tmp_path, route):
    copy, target = tmp_path / "project", tmp_path / "installed"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    pip = [sys.executable, "-m", "pip"]
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (source,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            run(*git, *arguments)
        source = f"git+{copy.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", target, source)
    printed = run(
        sys.executable, "-c", MAIN_JOB, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(target)}
    )
    assert "3 + y = y + 1" in printed and str(target) in printed
    assert (target / "inplace_magic" / "py.typed").exists()
