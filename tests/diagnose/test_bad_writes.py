"""Each rule of the table: the error gives a finding on the line marked `# <-`."""

import re
import textwrap
import typing

import pytest
import torch

from inplace_magic.model.torch_errors import RESTRICTIONS
from inplace_magic.report import FindingKind
from tests.support import ROOT, summary

WORDED = [each for each in RESTRICTIONS if not each.needs_target]
SETUP = """
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
    w = torch.ones(3, requires_grad=True)
    h, plain, batch = w * 2, torch.ones(3), torch.ones(4, 3)

    def writing(returned):
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return returned(x.mul_(2))
        return type("Writing", (torch.autograd.Function,), {"forward": staticmethod(forward)}).apply
"""
PROGRAMS = [
    ("function-write", "writing(lambda x: x)(w)  # <-"),
    ("function-write", "writing(lambda x: x + 1)(h)  # <-"),
    ("function-write", "writing(lambda x: (x, x + 1))(h[:2])  # <-"),
    ("in-place-detach", "h[:2].detach_()  # <-"),
    ("in-place-detach", "loss = (h * h).sum()\nh.detach_()  # <-\nloss.backward()"),
    ("in-place-detach", "h.requires_grad_(False)  # <-"),
    ("leaf-moved", "y = w.sum()\nw.requires_grad = False\nw.add_(h)  # <-\ny.backward()"),
    ("unsupported-write", "nn.LeakyReLU(-0.1, inplace=True)(h[:2])  # <-\nh.sum().backward()"),
    ("unsupported-write", "nn.ELU(-1.0, inplace=True)(h)  # <-\nh.sum().backward()"),
    ("unsupported-write", "h.set_(plain)  # <-\nh.sum().backward()"),
    ("unsupported-write", "h.apply_(abs)  # <-"),
    (
        "hook-write",
        """
        def pack(t):
            return t.clamp_(0, 1)  # <-
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            h.sin()
        """,
    ),
    (
        "cache-modified",
        """
        def block(x):
            y = x.outer(x) @ x.outer(x)
            y += 1  # <-
            return y.sin()
        keep = lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default])
        checkpoint(block, w, use_reentrant=False, context_fn=keep).sum().backward()
        """,
    ),
    ("inference-saved", "with torch.inference_mode():\n    table = plain + 1\nw * table  # <-"),
    ("transform-write", "def f(x):\n    plain[0] = x[0]  # <-\ntorch.vmap(f)(batch)"),
    ("transform-write", "def f(x):\n    plain.add_(x)  # <-\ntorch.func.grad(f)(plain + 1)"),
    ("transform-write", "def f(x):\n    x.data = x * 2  # <-\ntorch.func.grad(f)(plain)"),
    ("transform-write", "def f(x):\n    x.requires_grad_()  # <-\ntorch.func.grad(f)(plain)"),
    ("transform-write", "def f(x):\n    torch.add(x, 1, out=plain)  # <-\ntorch.vmap(f)(batch)"),
    ("transform-write", "torch.vmap(nn.BatchNorm1d(3))(torch.rand(2, 4, 3))  # <-"),
    ("transform-write", "def f(x):\n    t = plain + 1\n    t += x * 2  # <-\ntorch.vmap(f)(batch)"),
    ("resize-write", "def f(x):\n    x += batch * x  # <-\ntorch.vmap(f)(batch + 1)"),
    ("resize-write", "h.resize_(4)  # <-"),
    ("resize-write", "torch.from_numpy(np.ones(3)).resize_(9)  # <-"),
    ("resize-write", "plain += batch  # <-"),
    ("cast-write", "counts = plain.long()\ncounts /= 2  # <-"),
    ("cast-write", "torch.cat([plain], out=plain.long())  # <-"),
    ("cast-write", "plain[plain > 0] = plain.double()  # <-"),
    ("cast-write", "w.data = plain.long()  # <-"),
    ("cast-write", "plain.cfloat().abs_()  # <-"),
]


@pytest.mark.parametrize(("kind", "cell"), PROGRAMS)
def test_the_error_gets_its_line_cause_and_advice(notebook, kind, cell):
    notebook.setup(SETUP)
    report = notebook.check(cell)
    (finding,) = report.findings
    assert notebook.error is not None and finding.kind == kind
    assert [place.code for place in finding.writes] == re.findall(r"\S.*# <-", cell)
    assert any(finding.notes == [rule.cause, rule.advice] for rule in WORDED)
    assert (report.fix is not None) == (kind == "inference-saved") and not report.alternatives


def test_an_error_that_is_not_in_the_table_is_not_denied(notebook):
    notebook.setup(SETUP)
    shown = str(notebook.check("h.igamma_(plain)\nh.sum().backward()"))
    assert shown.startswith("stopped: NotImplementedError ended the run")
    assert "no in-place fault" not in shown.lower() and "harmless" not in shown


def test_the_docs_name_each_kind_and_key(notebook):
    page = (ROOT / "docs" / "internals" / "report.md").read_text(encoding="utf-8")
    refused = {each.kind for each in RESTRICTIONS if each.needs_target}
    own_page = {*refused, "saved-modified", "silent-write", "graph-reused"}
    assert set(typing.get_args(FindingKind)) - own_page == {rule.kind for rule in WORDED}
    assert all(f"`{rule.kind}`" in page for rule in WORDED)
    cell = textwrap.dedent(SETUP) + "row = nn.ReLU(inplace=True)(h.exp())[0].add_(1).exp()"
    keys = re.findall(r"'(\w+)': ", str(notebook.check(cell).to_dict()["lines"]))
    assert {*keys, "inside", "package"} <= set(re.findall(r"\w+", page))


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="2.16 empties the graph that failed")
@pytest.mark.parametrize("saver", ["y = h = h.relu()", "y = h.sin()"])
def test_a_fault_that_the_compiler_meets_is_located(notebook, saver):
    report = notebook.check(f"""
        def block(x):
            h = x * 2
            h += 1
            {saver}
            h[0] = 0
            return y + h
        torch.compile(block, backend="aot_eager")(torch.ones(3, requires_grad=True))
    """)
    assert summary(report) == [("saved-modified", ["h[0] = 0"], [saver])]


@pytest.mark.parametrize("is_between", [False, True])
def test_retain_graph_is_ruled_out_only_by_an_update_after_the_forward(notebook, is_between):
    report = notebook.check(f"""
        model, x = nn.Linear(2, 2), torch.ones(2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(x).sum().backward()
        optimizer.step()
        y = model(x).exp().sum()
        y.backward()
        {"optimizer.step()" if is_between else "pass"}
        y.backward()
    """)
    assert any("will not help" in note for note in report.findings[0].notes) == is_between
