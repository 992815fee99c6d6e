"""`python -m inplace_magic`."""

import inspect
import json
import os
import socket
import subprocess
import sys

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


@pytest.fixture
def python(tmp_path):
    def run(*arguments):
        environment = {**os.environ, "PYTHONUTF8": "1", "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            encoding="utf-8",
            timeout=200,
        )

    return run


@pytest.mark.parametrize(
    ("ending", "target"),
    [
        ("", ["tools/job.py"]),
        ("sys.exit(3)", ["-m", "tools.job"]),
        ("sys.exit('why')", ["tools/job.py"]),
        ("raise KeyboardInterrupt", ["tools/job.py"]),
        ("1 / 0", ["tools/job.py"]),
        ("1 +", ["tools/job.py"]),
    ],
)
def test_it_runs_a_script_as_python_would(python, tmp_path, ending, target):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "job.py").write_text(ABOUT + ending + "\n")
    arguments = [*target, "--json", "x", "-m"]
    plain, checked = python(*arguments), python("-m", "inplace_magic", *arguments)
    assert (checked.returncode, checked.stdout) == (plain.returncode, plain.stdout)
    assert plain.stderr in checked.stderr


@pytest.mark.parametrize(
    ("header", "encoding", "newline"),
    [("#", "utf-8", "\n"), ("#", "utf-8-sig", "\r\n"), ("# coding: latin-1", "latin-1", "\r")],
)
def test_a_fault_in_any_encoding(python, tmp_path, header, encoding, newline):
    (tmp_path / "train.py").write_bytes(
        f"{header}\n{FAULT}".replace("\n", newline).encode(encoding)
    )
    done = python("-m", "inplace_magic", "--json", "report.json", "train.py")
    assert done.returncode == 1 and done.stdout == ""
    assert "line 5 overwrites `größe`" in done.stderr and "5 + größe = größe + 1" in done.stderr
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert finding["writes"] == [{"file": "train.py", "line": 5, "code": "größe += 1"}]


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--strict"], 1)])
def test_strict_turns_any_finding_into_a_failure(python, tmp_path, flags, status):
    (tmp_path / "train.py").write_text(FORWARD + "raise SystemExit", encoding="utf-8")
    assert python("-m", "inplace_magic", *flags, "train.py").returncode == status


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py"], "can't open file 'missing.py'"),
        (["-m", "missing"], "No module named missing"),
        (["--json", "nowhere/report.json", "train.py"], "can't write"),
    ],
)
def test_bad_input_gets_one_line(python, arguments, cause):
    done = python("-m", "inplace_magic", *arguments)
    assert done.returncode and len(done.stderr.splitlines()) == 1 and cause in done.stderr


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
def test_two_ranks_under_torchrun(python, tmp_path, variant, kinds):
    (tmp_path / "train.py").write_text(DDP)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--nnodes", "1"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", port]
    done = python(*launcher, "-m", "inplace_magic", "--json", "out.json", "train.py", variant)
    assert done.returncode == 0, done.stderr
    reports = [json.loads((tmp_path / f"out.rank{rank}.json").read_text()) for rank in (0, 1)]
    assert [[finding["kind"] for finding in report["findings"]] for report in reports] == kinds
    assert all(report["complete"] for report in reports)
    _, *parts = done.stderr.split("── rank ")
    assert sorted(part[0] for part in parts) == ["0", "1"]
    assert all(part.count("ok:") + part.count("error[") == 1 for part in parts)
