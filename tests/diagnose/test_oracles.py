"""The verdicts on seeded random programs, judged by running those programs without the check."""

import random

import numpy as np
import pytest
import torch

from tests.support import Notebook

pytestmark = pytest.mark.usefixtures("small_heap")

PROGRAMS = 200
START = torch.tensor([[0.3, -0.7], [0.9, 0.5]], dtype=torch.float64)
# Every variable is 2×2, so that any may stand for any other.
OPENING = [
    "array = np.full((2, 2), 0.8)",
    "v0 = w * 1",
    "v1 = torch.from_numpy(array)",
    "v2 = torch.ones(2, 2, dtype=torch.float64)",
]
NEW = ["{a}.t()", "{a}[:]", "{a} + {b}", "{a} * {b}", "{a} @ {b}", "{a}.tanh()", "{a}.sin()"]
WRITES = [
    "{a} += 0.5",
    "{a} *= {b} + 1",
    "{a}.sigmoid_()",
    "{a}[1] = {b}[0] * 2",
    "with torch.no_grad(): {a}.mul_(1.5)",
    "with torch.no_grad(): {a}.copy_({b})",
    "{a}.detach().mul_(0.25)",
    "{a}.data[0] = 0.4",
    "{a}.data = {b} + 1",
]
CLONES = [
    "{a}.clone()",
    "{a}.t().clone()",
    "({a} + 1).clone()",
    "{a}.exp().clone()",
    "{a}.detach().clone()",
    "{a}.detach().clone().requires_grad_()",
    "{a}[:1].expand(2, 2).clone()",
    "({a} + 1).unbind()[0].clone() + {b}",
    "w.clone()",
    "w.grad.clone()",
]
AROUND_CLONES = [
    "array[0] += 1",
    "{a}.sum().backward(retain_graph=True)",
    "{a}[:, 0].mul_({b}[:, 1].clone())",
    "{a}[0] = {b}[1].clone()",
    "for _ in range(2): {a} = {a}.clone(); {a} += 1",
    "with torch.no_grad(): {a} = {b}.clone()",
    "with torch.no_grad(): w -= 0.1",
    "{a}.view(4)",
    "{a}.requires_grad and {a}.register_hook(lambda g: g * 2)",
    "{a}.requires_grad and w.grad.add_(*torch.autograd.grad({b}.sum(), {a}, retain_graph=True))",
]


def program(seed, new, statements):
    draw = random.Random(seed)
    names, lines = ["v0", "v1", "v2"], list(OPENING)
    for _ in range(draw.randint(2, 6)):
        a, b = draw.choice([*names, names[-1], "v0"]), draw.choice(names)
        if draw.random() < 0.6:
            names.append(f"v{len(names)}")
            lines.append(f"{names[-1]} = " + draw.choice(new).format(a=a, b=b))
        else:
            lines.append(draw.choice(statements).format(a=a, b=b))
    used = draw.sample(names, draw.randint(1, len(names)))
    terms = " + ".join(f"{index + 1} * {name}.sum()" for index, name in enumerate(used))
    return [*lines, f"loss = {terms} + w.sum()", "loss.backward()"]


def fresh_leaf(values=START):
    w = values.clone().requires_grad_()
    w.grad = torch.zeros_like(w)
    return w


def run(lines, w=START):
    """The error, and the values and gradient of each variable."""
    variables = {"torch": torch, "np": np, "w": fresh_leaf(w)}
    try:
        exec("\n".join(lines), variables)
    except RuntimeError as error:
        return str(error)[:40], {}
    tensors = {name: t for name, t in variables.items() if isinstance(t, torch.Tensor)}
    gradients = {"w.grad": variables["w"].grad, "array": torch.tensor(variables["array"])}
    return None, {name: t.detach() for name, t in tensors.items()} | gradients


def checked(programs):
    with Notebook() as notebook:
        notebook.shell.user_ns.update(torch=torch, np=np)
        for lines in programs:
            notebook.shell.user_ns["w"] = fresh_leaf()
            yield lines, notebook.check("\n".join(lines))


def has_note(line, kind):
    return any(note.kind == kind for note in line.notes)


def test_deleting_a_needless_clone_changes_nothing():
    programs = (program(seed, NEW + CLONES, WRITES + AROUND_CLONES * 2) for seed in range(PROGRAMS))
    judged = 0
    for lines, report in checked(programs):
        for line in (line for line in report.lines if has_note(line, "needless-clone")):
            without = list(lines)
            without[line.line - 2] = line.code.replace(".clone()", "")
            (error, values), (other_error, other_values) = run(lines), run(without)
            story = "\n".join([*lines, f"# without the clone of: {line.code}"])
            assert error == other_error, story
            assert all(torch.allclose(values[name], other_values[name]) for name in values), story
            judged += 1
    assert judged > PROGRAMS // 10


def true_gradient(lines):
    """By finite differences, which know nothing of autograd."""
    steps = 1e-6 * torch.eye(4, dtype=torch.float64).view(4, 2, 2)
    losses = [[run(lines[:-1], START + sign * h)[1]["loss"] for h in steps] for sign in (1, -1)]
    above, below = torch.tensor(losses, dtype=torch.float64)
    return ((above - below) / 2e-6).view(2, 2)


def test_harmless_writes_leave_the_gradient_of_the_computation_as_written():
    judged = spoiled = 0
    for lines, report in checked(program(seed, NEW, WRITES) for seed in range(PROGRAMS)):
        refused = {place.line for finding in report.findings for place in finding.writes}
        writes = [line for line in report.lines if line.bumps or line.line in refused]
        error, values = run(lines)
        is_right = not error and torch.allclose(values["w.grad"], true_gradient(lines), atol=1e-5)
        if writes and all(has_note(line, "harmless-write") for line in writes):
            assert is_right, "\n".join(lines)
            judged += 1
        spoiled += not is_right
    assert min(judged, spoiled) > PROGRAMS // 10
