"""What becomes of the user's files when a hidden run is killed, has workers, or has no room."""

import os
import signal
import time

import pytest

FAULT = """
h = torch.ones(3, requires_grad=True).exp()
h += 1
h.sum().backward()
"""
# The run after the edit overwrites the checkpoint, gives its process id, and waits.
WAITING = f"""
import os, pathlib, time, torch
checkpoint = pathlib.Path("last.pt")
is_later = checkpoint.exists()
checkpoint.write_text("from the start" if is_later else "trained")
with open("pid", "a") as file:
    file.write(f"{{os.getpid()}}\\n" if is_later else "")
if is_later:
    pathlib.Path("new.pt").touch()
    time.sleep(200)
{FAULT}"""


def hidden_run(project):
    """Start `--fix`, and return its process and the hidden run's id once that is waiting."""
    project.write(train=WAITING)
    process = project.start("-m", "inplace_magic", "--fix", "train.py")
    while not (project.folder / "new.pt").exists():
        assert process.poll() is None, project.finish(process).stderr
        time.sleep(0.05)
    return process, int(project.read("pid"))


def assert_as_the_first_run_left_it(project):
    assert (project.read("last.pt"), project.read("train.py")) == ("trained", WAITING)
    assert sorted(os.listdir(project.folder)) == ["last.pt", "pid", "train.py"]


def test_a_closed_terminal_loses_nothing(project):
    process, _ = hidden_run(project)
    os.killpg(process.pid, signal.SIGHUP)
    assert project.finish(process).returncode == -signal.SIGHUP
    assert_as_the_first_run_left_it(project)


def test_a_killed_hidden_run_loses_nothing_and_is_no_success(project):
    process, child = hidden_run(project)
    os.kill(child, signal.SIGKILL)
    done = project.finish(process)
    assert done.returncode != 0 and "killed by SIGKILL" in done.stderr
    assert_as_the_first_run_left_it(project)


def test_after_all_is_killed_the_next_start_says_what_to_restore(project):
    process, _ = hidden_run(project)
    os.killpg(process.pid, signal.SIGKILL)
    project.finish(process)
    project.write(other="pass")
    said = project.check("other.py").stderr
    for name, content in {"last.pt": "trained", "train.py": WAITING}.items():
        (copy,) = project.folder.glob(f".inplace_magic-*/*-{name}")
        assert copy.read_text() == content
        assert f"copy `{copy.relative_to(project.folder)}` to `{name}`" in said
    assert "also made `new.pt`" in said


def test_a_spawned_loader_may_log_and_a_write_in_c_is_named(project):
    project.write(
        train="""
        import ctypes, torch
        class Images(torch.utils.data.Dataset):
            def __len__(self):
                return 1
            def __getitem__(self, index):
                with open("skipped.log", "a") as log:
                    print(index, file=log)
                return torch.ones(3)
        if __name__ == "__main__":
            for x in torch.utils.data.DataLoader(
                Images(), num_workers=1, multiprocessing_context="spawn"
            ):
                h = x.requires_grad_().exp()
                h += 1
                h.sum().backward()
            ctypes.CDLL(None).creat(b"results.bin", 0o644)
        """
    )
    (project.folder / "results.bin").write_text("old")
    done = project.check("--fix", "train.py")
    assert done.returncode == 0 and "applied 1 fix" in done.stderr
    assert done.stderr.count("changed `results.bin`.") == 1
    assert "Exception ignored" not in done.stderr


def test_a_database_that_a_hidden_run_changes_is_named_once(project):
    opening = (
        "import sqlite3, torch\n"
        "database = sqlite3.connect('runs.db')\n"
        "database.executescript('drop table if exists runs; create table runs (step)')\n"
    )
    project.write(train=opening + FAULT)
    done = project.check("--fix", "train.py")
    assert done.returncode == 0 and done.stderr.count("changed `runs.db`.") == 1


def test_the_guard_can_begin_in_the_middle_of_a_run(project):
    project.write(
        train="""
        import multiprocessing, os, pathlib, tempfile, numpy
        from inplace_magic.cli.rerun import containment
        scores = numpy.memmap("scores", mode="w+", shape=2)
        scores[0] = 1
        state = open("state", "r+")
        state.write("1")
        state.flush()
        pool = multiprocessing.get_context("fork").Pool(1)
        with tempfile.TemporaryDirectory(dir="."):
            containment.begin()
        scores[1] = 2
        state.write("2")
        state.close()
        pool.apply(pathlib.Path("new").touch)
        try:
            pool.apply(os.remove, ["best.pt"])
        except Exception as error:
            print(error)
        """
    )
    for name in ("state", "best.pt"):
        (project.folder / name).write_text("00")
    done = project.check("--verify", "train.py")
    assert "best.pt` in a worker process" in done.stdout
    left = {path.name: path.read_bytes() for path in project.folder.iterdir()}
    del left["train.py"]
    assert left == {"scores": b"\1\0", "state": b"10", "best.pt": b"00"}


@pytest.mark.parametrize("room", [0, 1500])
def test_a_full_disk_still_gives_the_report(project, room):
    project.write(
        train=f"import torch{FAULT}",
        limited=f"""
        import os, resource, sys
        resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
        os.execv(sys.executable, [sys.executable, "-B", "-m", "inplace_magic", "--fix", "train.py"])
        """,
    )
    before = project.files()
    done = project.python("limited.py")
    assert "error[saved-modified]" in done.stderr and "cannot be run again" in done.stderr
    assert "modified by an inplace operation" in done.stderr
    assert "Traceback" not in done.stderr and (done.returncode, project.files()) == (1, before)
