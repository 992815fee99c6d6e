import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from inplace_magic.verify.files.guard import WouldHarmFile, guarding_files, recording_files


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


CHANGES = {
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
