"""`--fix`."""

import os
import signal
import subprocess
import time

import pytest

from inplace_magic.report import EditedSource
from inplace_magic.rewrite import disk

START = "import os, pathlib, sys, torch\nw = torch.ones(3, requires_grad=True)\n"
FAULT = "h = w.exp()\nh += 1\nh.sum().backward()\n"
MENDED = FAULT.replace("h += 1", "h = h + 1")
SILENT = FAULT.replace("h += 1", "h.data += 1")
# Nothing can be rewritten in code that has no source.
HOPELESS = "exec('torch.zeros(1).expand(3).add_(1)')\n"


def fixed(project, body, *flags):
    project.write(train=START + body)
    done = project.check("--fix", *flags, "train.py")
    return done, project.read("train.py").removeprefix(START)


def test_it_goes_from_fault_to_fault_and_spares_other_files(project):
    model = "def net(w):\n    g = w.tanh()\n    g *= 2\n    return g.sum()\n"
    project.write(model=model)
    (project.folder / "best.pt").write_text("precious")
    rest = "from model import net\nfor n in range(60):\n"
    rest += "    (net(w) if n > 50 else w.sum()).backward()\ntorch.save(w, 'best.pt')\n"
    done, text = fixed(project, FAULT + rest, "--json", "report.json", "--diff", "fix.patch")
    assert (done.returncode, text) == (0, MENDED + rest) and "applied 2 fixes" in done.stderr
    assert project.read("model.py") == model.replace("g *= 2", "g = g * 2")
    assert project.read("best.pt") == "precious" and project.report()["findings"] == []
    subprocess.run(["git", "apply", "-R", "fix.patch"], cwd=project.folder, check=True)
    assert (project.read("model.py"), project.read("train.py")) == (model, START + FAULT + rest)


def test_an_endless_script_is_fixed_and_verified(project):
    rest = "while True: w.sum().backward()\n"
    done, text = fixed(project, FAULT + rest, "--verify")
    assert (done.returncode, text) == (0, MENDED + rest) and "match" in done.stderr


def test_a_healthy_script_runs_once(project):
    body = MENDED + "print('ran', file=open('log', 'a'))\n"
    done, text = fixed(project, body)
    assert (done.returncode, text, project.read("log")) == (0, body, "ran\n")


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (FAULT + "undefined\n", 1, "fails with NameError"),
        (FAULT + "os.abort()\n", 1, "ends early"),
        (
            "if os.path.exists('run'): sys.exit()\nos.mkdir('run')\n" + FAULT,
            1,
            "did not get as far",
        ),
        (f"{SILENT}if os.path.exists('run'): {HOPELESS}os.mkdir('run')\n", 0, "not be mended"),
    ],
)
def test_what_fails_is_backed_out(project, body, status, reason):
    done, text = fixed(project, body)
    assert (done.returncode, text) == (status, body)
    assert reason in done.stderr and "no file was changed" in done.stderr


@pytest.mark.parametrize(
    ("refusal", "fault"), [("sys.exit('it exists')", FAULT), ("assert False", "w += 1\n")]
)
def test_no_fix_is_blamed_when_the_first_runs_folder_stops_the_next(project, refusal, fault):
    body = f"if os.path.exists('exp1'): {refusal}\nos.mkdir('exp1')\nw.cos()\n{fault}"
    done, text = fixed(project, body)
    said = " ".join(done.stderr.split())
    assert (done.returncode, text) == (1, body) and said.count("backed out") == 1
    assert "may be stopping it: `exp1`" in said and "--diff FILE" in said
    assert "then fails" not in said


def test_a_choice_is_shown_and_not_taken(project):
    body = (
        "optimizer = torch.optim.SGD([w], 0.1)\n"
        "table = w.exp()\n"
        "for _ in range(3):\n"
        "    optimizer.zero_grad()\n"
        "    (table * w).sum().backward()\n"
        "    optimizer.step()\n"
    )
    done, text = fixed(project, body)
    assert (done.returncode, text) == (1, body) and "--choose N" in done.stderr


def test_a_good_fix_stays_when_the_next_fault_has_none(project):
    done, text = fixed(project, FAULT + HOPELESS)
    assert (done.returncode, text) == (1, MENDED + HOPELESS) and "Not every fault" in done.stderr


@pytest.mark.parametrize("edits_first", [True, False])
def test_a_file_that_changed_meanwhile_is_left_alone(project, edits_first):
    edit = "print('# edited', file=open('model.py', 'a'), flush=True)\n"
    model = "def net(w):\n    return w.exp().add_(1).sum()\n"
    project.write(model=model)
    forward = "loss = model.net(w)\n"
    middle = edit + forward if edits_first else forward + edit
    done, _ = fixed(project, f"import model\n{middle}loss.backward()\n")
    assert project.read("model.py") == model + "# edited\n"
    assert done.returncode == 1 and "model.py was changed" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_backs_out_the_fix_that_was_being_tried(project, number):
    wait = "open('waiting', 'w').close(); __import__('time').sleep(600)"
    body = f"{FAULT}if h._version == 0: {wait}\n"
    project.write(train=START + body)
    before = project.files()
    process = project.start("-m", "inplace_magic", "--fix", "train.py")
    while process.poll() is None and not (project.folder / "waiting").exists():
        time.sleep(0.05)
    process.send_signal(number)
    assert project.finish(process).returncode == -number and project.files() == before


def change(before, after, file="model.py"):
    return EditedSource(file, before, after, is_cell=False)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("\ufeffé = 1\r\n", "utf-8"), ("# coding: cp1252\r€ = 1", "cp1252"), ("é = 1\n\r\n", "utf-8")],
)
def test_a_write_keeps_encoding_line_ends_mode_and_links(tmp_path, text, encoding):
    real = tmp_path / "real.py"
    real.write_bytes(text.encode(encoding))
    real.chmod(0o750)
    modified = real.stat().st_mtime_ns
    (tmp_path / "model.py").symlink_to(real)
    edits = disk.apply([change(text, text.replace("= 1", "= 2"))], tmp_path, time.time_ns())
    assert real.read_bytes() == text.replace("= 1", "= 2").encode(encoding)
    assert real.stat().st_mode & 0o777 == 0o750 and (tmp_path / "model.py").is_symlink()
    disk.back_out(edits)
    assert (real.read_bytes(), real.stat().st_mtime_ns) == (text.encode(encoding), modified)
    assert sorted(os.listdir(tmp_path)) == ["model.py", "real.py"]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (change("other", "new", "b.py"), "b.py was changed"),
        (change("old", "new", "gone.py"), "gone.py cannot be read"),
        (change("old", "new", "site-packages/b.py"), "installed package"),
    ],
)
def test_a_fix_is_written_to_all_its_files_or_to_none(tmp_path, second, cause):
    (tmp_path / "site-packages").mkdir()
    paths = [tmp_path / name for name in ("model.py", "b.py", "site-packages/b.py")]
    for path in paths:
        path.write_text("old")
    with pytest.raises(disk.CannotApply, match=cause):
        disk.apply([change("old", "new"), second], tmp_path, time.time_ns())
    assert {path.read_text() for path in paths} == {"old"} and len(os.listdir(tmp_path)) == 3


def test_backing_out_keeps_what_the_user_typed_since(tmp_path):
    (tmp_path / "model.py").write_text("old")
    edits = disk.apply([change("old", "new")], tmp_path, time.time_ns())
    (tmp_path / "model.py").write_text("newer")
    with pytest.raises(disk.CannotApply, match="was changed"):
        disk.back_out(edits)
    assert (tmp_path / "model.py").read_text() == "newer"
