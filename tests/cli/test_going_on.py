"""The runs of `--fix` and `--verify` that go on past a fault, or leave compiling out."""

import zipfile

import pytest

from inplace_magic.torch_compat.versions import READS_SLOTS

needs_lending = pytest.mark.skipif(not READS_SLOTS, reason="this PyTorch cannot go on")

TWO_FAULTS = """
import torch
print("started", file=open("log", "a"), flush=True)
w = torch.ones(3, requires_grad=True)
opt = torch.optim.SGD([w], 0.001)
def train():
    for step in range(1000):
        print("step", step)
        print("step", file=open("log", "a"), flush=True)
        for _ in range(2):
            a = w.tanh()
            if step >= 3:
                a += 1
            a.sum().backward()
        b = w.sigmoid()
        if step >= 4:
            b *= 2
        b.sum().backward()
        opt.step()
        opt.zero_grad()
        open("latest", "w").write(str(step))
"""
COMPILED = """
import torch
w = torch.ones(3, requires_grad=True)
@torch.compile(backend="aot_eager")
def gate(x):
    g = torch.sigmoid(x)
    g *= 2
    return g
gate(w).sum().backward()
"""


def steps_of_each_run(project):
    return [run.count("step") for run in project.read("log").split("started")[1:]]


@needs_lending
def test_the_script_starts_twice_and_its_first_run_is_hidden_from_the_fault_on(project):
    project.write(train=TWO_FAULTS + "train()")
    done = project.check("--fix", "train.py")
    assert done.returncode == 0 and done.stdout.split()[-1] == "3"
    assert "a = a + 1" in project.read("train.py") and "b = b * 2" in project.read("train.py")
    assert project.read("latest") == "2"
    assert steps_of_each_run(project) == [3 + 8 + 1, 4 + 200 + 1]


@needs_lending
def test_code_that_handles_the_error_gets_it_in_the_open(project):
    rescue = "try:\n    train()\nfinally:\n    open('rescued', 'a').close()\n    print('rescued')"
    project.write(train=TWO_FAULTS + rescue)
    done = project.check("--fix", "train.py")
    assert done.returncode == 0 and done.stdout.split()[-2:] == ["3", "rescued"]
    assert (project.folder / "rescued").exists() and "Traceback" not in done.stderr
    assert steps_of_each_run(project) == [4, 3 + 8 + 1, 4 + 200 + 1]


WAYS_OUT = {
    "exit handler": "import atexit; atexit.register(torch.save, 1, 'rescued')\ntrain()",
    "generator": """
import contextlib
@contextlib.contextmanager
def saving():
    try:
        yield
    finally:
        torch.save(1, "rescued")
with saving():
    train()""",
    "class": """
class Saving:
    def __enter__(self): pass
    def __exit__(self, *_): torch.save(1, "rescued")
with Saving():
    train()""",
    "open archive": "import zipfile\nwith zipfile.ZipFile('rescued', 'w'):\n    train()",
}


@needs_lending
@pytest.mark.parametrize("way", WAYS_OUT)
def test_what_a_script_does_on_its_way_out_is_done_in_the_open(project, way):
    project.write(train=TWO_FAULTS + WAYS_OUT[way])
    assert project.check("--fix", "train.py").returncode == 0
    assert zipfile.is_zipfile(project.folder / "rescued") and project.read("latest") == "2"
    assert steps_of_each_run(project) == [4, 3 + 8 + 1, 4 + 200 + 1]


@needs_lending
def test_a_closed_archive_and_a_librarys_block_cost_no_further_start(project):
    ending = "import numpy; numpy.savez('data', [1])\nwith torch.enable_grad():\n    train()"
    project.write(train=TWO_FAULTS + ending)
    assert project.check("--fix", "train.py").returncode == 0
    assert steps_of_each_run(project) == [3 + 8 + 1, 4 + 200 + 1]


HANDLED = """
import torch
w, v = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
def forward():
    h = w.tanh()
    {fault}
    return (h + v).sum()
{before}
try:
    {inside}
    loss.backward()
except RuntimeError as error:
    print(w.grad, v.grad, str(error)[:{length}])
    raise
"""


@needs_lending
@pytest.mark.parametrize("fault", ["h += 1", "h[0] *= h[1]", "h.sum().backward()"])
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_handler_sees_the_error_and_the_gradients_that_it_would_see_alone(
    project, fault, is_inside
):
    before, inside = ("", "loss = forward()") if is_inside else ("loss = forward()", "")
    length = None if is_inside else 50
    project.write(train=HANDLED.format(fault=fault, before=before, inside=inside, length=length))
    alone = project.python("train.py").stdout
    assert "tensor" in alone and project.check("--fix", "train.py").stdout == alone


@needs_lending
def test_keep_going_ends_with_its_steps_and_still_exits_with_1(project):
    project.write(train=TWO_FAULTS + "train()")
    done = project.check("--keep-going", "--steps", "6", "--json", "report.json", "train.py")
    assert (done.returncode, project.read("latest")) == (1, "5")
    assert len(project.report()["findings"]) == 2


def test_a_fault_in_compiled_code_is_fixed(project):
    project.write(train=COMPILED)
    done = project.check("--fix", "train.py")
    assert done.returncode == 0 and project.read("train.py") == COMPILED.replace("*=", "= g *")


def test_a_fault_in_compiled_code_is_verified(project):
    project.write(train=COMPILED)
    done = project.check("--verify", "--json", "report.json", "train.py")
    assert project.report()["fix"]["verified"] and "rewrite with `torch.compile`" in done.stderr
