"""`python -m inplace_magic`."""

import inspect
import json
import socket

import pytest
from torch.nn.parallel import DistributedDataParallel

FORWARD = "import torch\nw = torch.ones(1, requires_grad=True)\ngröße = w.exp()\ngröße += 1\n"
FAULT = FORWARD + "größe.backward()\n"
ABOUT = "import sys, __main__\nprint(sys.argv, __name__, __main__.__file__, sys.path[0])\n"
BOTH_RAISE = [["saved-modified"]] * 2
# In torch 2.11, DDP's buffer sync bumps versions, and two forwards before a backward really raise.
HIDES_BUFFER_SYNC = "preserve_version_counter" in inspect.getsource(DistributedDataParallel)
DDP = """
import sys, torch
from torch import nn
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Sigmoid())
model = nn.parallel.DistributedDataParallel(net)
torch.manual_seed(rank)
if "frozen" in sys.argv:
    with torch.no_grad():
        model(5 * torch.randn(4, 6))
    net[1].eval()
for _ in range(2):
    first = model(torch.randn(4, 6))
    second = model(torch.randn(4, 6)) if {"twice", "frozen"} & set(sys.argv) else first
    if "fault" in sys.argv:
        second += 1
    try:
        (first * second).sum().backward()
    except RuntimeError:
        break
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("ending", "target"),
    [
        ("", ["tools/job.py"]),
        ("sys.exit(3)", ["-m", "tools.job"]),
        ("sys.exit('why')", ["tools/job.py"]),
        ("raise KeyboardInterrupt", ["tools/job.py"]),
        ("sys.stdout.flush(); __import__('os')._exit(4)", ["tools/job.py"]),
        ("1 / 0", ["tools/job.py"]),
        ("1 +", ["tools/job.py"]),
    ],
)
def test_it_runs_a_script_as_python_would(project, tmp_path, ending, target):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "job.py").write_text(ABOUT + ending + "\n")
    arguments = [*target, "--json", "x", "-m"]
    plain, checked = project.python(*arguments), project.check(*arguments)
    assert (checked.returncode, checked.stdout) == (plain.returncode, plain.stdout)
    assert plain.stderr in checked.stderr


@pytest.mark.parametrize(
    ("header", "encoding", "newline"),
    [("#", "utf-8", "\n"), ("#", "utf-8-sig", "\r\n"), ("# coding: latin-1", "latin-1", "\r")],
)
def test_a_fault_in_any_encoding(project, tmp_path, header, encoding, newline):
    (tmp_path / "train.py").write_bytes(
        f"{header}\n{FAULT}".replace("\n", newline).encode(encoding)
    )
    done = project.check("--json", "report.json", "train.py")
    assert done.returncode == 1 and done.stdout == ""
    assert "line 5 overwrites `größe`" in done.stderr and "5 + größe = größe + 1" in done.stderr
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    place = {"file": "train.py", "line": 5, "code": "größe += 1", "inside": None}
    assert finding["writes"] == [place]
    first, _, second, *_ = done.stderr.splitlines()
    assert first.startswith("RuntimeError: one of the") and second.startswith("error[")


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--strict"], 1)])
def test_strict_turns_any_finding_into_a_failure(project, tmp_path, flags, status):
    (tmp_path / "train.py").write_text(FORWARD + "raise SystemExit", encoding="utf-8")
    assert project.check(*flags, "train.py").returncode == status


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py"], "can't open file 'missing.py'"),
        (["-m", "missing"], "No module named missing"),
        (["--json", "nowhere/report.json", "train.py"], "can't write"),
        (["--fix", "missing.py"], "can't open file 'missing.py'"),
        (["--fix", "--json", "out.json", "-m", "missing"], "No module named missing"),
        (["--fixx", "train.py"], "unrecognized arguments: --fixx"),
        (["--fi", "train.py"], "unrecognized arguments: --fi"),
        (["--by", "colour", "train.py"], "invalid choice"),
        (["--steps", "0", "train.py"], "'0' is not a whole number of at least 1"),
        (["--steps", "train.py"], "'train.py' is not a whole number"),
        (["--diff", "train.py"], "name a script"),
        (["--diff", "train.py", "data"], "--diff would overwrite 'train.py'"),
        (["--diff", "out", "--json", "out", "train.py"], "the same file"),
        (["--light", "--fix", "train.py"], "--fix needs the full check"),
        ([], "name a script"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(project, arguments, cause):
    project.write(train=FAULT)
    before = project.files()
    done = project.check(*arguments)
    assert done.returncode and len(done.stderr.splitlines()) == 1 and cause in done.stderr
    assert project.files() == before


def test_a_script_that_ends_with_a_hard_exit_gets_its_report(project):
    project.write(train=FORWARD + "import os\nos._exit(0)")
    done = project.check("--strict", "train.py")
    assert done.returncode == 1 and "warning[saved-modified]" in done.stderr


def test_the_light_check_names_the_writing_line(project):
    project.write(train=FAULT)
    done = project.check("--light", "--steps", "2", "--json", "report.json", "train.py")
    report = project.report()
    assert done.returncode == 1 and report["fix"] is None
    assert report["findings"][0]["writes"][0]["code"] == "größe += 1"


def test_the_help_says_which_options_run_the_script_again(project):
    assert " ".join(project.check("--help").stdout.split()).count("runs more than once") == 2


def test_several_ranks_are_not_run_again(project, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    project.write(train=FAULT)
    done = project.check("--fix", "train.py")
    assert done.returncode == 2 and "several ranks" in done.stderr


@pytest.mark.parametrize(
    "ending",
    [
        "sys.stdout = open('log', 'w'); sys.stdout.close(); sys.stderr = None",
        "sys.stderr = type('Tee', (), {'write': len, 'flush': int})()",
        "os.dup2(os.open('log', os.O_WRONLY | os.O_CREAT), 2); os.chdir('..')",
    ],
)
def test_the_report_survives_what_the_script_does_to_its_streams(project, ending):
    project.write(train=f"import os, sys\n{ending}\n{FAULT.replace('größe +=', 'größe.data +=')}")
    done = project.check("--json", "report.json", "train.py")
    assert done.returncode == 0 and "error[silent-write]" in done.stderr
    assert project.report()["findings"][0]["writes"][0]["file"] == "train.py"


@pytest.mark.parametrize(
    ("variant", "kinds"),
    [
        ("stock", [[], []]),
        ("fault", BOTH_RAISE),
        ("twice", [[], []] if HIDES_BUFFER_SYNC else BOTH_RAISE),
        # Rank 0's statistics replace those of rank 1.
        ("frozen", [[], ["silent-write"]] if HIDES_BUFFER_SYNC else BOTH_RAISE),
    ],
)
def test_two_ranks_under_torchrun(project, tmp_path, variant, kinds):
    (tmp_path / "train.py").write_text(DDP)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--nnodes", "1"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", port]
    done = project.python(
        *launcher, "-m", "inplace_magic", "--json", "out.json", "train.py", variant
    )
    assert done.returncode == 0, done.stderr
    reports = [json.loads((tmp_path / f"out.rank{rank}.json").read_text()) for rank in (0, 1)]
    assert [[finding["kind"] for finding in report["findings"]] for report in reports] == kinds
    assert all(report["complete"] for report in reports)
    _, *parts = done.stderr.split("── rank ")
    assert sorted(part[0] for part in parts) == ["0", "1"]
    assert all(part.count("ok:") + part.count("error[") == 1 for part in parts)
