"""The reason beside each write and clone. `test_oracles.py` judges the verdicts at large."""

import re

import pytest

from inplace_magic.torch_compat.versions import READS_SLOTS

SETUP = """
    w, x = torch.ones(3, requires_grad=True), torch.ones(3)
    net = nn.Linear(3, 1)
    opt = torch.optim.Adam(net.parameters())
"""
WRITES = {
    "h = w + 1\nh += 1  # <-\nh.sum().backward()": "harmless: nothing had saved it",
    "h = w.exp()\nh += 1  # <-\nw.sum().backward()": "harmless: line 2 had saved it, but no",
    "h = w.exp()\nh.sum().backward()\nh.data.mul_(2)  # <-": "harmless: backward had already run",
    "net(w).backward()\nopt.step()  # <-": "harmless: backward had already run",
    "h = (w + 1).detach()\nh *= 2  # <-\n(h * w).sum().backward()": "harmless: nothing had",
    "x.data = w.data + 1  # <-": "harmless: nothing had saved it",
    "h = w + 1\nh.data.mul_(2)  # <-\nh.sum().backward()": "PyTorch does not record",
    "h = w + 1\na = h.detach().numpy()\na *= 2  # <-\nh.sum().backward()": "PyTorch does not",
    "y = net(w)\ny.backward()\nopt.step()  # <-\ny.backward()": "comes between two backward passes",
    "y = net(w)\ny.backward()\nnet(w).backward()\nx += 1  # <-\ny.backward()": "harmless: nothing",
    "net(w).backward(retain_graph=True)\ny = net(w)\ny.backward(retain_graph=True)\n"
    "opt.step()  # <-": "harmless: line 3 had saved it",
    "y = net(w)\nw.sum().backward()\nnet.weight.data.mul_(2)  # <-": "if a backward follows",
    "w.sum().backward()\ny = x * w\nx.numpy()[0] = 5  # <-\nz = 1": "if a backward follows",
    "h = w + 1\nw.sum().backward()\nh.data.mul_(2)  # <-": "PyTorch does not record",
    "w.sum().backward()\nh = w + 1\nwith torch.no_grad():\n  h *= 2  # <-": "does not record",
    "h = w + 1\na = h.detach()\nh.sum().backward()\na *= 2  # <-": "harmless: nothing had saved",
    "net.bias.data = (w * 2)[:1]  # <-": "`.data =` takes the values alone",
    "for _ in range(9):\n  h = w + 1\n  with torch.set_grad_enabled(_ < 8):\n    h *= 2  # <-": (
        "PyTorch does not record"
    ),
}
CLONES = {
    "y = x.clone()  # <-\n(y * w).sum().backward()": "is needless",
    "y = (w * 2).clone()  # <-\ny += 1\ny.sum().backward()": "is needless",
    "y = w.exp().clone()  # <-\ny += 1\ny.sum().backward()": "from changing what line 2 saved",
    "y = x.clone()  # <-\ny += 1": "stops the write on line 3",
    "y = x\nfor i in range(9):\n  y = y.clone()  # <-\ny += 1": "stops the write on line 5",
    "y = torch.from_numpy(np.ones(3)).clone()  # <-": "separates a tensor from memory that NumPy",
    "y = x.clone()  # <-\ny.numpy()": "separates a tensor from memory that NumPy",
    "with torch.no_grad():\n  y = w.clone()  # <-": "gives a copy without a gradient",
    "y = x.expand(2, 3).clone()  # <-": "also changes how the elements lie",
    "y = w.clone()  # <-\ny.retain_grad()": "gives a tensor whose gradient",
    "y = x.clone()  # <-\ny.requires_grad = True\ny.sum().backward()": "gives a tensor whose",
    "y = w.clone()  # <-\ntorch.autograd.grad((y + w).sum(), y)": "gives a tensor whose gradient",
}


def marked_notes(report, cell):
    (code,) = re.findall(r"\S.*# <-", cell)
    (line,) = (line for line in report.lines if line.code == code)
    return [note for note in line.notes if note.kind.endswith(("write", "clone"))]


@pytest.mark.parametrize(("cell", "words"), (WRITES | CLONES).items())
def test_each_gets_its_reason(notebook, cell, words):
    notebook.setup(SETUP)
    (note,) = marked_notes(notebook.check(cell), cell)
    assert words in note.text
    assert (note.kind == "harmless-write") == words.startswith("harmless")
    assert (note.kind == "needless-clone") == ("needless" in words)


@pytest.mark.parametrize(
    "cell",
    [
        "y = x.clone()  # <-\nraise ValueError",
        "import io\ntorch.save(x[:1].clone(), io.BytesIO())  # <-",
        "y = torch.zeros(5, dtype=torch.uint8)[1:].clone()  # <-\ny.view(torch.float32) + 1",
        "y = x[1:].clone()  # <-\ny.as_strided((1,), (1,), 0) + 1",
        "net(x).backward(); opt.step()\nm = opt.state[net.bias]['step'].clone()  # <-\nopt.step()",
        "y = (w + 1).unbind()[0].clone()  # <-\ny += 1",
        "with torch.inference_mode():\n  t = x + 1\nt.clone() * w  # <-",
    ],
)
def test_without_evidence_a_clone_is_not_called_needless(notebook, cell):
    notebook.setup(SETUP)
    assert all(note.kind != "needless-clone" for note in marked_notes(notebook.check(cell), cell))


def test_a_write_to_what_an_unchecked_cell_saved_is_not_harmless(notebook):
    notebook.setup(SETUP + "    y = (x * w).sum()")
    (note,) = notebook.check("x += 1").lines[0].notes
    seen = "a graph from an earlier cell saved it, and may still need it"
    assert note.text == (seen if READS_SLOTS else "nothing that the check saw had saved it")


@pytest.mark.parametrize("layer", ["GRU(3, 3)", "GRUCell(3, 3)", "LSTMCell(3, 3)"])
def test_a_recurrent_layer_loses_no_gradient(notebook, layer):
    notebook.setup(SETUP + f"    rnn = nn.{layer}")
    report = notebook.check("for _ in range(9):\n  rnn(w.expand(2, 3))[0].sum().backward()")
    assert [note for line in report.lines for note in line.notes if note.kind == "write"] == []


@pytest.mark.parametrize("write", ["F.silu({}, inplace=True)", "{}.clamp_(0, 1)", "{}.mul_(w)"])
def test_a_write_through_a_view_saves_as_much_as_one_to_its_base(notebook, write):
    notebook.setup(SETUP)
    cells = [f"h = w * 2\n{write.format(target)}\nh.sum().backward()" for target in ("h", "h[:]")]
    to_base, to_view = (notebook.check(cell).lines[1].saves for cell in cells)
    assert len(to_view) == len(to_base) > 0


@pytest.mark.parametrize(
    ("line", "is_explained"),
    [
        ("h = 3", True),
        ("del h", True),
        ("y = None", True),
        ("h = torch.zeros(3)", True),
        ("unsaved = 3", False),
        ("h = y.sin()", False),
    ],
)
def test_a_name_that_lets_go_of_a_saved_tensor_is_explained(notebook, line, is_explained):
    notebook.setup(SETUP)
    cell = f"h = w + 1\ny = (h * h).exp()\nunsaved = y + 1\nz = unsaved.sum()\n{line}\nz.backward()"
    notes = [note for row in notebook.check(cell).lines if row.code == line for note in row.notes]
    assert any("the saved tensor stays as it was" in note.text for note in notes) == is_explained


def test_a_step_in_a_hook_is_no_write_to_a_gradient(notebook):
    notebook.setup(SETUP + "    def descend(p):\n        p.data.sub_(p.grad)")
    report = notebook.check("w.register_post_accumulate_grad_hook(descend)\nw.sum().backward()")
    assert [note.kind for note in report.lines[-1].notes] == ["harmless-write"]


def test_a_failed_run_explains_nothing_in_the_next(notebook):
    notebook.setup(SETUP)
    notebook.check("leftover = (x * w).sum()\nraise ValueError")
    report = notebook.check("x += 1")
    assert report.ok and report.lines[0].notes[0].text == "harmless: nothing had saved it"


def test_a_second_backward_names_the_first_even_if_the_forward_was_unchecked(notebook):
    notebook.setup(SETUP + "    y = w.exp().sum()")
    (finding,) = notebook.check("y.backward()\ny.backward()").findings
    assert [mark.line for mark in finding.marks] == [2, 3]


def test_a_write_into_a_reused_tensor_is_the_freed_part(notebook):
    notebook.setup(SETUP)
    report = notebook.check("for _ in range(2):\n    x[:1] = w[:1]\n    x.sum().backward()")
    assert [place.line for place in report.findings[0].saves] == [3]
    assert "not observed" not in str(report) and "harmless" not in str(report)
