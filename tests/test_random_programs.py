"""Seeded random programs of views, saves and writes, judged by PyTorch and finite differences."""

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.support import Notebook, rewritten

pytestmark = pytest.mark.usefixtures("small_heap")

START = torch.tensor([[0.3, -0.7], [0.9, 0.5]], dtype=torch.float64)
# Every variable is 2×2, so that any may stand for any other.
NEW = [
    "{a}.t()",
    "{a}[:]",
    "{a}.view(2, 2)",
    "{a}.clone()",
    "{a} + {b}",
    "{a} * {b}",
    "{a} @ {b}",
    "{a}.tanh()",
    "{a}.sin()",
    "{a}[0] * {b}",
    "{a}[[1, 0]]",
]
WRITES = [
    "{a} += 0.5",
    "{a} *= {b} + 1",
    "{a}.mul_(0.7)",
    "{a}.sigmoid_()",
    "{a}[0] = 0.2",
    "{a}[1] = {b}[0] * 2",
    "{a}[:, 0] *= {b}[:, 1].clone()",
]
UNRECORDED = [
    "with torch.no_grad(): {a}.mul_(1.5)",
    "{a}.detach().add_(0.25)",
    "{a}.data.mul_(1.5)",
    "{a}.data[0] = 0.4",
    "{a}.detach().numpy()[1] = 0.6",
    "{a}.sum().backward(retain_graph=True)",
]
REPEATABLE = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))


@st.composite
def programs(draw, new, statements):
    names, lines = ["v0"], ["v0 = w * 1"]
    for _ in range(draw(st.integers(2, 8))):
        a, b = draw(st.sampled_from(names)), draw(st.sampled_from(names))
        if draw(st.booleans()):
            names.append(f"v{len(names)}")
            lines.append(f"{names[-1]} = " + draw(st.sampled_from(new)).format(a=a, b=b))
        else:
            lines.append(draw(st.sampled_from(statements)).format(a=a, b=b))
    used = draw(st.lists(st.sampled_from(names), min_size=1, unique=True))
    terms = " + ".join(f"{index + 1} * {name}.sum()" for index, name in enumerate(used))
    return "\n".join([*lines, f"loss = {terms} + w.sum()", ""])


def run(code, w=START):
    variables = {"torch": torch, "w": w.clone().requires_grad_()}
    exec(code, variables)
    return variables


def checked(code):
    with Notebook() as notebook:
        notebook.shell.push({"torch": torch, "w": START.clone().requires_grad_()})
        return notebook.check(code)


def test_an_error_finding_if_and_only_if_pytorch_raises_or_the_gradient_is_wrong():
    verdicts = []

    @seed(1)
    @settings(REPEATABLE, max_examples=400)
    @given(programs([*NEW, "{a}.relu()", "{a}.detach() + w"], WRITES + UNRECORDED))
    def judge(forward):
        code = forward + "loss.backward()"
        try:
            gradient = run(code)["w"].grad
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t: t.detach().clone(), lambda t: t
            ):
                verdict = "right" if torch.allclose(gradient, run(code)["w"].grad) else "wrong"
        except RuntimeError:
            verdict = "raises"
        verdicts.append(verdict)
        errors = [finding for finding in checked(code).findings if finding.severity == "error"]
        assert bool(errors) == (verdict != "right"), code
        assert all(finding.writes for finding in errors), code

    judge()
    assert min(map(verdicts.count, ("right", "wrong", "raises"))) >= 10


def finite_differences(forward):
    steps = 1e-6 * torch.eye(4, dtype=torch.float64).view(4, 2, 2)
    with torch.no_grad():
        slopes = [run(forward, START + s)["loss"] - run(forward, START - s)["loss"] for s in steps]
    return torch.stack(slopes).view(2, 2) / 2e-6


def test_a_rewrite_runs_and_has_the_finite_difference_gradient():
    outcomes = []

    @seed(2)
    @settings(REPEATABLE, max_examples=500)
    @given(programs(NEW, WRITES))
    def judge(forward):
        report = checked(forward + "loss.backward()")
        if report.ok:
            return
        outcomes.append(report.fix is not None)
        if report.fix:
            fixed = run(rewritten(report))
            torch.testing.assert_close(fixed["loss"], run(forward)["loss"])
            expected = finite_differences(forward)
            torch.testing.assert_close(fixed["w"].grad, expected, rtol=1e-5, atol=1e-6)

    judge()
    assert len(outcomes) >= 50 and sum(outcomes) >= 0.9 * len(outcomes), (
        sum(outcomes),
        len(outcomes),
    )
