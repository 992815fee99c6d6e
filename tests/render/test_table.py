"""Folding, grouping and the short form for scripts."""

import io
import re

import pytest

from inplace_magic.check import print_report
from inplace_magic.render.html import as_html

LARGE = """
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 16)
"""
LONG = "y = torch.ones(2, requires_grad=True).exp()\n" + "v = y[0]\nz = torch.ones(1)\n" * 30


def printed(report):
    stream = io.StringIO()
    print_report(report, stream)
    return stream.getvalue().splitlines()


def test_a_large_model_is_one_row_and_says_what_was_left_out(notebook):
    notebook.setup(LARGE)
    report = notebook.check("model(torch.ones(1, 2, 8)).sum().backward()")
    assert len(str(report).splitlines()) < 12
    assert "`--by module` or `--by op`" in str(report)
    assert len(report.to_dict()["lines"][0]["saves"]) > 400


@pytest.mark.parametrize(
    ("by", "entry"), [("module", "model.layers.15.linear1: 2"), ("op", "layer_norm: 160")]
)
def test_saves_unfold_by_module_or_op(notebook, by, entry):
    notebook.setup(LARGE)
    assert entry in str(notebook.check("y = model(torch.ones(1, 2, 8))", f"--by {by}"))


def test_a_long_cell_folds_only_its_empty_rows(notebook):
    report = notebook.check(LONG)
    for form in (str(report), re.sub(r"<[^>]+>", "", as_html(report))):
        assert form.count("v is a view of y") == 30 and "z = " not in form
        assert "30 more lines: no view, save or write" in form
    assert len(report.lines) == 61
    assert str(notebook.check(LONG, "--by line")).count("z = ") == 30


def test_a_script_gets_its_finding_first_and_a_screen_in_all(notebook):
    shown = printed(notebook.check(LONG + "y += 1"))
    assert shown[0].startswith("warning[saved-modified]") and 30 < len(shown) <= 40
    assert any(re.match(r"✗ +63 .*y \+= 1", row) for row in shown)
    assert "`--by line` shows all" in "".join(shown[-5:])
    assert len(printed(notebook.check(LONG + "y += 1", "--by line"))) > 62


def test_a_healthy_script_gets_a_verdict_and_no_table(notebook):
    shown = printed(notebook.check(LONG))
    assert len(shown) <= 3 and shown[0].startswith("ok: ") and "`--by line`" in " ".join(shown)
