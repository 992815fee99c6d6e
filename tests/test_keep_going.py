"""`--keep-going` in a notebook: on random programs, on the safe cases, and on an old PyTorch."""

import pytest
import torch
from hypothesis import given, seed, settings

from inplace_magic import last_report
from inplace_magic.torch_compat.versions import READS_SLOTS
from inplace_magic.trace import tracer
from tests.support import Notebook
from tests.test_cases import FOLDER, outcome, read
from tests.test_random_programs import NEW, REPEATABLE, START, UNRECORDED, WRITES, programs, run

SAFE = sorted((FOLDER / "safe").glob("*.py"))
MORE_WRITES = ["{a} *= {a}", "{a}[0] *= {a}[1]", "{a}[1].exp_()", "{a}[:, 1].div_({b}[0] + 9)"]
FREEING = "{a}.sum().backward()"
needs_lending = pytest.mark.skipif(not READS_SLOTS, reason="lending needs torch 2.11")


def as_written(code):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return run(code.replace("backward()", "backward(retain_graph=True)"))


def plain_gradient(code):
    try:
        return run(code)["w"].grad
    except RuntimeError:
        return None


@needs_lending
def test_random_programs_get_the_gradient_as_written():
    verdicts = []

    @seed(3)
    @settings(REPEATABLE, max_examples=250)
    @given(programs([*NEW, "{a}.relu()"], [*WRITES, *MORE_WRITES, *UNRECORDED, FREEING]))
    def judge(forward):
        code = forward + "loss.backward()"
        try:
            expected = as_written(code)
        except RuntimeError:  # a write that PyTorch refuses
            return
        notebook.shell.push({"torch": torch, "w": START.clone().requires_grad_()})
        report = notebook.check(code, "--keep-going")
        assert notebook.error is None, code
        torch.testing.assert_close(notebook["w.grad"], expected["w"].grad, msg=code)
        torch.testing.assert_close(notebook["v0"], expected["v0"], rtol=0, atol=0, msg=code)
        plain = plain_gradient(code)
        is_faulty = plain is None or not torch.allclose(plain, expected["w"].grad)
        assert any(finding.severity == "error" for finding in report.findings) == is_faulty, code
        verdicts.append(is_faulty)

    with Notebook() as notebook:
        judge()
    assert min(map(verdicts.count, (True, False))) >= 40


@needs_lending
@pytest.mark.usefixtures("small_heap")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", SAFE, ids=lambda path: path.stem)
def test_a_safe_case_is_unchanged(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = read(path)

    def checked(flags):
        cells = [*case.cells[:-1], f"%%autograd_check {flags}\n{case.cells[-1]}"]
        return outcome(cells, case.compared, extension=True), last_report().to_dict()

    (values, report), (usual_values, usual_report) = checked("--keep-going"), checked("")
    torch.testing.assert_close(values, usual_values, rtol=0, atol=0, equal_nan=True)
    assert report == usual_report


def test_an_old_pytorch_declines_in_one_line(monkeypatch):
    monkeypatch.setattr(tracer, "READS_SLOTS", False)
    with Notebook() as notebook:
        notebook.shell.push({"w": torch.ones(2, requires_grad=True)})
        report = notebook.check("w.exp().add_(1).sum().backward()", "--keep-going")
        assert notebook.error and len(report.findings) == 1
    (line,) = report.lending
    assert "needs torch 2.11" in line
