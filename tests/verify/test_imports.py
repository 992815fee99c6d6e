"""A module that only a trial gets to works afterwards as if there had been no trial."""

import sys
import textwrap

import pytest

from tests.verify.test_harmless import FAULT

SETS_ITSELF_UP = """
    import os, subprocess, sys
    import sound.codecs
    os.makedirs("cache", exist_ok=True)
    subprocess.run([sys.executable, "-c", ""], check=True)
    STREAM = sys.stderr
    def play():
        open("cache/played", "w").close()
        return sound.codecs.COUNT
"""


@pytest.fixture
def install(notebook, tmp_path, monkeypatch):
    def write(folder, path, text=""):
        file = tmp_path / folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        monkeypatch.syspath_prepend(tmp_path / folder)

    monkeypatch.chdir(tmp_path)
    notebook.run("w = torch.ones(3, requires_grad=True)")
    yield write
    for name in ("sound", "sound.codecs", "player"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("folder", ["site-packages", "project"])
@pytest.mark.parametrize(
    "line", ["import sound", "import importlib; importlib.import_module('sound')"]
)
def test_a_trial_ends_before_the_cell_imports_a_further_module(notebook, install, folder, line):
    install(folder, "sound/codecs.py", "COUNT = 3")
    install(folder, "sound/__init__.py", SETS_ITSELF_UP)
    assert notebook.check(FAULT + line, "--verify").fix.verified
    assert "sound.codecs" not in sys.modules
    notebook.run("import sound")
    assert notebook["sound.play(), sound.STREAM"] == (3, sys.stderr)


def test_what_a_library_loads_on_first_use_is_loaded_whole(notebook, install):
    install("site-packages", "sound/codecs.py", "COUNT = 3")
    install("site-packages", "sound/__init__.py", SETS_ITSELF_UP)
    install("site-packages", "player.py", "def load():\n import sound\n return sound")
    notebook.run("import player")
    fix = notebook.check(FAULT + "player.load()", "--verify").fix
    assert fix.verified and "for 1 backward pass" not in fix.verification
    assert notebook["player.load().play()"] == 3


def test_the_users_module_is_guarded_when_a_library_loads_it(notebook, install, tmp_path):
    (tmp_path / "model").write_text("trained")
    install("project", "sound.py", "open('model', 'w').close()")
    install("site-packages", "player.py", "def load():\n import sound")
    notebook.run("import player")
    assert notebook.check(FAULT + "player.load()", "--verify").fix.verified
    assert (tmp_path / "model").read_text() == "trained"


@pytest.mark.parametrize("module", ["missing", "sound"])
def test_an_import_that_the_real_run_did_without_ends_no_trial(notebook, install, module):
    install("site-packages", "sound.py", "raise ImportError('no sound card')")
    cell = f"try:\n    import {module}\nexcept ImportError:\n    pass\n{FAULT}"
    assert notebook.check(cell, "--verify").fix.verified
