"""A report speaks in the user's words, and leaves out what does not help."""

import re

import pytest

LAYERS = """
    model = nn.Sequential(
        nn.Linear(4, 4),
        nn.ReLU(inplace=True),
        nn.Sigmoid(),
        nn.ReLU(inplace=True),
    )
"""
BLOCK = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.first = nn.Sigmoid(), nn.ReLU()
            self.spare = nn.ReLU(True)
            self.act = nn.ReLU(True)
        def forward(self, x):
            return self.act(self.gate(x))
    model = Block()
"""
BACKWARD = "model(torch.ones(2, 4, requires_grad=True)).sum().backward()"


def marked(report, role):
    return [(mark.line, mark.label) for mark in report.findings[0].marks if mark.role == role]


def causes(report):
    return [(mark.file, mark.line) for mark in report.findings[0].marks if mark.role == "cause"]


@pytest.mark.parametrize(
    ("expression", "spelled"),
    [
        ("x * x", "*"),
        ("x ** 2", "**"),
        ("x @ x", "@"),
        ("x.sin()", "x.sin()"),
        ("torch.mul(x, x)", "torch.mul"),
        ("(w + 2).atan2(x)", ".atan2()"),
    ],
)
def test_an_operation_is_spelled_as_the_user_wrote_it(notebook, expression, spelled):
    notebook.run("w = torch.ones(3, requires_grad=True)")
    report = notebook.check(f"x = w + 1\ny = {expression}\nx[0] = 0\ny.sum().backward()")
    assert marked(report, "save")[0][1].startswith(f"`{spelled}` keeps this")


@pytest.mark.parametrize("flags", ["", "--light"])
@pytest.mark.parametrize(("definition", "line"), [(LAYERS, 5), (BLOCK, 6)])
def test_the_line_that_made_a_layer_work_in_place_is_marked(notebook, definition, line, flags):
    notebook.setup(definition)
    assert causes(notebook.check(BACKWARD, flags)) == [("In[2]", line)]


def test_a_layer_that_a_file_built_is_marked_there(notebook, tmp_path, monkeypatch):
    source = (
        "from torch import nn\ndef build():\n    return nn.Sequential(nn.Tanh(), nn.ELU(1, True))\n"
    )
    (tmp_path / "built_elsewhere.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    notebook.run("import built_elsewhere\nmodel = built_elsewhere.build()")
    ((file, line),) = causes(notebook.check(BACKWARD))
    assert file.endswith("built_elsewhere.py") and line == 3


def test_no_line_is_marked_where_two_could_have_built_the_layer(notebook):
    notebook.run("layers = [nn.ELU(inplace=True), nn.Sigmoid(), nn.ELU(inplace=True)]")
    notebook.run("model = nn.Sequential(*layers[1:])")
    assert causes(notebook.check(BACKWARD)) == []


def test_the_headline_names_both_layers(notebook):
    notebook.setup(LAYERS)
    report = notebook.check(BACKWARD)
    assert report.findings[0].message == (
        "`nn.ReLU(inplace=True)` at `model.3` overwrites the output of `nn.Sigmoid`, "
        "which backward still needs"
    )
    assert not re.search(r"unnamed|internal|bump|relu_", str(report))


def test_what_a_large_layer_keeps_inside_is_not_called_its_output(notebook):
    notebook.run("model = nn.TransformerEncoderLayer(4, 2, 8)\nmodel.dropout.inplace = True")
    report = notebook.check(BACKWARD)
    assert "overwrites a tensor in `nn.TransformerEncoderLayer`" in report.findings[0].message
    assert "keeps the output of its `relu`" in marked(report, "save")[0][1]


def test_two_findings_explain_versions_once(notebook):
    notebook.run("w = torch.ones(2, requires_grad=True)")
    report = notebook.check("a = w.exp()\na += 1\nb = a.tanh()\nb += 1\nb.sum().backward()")
    assert len(report.findings) == 2 and str(report).count("makes no copy") == 1


def test_an_iteration_is_named_only_where_it_tells_something(notebook):
    loop = "for i in range(3):\n    y = w.exp()\n    if i == {}:\n        y += 1\n    y.backward()"
    notebook.run("w = torch.ones(1, requires_grad=True)")
    assert "iteration" not in str(notebook.check(loop.format(0)))
    assert re.findall(r"iteration \d", str(notebook.check(loop.format(2)))) == ["iteration 3"]


def test_a_line_that_ran_often_shows_no_version(notebook):
    report = notebook.check("x = torch.zeros(1)\nfor _ in range(5):\n    x += 1", "--by line")
    assert "×5" in str(report) and not re.search(r"v\d", str(report))


def test_a_backward_line_is_not_said_to_keep_nothing(notebook):
    report = notebook.check("y = torch.ones(2, requires_grad=True).exp()\ny.sum().backward()")
    assert report.lines[-1].notes == []


def test_a_statement_of_several_lines_is_shown_whole(notebook):
    report = notebook.check("y = torch.exp(\n    torch.ones(2, requires_grad=True)\n)\ny += 1")
    assert "   3 │     torch.ones(2, requires_grad=True)" in str(report)
    assert "y = torch.exp(torch.ones(2," in str(report)
