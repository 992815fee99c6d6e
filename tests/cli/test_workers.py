"""Scripts that train in processes of their own."""

import pytest

SCRIPT = """
import torch, torch.multiprocessing as mp
def work(rank):
    while True:
        h = torch.ones(3, requires_grad=True).exp()
        {write}
        h.sum().backward()
if __name__ == "__main__":
    {start}
"""
SPAWN = "mp.spawn(work, nprocs=1)"
FORK = "mp.start_processes(work, nprocs=2, start_method='fork')"
PROCESS = "p = mp.get_context('fork').Process(target=work, args=[0]); p.start(); p.join()"


@pytest.mark.parametrize(
    ("write", "start", "kinds", "status"),
    [
        ("h += 1", SPAWN, ["saved-modified"], 1),
        ("h.data += 1", FORK, ["silent-write"], 1),
        ("h += 1", PROCESS, ["saved-modified"], 1),
        ("h = h + 1", FORK, [], 0),
    ],
)
def test_a_workers_findings_are_the_scripts(project, write, start, kinds, status):
    project.write(train=SCRIPT.format(write=write, start=start))
    done = project.check("--steps", "2", "--strict", "--json", "report.json", "train.py")
    report = project.report()
    assert ([f["kind"] for f in report["findings"]], done.returncode) == (kinds, status)
    assert all(finding["writes"][0]["code"] == write for finding in report["findings"])
    assert bool(report["fix"]) == bool(kinds) and report["blind_spots"] == []


def test_a_worker_that_is_killed_is_a_blind_spot(project):
    project.write(train=SCRIPT.format(write="__import__('signal').raise_signal(9)", start=PROCESS))
    project.check("--json", "report.json", "train.py")
    assert "without giving its report" in project.report()["blind_spots"][0]


def test_a_script_with_workers_is_not_run_again(project):
    project.write(train=SCRIPT.format(write="h += 1", start=PROCESS))
    before = project.files()
    done = project.check("--fix", "train.py")
    assert "starts processes" in done.stderr and project.files() == before
