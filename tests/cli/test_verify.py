"""`--verify` and `--diff`."""

import shlex
import subprocess

import pytest

MODEL = """
def net(w, x):
    größe = (w * x).exp()
    größe += 1
    return größe.sum()
"""
TRAIN = """
import atexit, os, pathlib, sys, torch
from model import net
def main():
    w = torch.randn(3, requires_grad=True)
    while True:
        print("training")
        net(w, {data}).backward()
        {then}
if __name__ == '__main__':
    sys.exit(main())
"""


def verified(project, data="torch.randn(3)", then=""):
    project.write(model=MODEL, train=TRAIN.format(data=data, then=then))
    (project.folder / "best.pt").write_text("precious")
    before = project.files()
    done = project.check("--verify", "--json", "report.json", "train.py")
    assert (done.returncode, done.stdout) == (1, "training\n")
    fix = project.report()["fix"]
    (project.folder / "report.json").unlink()
    assert project.files() == before
    return fix


@pytest.mark.parametrize(
    "then",
    [
        "",
        "open('new.pt', 'w').close(); os._exit(0)",
        "torch.save(w, 'best.pt')",
        "torch.multiprocessing.get_context('spawn').Pool(1).apply(os.remove, ['best.pt'])",
        "atexit.register(pathlib.Path('best.pt').unlink); return 0",
    ],
)
def test_an_unseeded_script_is_verified_and_no_file_changes(project, then):
    assert verified(project, then=then)["verified"] is True


def test_numbers_that_never_repeat_refute_nothing(project):
    fix = verified(project, data="__import__('random').SystemRandom().random()")
    assert (fix["verified"], fix["ran_clean"]) == (None, True)


def test_a_later_error_is_named(project):
    fix = verified(project, then="undefined")
    assert fix["verified"] is False and "NameError" in fix["verification"]


def test_a_trial_that_dies_verifies_nothing(project):
    fix = verified(project, then="os.kill(os.getpid(), 9)")
    assert fix["verified"] is None and "status -9" in fix["verification"]


def git(folder, *arguments):
    subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("is_repository", "header", "encoding", "newline"),
    [(True, "# coding: latin-1", "latin-1", "\r\n"), (False, "#", "utf-8-sig", "\n")],
)
def test_git_applies_the_patch(project, is_repository, header, encoding, newline):
    def saved(text):
        return (header + text.rstrip()).replace("\n", newline).encode(encoding)

    for name in ("tools", "my nets"):
        (project.folder / name).mkdir()
    model = project.folder / "my nets" / "model.py"
    model.write_bytes(saved(MODEL))
    train = "import sys; sys.path.append('../my nets')" + TRAIN.format(data=1, then="")
    project.write(**{"tools/train": train})
    if is_repository:
        git(project.folder, "init")
    done = project.check("--diff", "fix.patch", "train.py", within="tools")
    assert model.read_bytes() == saved(MODEL)
    git(project.folder / "tools", *shlex.split(done.stderr.split("To apply it: git ")[1]))
    assert model.read_bytes() == saved(MODEL.replace("größe += 1", "größe = größe + 1"))


def test_without_a_fix_no_old_patch_is_left(project):
    project.write(train="pass")
    (project.folder / "fix.patch").write_text("from an earlier run")
    done = project.check("--diff", "fix.patch", "train.py")
    assert project.read("fix.patch") == "" and "no recommended fix" in done.stderr
