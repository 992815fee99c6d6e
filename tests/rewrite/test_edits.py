"""Rewrites are right for source as people type it."""

import pytest

from tests.support import rewritten

SETUP = "w = torch.ones(3, requires_grad=True)\nb = torch.ones(3)\n"
TYPED = {
    "precedence": ("y = w.exp()\ny *= b + 1\n", "y = w.exp()\ny = y * (b + 1)\n"),
    "no spaces": ("y = w.exp()\ny+=b\n", "y = w.exp()\ny=y+b\n"),
    "same precedence": ("y = w.exp()\ny -= b - 1\n", "y = w.exp()\ny = y - (b - 1)\n"),
    "own parentheses": ("y = w.exp()\ny /= (b + 1)\n", "y = w.exp()\ny = y / (b + 1)\n"),
    "conditional": ("y = w.exp()\ny += b if 1 else 2\n", "y = w.exp()\ny = y + (b if 1 else 2)\n"),
    "chain": ("y = w.exp()\ny.sub_(1).div_(2)\n", "y = w.exp()\ny = y.sub(1).div(2)\n"),
    "functional": ("y = w.exp()\nF.relu(y, inplace=True)\n", "y = w.exp()\ny = F.relu(y)\n"),
    "tabs": ("if 1:\n\ty = w.exp()\n\ty[0] = 1\n", "if 1:\n\ty = w.exp().clone()\n\ty[0] = 1\n"),
    "crlf": ("y = w.exp()  # c\r\ny[0] = 1\r\n", "y = w.exp().clone()  # c\r\ny[0] = 1\r\n"),
    "non-ascii": (
        "é = '日本😀'; y = w.exp(); y[0] = 1\n",
        "é = '日本😀'; y = w.exp().clone(); y[0] = 1\n",
    ),
    "method chain": (
        "y = (w\n     .exp()  # grow\n     .tanh())\ny[0] = 1\n",
        "y = (w\n     .exp()  # grow\n     .tanh().clone())\ny[0] = 1\n",
    ),
    "operator result": ("y = 2 ** w\ny[0] = 1\n", "y = (2 ** w).clone()\ny[0] = 1\n"),
    "comprehension": (
        "y = sum([w * t for t in [b]])\nb[0] = 2\n",
        "y = sum([w * t.clone() for t in [b]])\nb[0] = 2\n",
    ),
    "lambda": (
        "y = (lambda t: w * t)(b)\nb[0] = 2\n",
        "y = (lambda t: w * t.clone())(b)\nb[0] = 2\n",
    ),
    "shell and magics": (
        "!true \\\n  a\n%pwd\ny = w.exp()\ny[0] = 1\n",
        "!true \\\n  a\n%pwd\ny = w.exp().clone()\ny[0] = 1\n",
    ),
    "blank lines": ("\n\ny = w.exp()\ny[0] = 1\n", "\n\ny = w.exp().clone()\ny[0] = 1\n"),
    "update with tabs": (
        "y = w * 2\nw.grad = b\nfor _ in range(2):\n\tw -= w.grad  # step\ny = w * 2\n",
        "y = w * 2\nw.grad = b\nfor _ in range(2):\n\twith torch.no_grad():\n"
        "\t\tw -= w.grad  # step\ny = w * 2\n",
    ),
    "one-line loop": (
        "w.grad = b\nfor p in [w]: p -= p.grad\ny = w * 2\n",
        "w.grad = b\nwith torch.no_grad():\n    for p in [w]: p -= p.grad\ny = w * 2\n",
    ),
}


@pytest.mark.parametrize("name", TYPED)
def test_the_edit_keeps_comments_and_layout(notebook, name):
    before, after = (code + "y.sum().backward()" for code in TYPED[name])
    notebook.run(SETUP)
    assert rewritten(notebook.check_as_typed(f"%%autograd_check\n{before}")) == after
    notebook.run(SETUP)
    notebook.run(after)


@pytest.mark.parametrize(
    ("cell", "lines"),
    [
        ("\n\n%%autograd_check\ny = w.exp()\ny[0] = 1", (4, 5)),
        ("%%autograd_check\n\n    y = w.exp()\n    y[0] = 1", (3, 4)),
        ("%%autograd_check\n%%time\ny = w.exp()\ny[0] = 1", (3, 4)),
    ],
)
def test_lines_are_numbered_as_in_the_editor(notebook, cell, lines):
    notebook.run(SETUP)
    report = notebook.check_as_typed(cell)
    assert (report.findings[0].saves[0].line, report.findings[0].writes[0].line) == lines
    assert report.fix.sources[0].after == cell.replace("exp()", "exp().clone()")


def test_an_earlier_cell_with_blank_lines_and_magics(notebook):
    earlier = "\n\n%pwd\ndef f(t):\n    return t.exp()"
    notebook.run(SETUP)
    notebook.run(earlier)
    report = notebook.check("y = f(w)\ny[0] = 1")
    assert report.findings[0].saves[0].line == 5
    assert rewritten(report) == earlier + ".clone()"
