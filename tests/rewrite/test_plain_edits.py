"""The fix is the edit that a maintainer would write, and a copy is made only where it is needed."""

import difflib

import pytest

from tests.support import rewritten

SETUP = "x = torch.randn(3, 4)\nlin = nn.Linear(4, 4)\nw = torch.ones(4, requires_grad=True)\n"
BACK = "\ny.sum().backward()"


def module(name, layers, *forward):
    head = f"class {name}(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
    built = "".join(f"        {line}\n" for line in layers)
    return f"{head}{built}    def forward(self, x):\n" + "".join(f"        {s}\n" for s in forward)


def function(*lines):
    return "def f(x):\n" + "".join(f"    {line}\n" for line in lines) + "y = f(x)" + BACK


def new_lines(cell, after):
    lines = difflib.ndiff(cell.splitlines(), after.splitlines())
    return [line[2:].strip() for line in lines if line.startswith("+ ")]


RESIDUAL = module("Res", ["self.a = nn.Linear(4, 4)"], "x += self.a(x)", "return x")
RELU = ["self.a = nn.Linear(4, 4)", "self.relu = nn.ReLU(inplace=True)"]
# Each cell stands with all the lines that its fix adds.
EDITS = {
    "an argument that the caller gives away": (
        RESIDUAL + "net = nn.Sequential(lin, Res(), Res())\ny = net(x)" + BACK,
        ["x = x + self.a(x)"],
    ),
    "an argument that the caller reads again": (
        RESIDUAL + "net = Res()\n" + function("h = lin(x)", "return net(h) * h"),
        ["x += self.a(x.clone())"],
    ),
    "a function that other code calls too": (
        "def double(t):\n    t *= 2\n    return t\ndef later(t):\n    double(t)\n"
        + function("return double(lin(x).exp())"),
        ["return double(lin(x).exp().clone())"],
    ),
    "an in-place activation after the sum": (
        module("B", RELU, "h = self.relu(self.a(x))", "h += x", "return self.relu(h)")
        + "net = B()\ny = net(x)"
        + BACK,
        ["h = h + x"],
    ),
    "a dtype elsewhere in the program": (
        function("h = lin(x).relu()", "h += x", "return h.double()"),
        ["h = h + x"],
    ),
    "an operand that would promote": (
        function("h = lin(x).relu()", "h += x.double()", "return h"),
        ["h = lin(x).relu().clone()"],
    ),
    "a list that was appended to": (
        function("hs = []", "for i in range(2):", "    hs.append(lin(x).relu())").replace(
            "y = f", "    hs[0] += hs[1]\n    return hs[0]\ny = f"
        ),
        ["hs[0] = hs[0] + hs[1]"],
    ),
    "a list that holds one tensor twice": (
        function("hs = [lin(x).relu()] * 2", "hs[0] += x", "return hs[1]"),
        ["hs = [lin(x).relu().clone()] * 2"],
    ),
    "a list that a loop goes over": (
        function(
            "hs = [lin(x).relu() for i in range(3)]",
            "for i, h in enumerate(hs[:-1]):",
            "    hs[i + 1] += h",
            "return hs[-1]",
        ),
        ["hs = [lin(x).relu().clone() for i in range(3)]"],
    ),
    "two parts of a split": (
        function("q, k = lin(x).chunk(2, 1)", "q *= 2", "k /= 2", "return q * k"),
        ["q = q * 2", "k = k / 2"],
    ),
    "a part whose whole is read": (
        function("h = lin(x)", "q, k = h.chunk(2, 1)", "q *= 2", "return h"),
        ["q, k = h.tensor_split(2, 1)"],
    ),
    "only the layer at fault": (
        "net = nn.Sequential(\n    lin,\n    nn.ELU(inplace=True),\n    nn.Tanh(),\n"
        "    nn.ELU(2.0, inplace=True),\n)\ny = net(x)" + BACK,
        ["nn.ELU(2.0),"],
    ),
    "a layer that a configuration builds": (
        "layers = [\n    dict(type='Tanh'),\n    dict(type='ReLU', inplace=True),\n]\n"
        "net = nn.Sequential(lin, *[getattr(nn, c.pop('type'))(**c) for c in layers])\n"
        "y = net(x)" + BACK,
        ["dict(type='ReLU', inplace=False),"],
    ),
    "a model that has no name": (
        module("B", RELU, "h = self.a(x).tanh()", "return self.relu(h)") + "y = B()(x)" + BACK,
        ["self.relu = nn.ReLU()"],
    ),
    "one copy for many saves": (
        function("b = x * 2", "y = sum(w * b for i in range(9))", "b[0] = 0", "return y + b"),
        ["b = b.clone()"],
    ),
    "two in-place calls on a leaf": (
        "y = w\ny = F.relu(y, inplace=True)\ny = F.dropout(y, inplace=True)" + BACK,
        ["y = F.relu(y)", "y = F.dropout(y)"],
    ),
    "two sums that start as leaves": (
        "a = torch.zeros(4, requires_grad=True)\nb = torch.ones(4, requires_grad=True)\n"
        "a += lin(x)[0]\nfor i in range(2):\n    b += lin(x)[i]\ny = a * b" + BACK,
        ["a = torch.zeros(4)", "b = torch.ones(4)"],
    ),
    "two expanded tensors": (
        "a = torch.zeros(1).expand(4)\nb = torch.ones(1).expand(4)\na += w\nb *= w\ny = a + b"
        + BACK,
        ["a = torch.zeros(1).expand(4).clone()", "b = torch.ones(1).expand(4).clone()"],
    ),
    "two writes to a view of each bias": (
        "for head in [lin]:\n    bias = head.bias.view(2, 2)\n    bias[0] *= 2\n    bias[1] += 1\n"
        "    head.bias = nn.Parameter(bias.view(-1))\ny = lin(x)" + BACK,
        ["with torch.no_grad():", "bias[0] *= 2", "bias[1] += 1"],
    ),
}


@pytest.fixture
def check(notebook):
    def fresh(cell):
        notebook.setup(SETUP)
        return notebook.check(cell)

    return fresh


@pytest.mark.parametrize("name", EDITS)
def test_the_fix_adds_only_these_lines_and_runs(notebook, check, name):
    cell, expected = EDITS[name]
    after = rewritten(check(cell))
    assert new_lines(cell, after) == expected
    assert check(after).ok and notebook.error is None


def test_a_cell_that_ran_before_gets_the_same_edit(check):
    cell, expected = EDITS["only the layer at fault"]
    check(cell)
    assert new_lines(cell, rewritten(check(cell))) == expected


@pytest.mark.parametrize(
    ("cell", "size"),
    [
        ("y = w.exp()\ny += 1" + BACK, None),
        ("y = w.exp()\ny[0] = 1" + BACK, 16),
        ("y = w * x[0]\nx[0] = 1" + BACK, 16),
        ("y = w.double().exp()\ny[0] = 1" + BACK, 32),
        ("y = torch.zeros(1, 4).expand(5, 4)\ny[0:] += w" + BACK, 80),
        ("y = x * w\ny[1:] += y[:-1]" + BACK, 32),
        ("y = lin(x * w)\nlin.weight.data.mul_(2)\ny = y + lin(x)" + BACK, 160),
    ],
)
def test_a_fix_that_copies_says_how_many_bytes(check, cell, size):
    assert check(cell).fix.copied_bytes == size


def test_no_grad_is_not_put_around_a_write_that_is_then_differentiated(check):
    data = check("y = F.relu(w, inplace=True)" + BACK).to_dict()
    assert not data["alternatives"]
    assert any("the gradient would skip it" in each["reason"] for each in data["declined"])


@pytest.mark.parametrize(
    "cell", ["w **= 2\ny = w" + BACK, "y = torch.zeros(3, 4, requires_grad=True)\ny[0] = lin(x[0])"]
)
def test_no_grad_is_only_a_choice_if_a_backward_may_need_the_write(check, cell):
    report = check(cell)
    assert report.fix is None and "no_grad" in report.alternatives[1].summary


def test_a_clamp_through_data_is_offered_as_a_recorded_operation(notebook, check):
    report = check("y = (w * torch.arange(4)).exp()\ny.data.clamp_(max=5)" + BACK)
    assert report.fix.keeps_values
    check(report.alternatives[0].sources[0].after.partition("\n")[2])
    assert notebook["w.grad"].tolist() == pytest.approx([0, 2.71828, 0, 0], abs=1e-4)


def test_hooks_are_no_fix_for_an_operation_in_the_users_own_code(check):
    saving = "scale = x if len(x) else 1.0\ny = w * scale\nx[0] = 0\ny = y + x"
    report = check(saving + BACK)
    assert all("hooks" not in source.after for source in (report.fix.sources if report.fix else []))
    assert any("hooks" in each.sources[0].after for each in report.alternatives)
