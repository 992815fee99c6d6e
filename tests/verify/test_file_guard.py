import ctypes
import errno
import importlib
import json
import logging
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from inplace_magic.verify.files import guard, listing
from inplace_magic.verify.files.backup import Backup, left_over
from inplace_magic.verify.files.guard import WouldHarmFile, accounting_for_files, guarding_files
from inplace_magic.verify.files.record import recording_files
from inplace_magic.verify.outcome import CannotRun


def in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(Path("run/model").write_text, "new").result()


def through_a_link():
    os.symlink("run/model", "latest")
    Path("latest").write_text("new")


def replaced_by_a_new_file():
    Path("draft").write_text("new")
    os.replace("draft", "run/model")


def saved_as_an_array():
    with open(b"run/model", "wb") as file:
        np.save(file, np.ones(2))


def saved_as_a_trace():
    with torch.profiler.profile() as profile:
        torch.ones(1)
    profile.export_chrome_trace("run/model")


def updated_in_place():
    with open("run/model", "r+") as file:
        file.write("X")


def mapped():
    np.memmap("run/model", mode="r+")[0] = 0


def written_in_c(path="run/model"):
    libc = ctypes.CDLL(None)
    libc.close(libc.creat(path.encode(), 0o644))


def copied_as_on_windows():
    sys.audit("_winapi.CopyFile2", "run/notes", "run/model", 0)
    written_in_c()


CHANGES = {
    "r+": updated_in_place,
    "memory map": mapped,
    "copy2 on Windows": copied_as_on_windows,
    "write": lambda: Path("run/model").write_text("new"),
    "bytes path": saved_as_an_array,
    "truncate": lambda: os.truncate("run/model", 0),
    "remove": lambda: os.remove("run/model"),
    "rmtree": lambda: shutil.rmtree("run", ignore_errors=True),
    "move the folder": lambda: shutil.move("run", "elsewhere"),
    "copy over": lambda: shutil.copy("run/notes", "run/model"),
    "replace": replaced_by_a_new_file,
    "link": through_a_link,
    "thread": in_a_thread,
    "torch.save": lambda: torch.save(torch.ones(1), Path("run/model")),
    "safetensors": lambda: save_file({"w": torch.ones(1)}, "run/model"),
    "tokenizers": lambda: Tokenizer(models.BPE()).save("run/model"),
    "profiler": saved_as_a_trace,
}


def disk():
    return {str(path): path.is_dir() or path.read_bytes() for path in Path().rglob("*")}


def lay_out():
    for path in Path().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    Path("run").mkdir()
    Path("run/model").write_text("trained")
    Path("run/notes").write_text("notes")
    return disk()


@pytest.fixture
def before(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lay_out()


@pytest.mark.parametrize("name", CHANGES)
def test_a_trial_ends_before_it_changes_what_the_real_run_left_alone(before, name):
    with pytest.raises(WouldHarmFile, match="run"), guarding_files(set()):
        CHANGES[name]()
    assert disk() == before


@pytest.mark.parametrize("name", CHANGES)
def test_what_the_real_run_changed_is_open_to_a_trial_and_is_put_back(before, name):
    with recording_files() as touched:
        CHANGES[name]()
    lay_out()
    with guarding_files(set(json.loads(json.dumps(sorted(touched))))):
        CHANGES[name]()
        assert disk() != before
    assert disk() == before


def test_a_trial_may_rotate_its_own_checkpoints_and_leaves_none(before):
    with guarding_files(set()):
        for step in range(3):
            draft = tempfile.mkdtemp(dir="run")
            torch.save(step, f"{draft}/weights")
            os.rename(draft, f"run/step-{step}")
            shutil.rmtree(f"run/step-{step - 1}", ignore_errors=True)
        assert torch.load("run/step-2/weights") == 2
    assert disk() == before


def test_reading_and_devices_are_free(before):
    with guarding_files(set()), open(os.devnull, "w") as nowhere:
        nowhere.write(Path("run/model").read_text())
        os.makedirs("run", exist_ok=True)
    assert disk() == before


def test_only_programs_that_the_real_run_started_are_started(before):
    with recording_files() as touched:
        subprocess.run([sys.executable, "-V"], check=True)
    with guarding_files(touched):
        subprocess.run([sys.executable, "-V"], check=True)
        with pytest.raises(WouldHarmFile, match="started `rm -r run`"):
            os.system("rm -r run")
    assert disk() == before


def test_a_thread_that_was_running_already_is_left_to_its_work(before):
    go = threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and Path("run/model").write_text("newer"))
    thread.start()
    with guarding_files(set()):
        go.set()
        thread.join()
    assert Path("run/model").read_text() == "newer"


@pytest.mark.parametrize("reach", [lambda path: os.link(path, "twin"), sqlite3.connect])
def test_a_trial_gets_no_unwatched_way_into_an_old_file(before, reach):
    with pytest.raises(WouldHarmFile, match="model"), guarding_files(set()):
        reach("run/model")


def test_a_trial_may_make_the_real_runs_folder_again_but_only_once(before):
    with recording_files() as touched:
        os.makedirs("new/logs")
    with guarding_files(touched):
        os.makedirs("new/logs")
        for existing in ("new/logs", "run"):
            with pytest.raises(FileExistsError):
                Path(existing).mkdir()
    assert Path("new/logs").is_dir()


def test_a_native_writer_is_followed_though_it_is_imported_late(before, monkeypatch):
    Path("cv2.py").write_text(
        "import ctypes\ndef imwrite(path, image): ctypes.CDLL(None).creat(path.encode(), 0o644)"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "cv2", raising=False)
    finders = list(sys.meta_path)
    with pytest.raises(WouldHarmFile, match="model"), guarding_files(set()):
        importlib.import_module("cv2").imwrite("run/model", None)
    assert not hasattr(sys.modules.pop("cv2").imwrite, "__wrapped__") and sys.meta_path == finders
    assert Path("run/model").read_text() == "trained"


def test_a_file_too_large_to_copy_is_not_opened_for_update(before, monkeypatch):
    monkeypatch.setattr(guard, "MOST_UPDATED_BYTES", 3)
    touched = {os.path.realpath("run/model")}
    with pytest.raises(WouldHarmFile, match="too large"), guarding_files(touched):
        mapped()
    assert disk() == before


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_trial_ends_if_there_is_no_room_for_the_copy(before, monkeypatch):
    monkeypatch.setattr(shutil, "copy2", full_disk)
    touched = {os.path.realpath("run/model")}
    with pytest.raises(WouldHarmFile, match="No space left"), guarding_files(touched):
        CHANGES["write"]()
    assert disk() == before


def test_a_copy_that_cannot_be_put_back_stays_and_is_named(before, monkeypatch):
    touched, told = {os.path.realpath("run/model")}, []
    with accounting_for_files(touched, told.append), guarding_files(touched):
        CHANGES["write"]()
        monkeypatch.setattr(shutil, "copyfile", full_disk)
    (copy,) = Path().glob(".inplace_magic-*/*-model")
    assert copy.read_text() == "trained" and len(told) == 1
    assert f"copy `{copy}` to `run/model`" in told[0]


def test_the_first_copy_counts_when_two_processes_keep_a_file(before):
    path = os.path.realpath("run/model")
    first = Backup.under(Path.cwd())
    first.keep(path)
    CHANGES["write"]()
    Backup(first.folder).keep(path)
    assert len(list(left_over(Path.cwd()))) == 1
    Backup(first.folder).put_back()
    assert disk() == before


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_is_guarded_for_the_length_of_the_trial(before, method):
    model, notes = Path("run/model"), Path("run/notes")
    touched = {os.path.realpath(model)}
    with pytest.raises(CannotRun, match=r"notes` in a worker"), guarding_files(touched):
        pool = multiprocessing.get_context(method).Pool(1)
        pool.starmap(Path.write_text, [(model, "new"), (Path("new"), "new")])
        Path("new").unlink()
        with pytest.raises(guard.RefusedInWorker):  # a trial takes this as its error
            pool.apply(notes.unlink)
    with pool:
        assert disk() == before
        pool.apply(notes.unlink)
    assert not notes.exists()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_what_a_worker_writes_in_the_real_run_is_recorded(before):
    with recording_files() as touched, multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(Path("log").write_text, ["line"])
    assert os.path.realpath("log") in touched


def test_a_trial_leaves_the_loggers_as_they_were(before):
    logger = logging.getLogger("test_file_guard")

    def set_up():
        for old in list(logger.handlers):
            logger.removeHandler(old)
            old.close()
        logger.addHandler(logging.FileHandler("train.log", mode="w"))

    with recording_files() as touched:
        set_up()
    logger.error("before")
    with guarding_files(touched):
        set_up()
    logger.error("after")
    logger.handlers.pop().close()
    assert (Path("train.log").read_text(), logger.handlers) == ("before\nafter\n", [])


def test_a_file_that_a_trial_leaves_open_no_longer_reaches_the_disk(before):
    with guarding_files({os.path.realpath("run/notes")}):
        kept = open("run/notes", "w")  # noqa: SIM115
        kept.write("buffered")
    with kept:
        kept.write("later")
    assert disk() == before


def test_what_changes_behind_the_guard_is_named(before):
    told = []
    with accounting_for_files(set(), told.append), guarding_files(set()):
        written_in_c("run/model")
        written_in_c("run/new")
        ctypes.CDLL(None).unlink(b"run/notes")
        Path("heard").write_text("and so removed")
    assert len(told) == 1
    assert "changed `run/model`, deleted `run/notes` and made `run/new`" in told[0]


@pytest.mark.parametrize(("path", "may_be_lost"), [("run/model", True), ("run/new", False)])
def test_only_a_file_that_was_there_before_may_be_lost(before, path, may_be_lost):
    told = []
    with accounting_for_files(set(), told.append):
        written_in_c(path)
    assert ("may be lost" in told[0]) == may_be_lost


@pytest.mark.parametrize(
    ("statement", "is_named"),
    [("delete from runs", True), ("insert into runs values (2)", True), ("select 1", False)],
)
def test_the_real_runs_database_is_named_if_a_trial_changes_it(before, statement, is_named):
    def run(script):
        with closing(sqlite3.connect("runs.db")) as database, open("log", "a") as log:
            database.executescript(script)
            log.write("appended")

    with recording_files() as touched:
        run("create table runs (step); insert into runs values (1)")
    os.utime("runs.db", (0, 0))  # the clock may not tick between the runs
    told = []
    with accounting_for_files(touched, told.append), guarding_files(touched):
        run(statement)
    assert ["changed `runs.db`." in words for words in told] == [True] * is_named


def test_a_folder_that_is_too_large_to_compare_is_named_and_hides_no_other(before, monkeypatch):
    monkeypatch.setattr(listing, "MOST_IN_A_FOLDER", 2)
    Path("images").mkdir()
    for name in "abc":
        Path("images", name).touch()
    told = []
    with accounting_for_files(set(), told.append):
        written_in_c()
    assert "changed `run/model`." in told[0] and "in `images` are too many" in told[1]
