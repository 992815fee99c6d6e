"""Wrong gradients that no version counter shows, and their harmless neighbours."""

import re

import pytest

SETUP = """
    from torch.utils import dlpack
    w, v = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    x, weights = torch.ones(3), torch.tensor([1.0, 2.0, 3.0])

    def function(backward, keep=lambda ctx, x: None):
        def forward(ctx, x):
            keep(ctx, x)
            return x.clone()
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type("Custom", (torch.autograd.Function,), methods).apply

    class Box:
        def __init__(self, content):
            self.content = content
"""
NEGATE = "def negate(ctx, g):\n    return g.mul_(-1)  # <-\n"
DOUBLE = "def double(g):\n    g *= 2  # <-\n"
AUTOCAST = """
layer = nn.Linear(3, 1)
opt = torch.optim.SGD(layer.parameters(), lr=0.1)
with torch.autocast("cpu", dtype=torch.bfloat16, {}):
    for step in range(3):
        layer(x).sum().backward()
        {}  # <-
"""
WRONG = {
    "a sum's other branch": NEGATE + "((w * 2 + function(negate)(v)) * weights).sum().backward()",
    "a residual": NEGATE + "h = w * 2\n((h + function(negate)(h)) * weights).sum().backward()",
    "behind a view": NEGATE
    + "(((w * 2).view(3) + function(negate)(v).view(3)) * weights).sum().backward()",
    "a returned gradient": NEGATE
    + "torch.autograd.grad(((w + function(negate)(v)) * weights).sum(), [w, v])",
    "a hook": DOUBLE
    + "a, b = w * 2, v * 2\nb.register_hook(double)\n((a + b) @ weights).backward()",
    "autocast": AUTOCAST.format("", "opt.step()"),
    "autocast and .data": AUTOCAST.format("", "layer.weight.data -= 0.1"),
    "autocast, .data and autograd.grad": AUTOCAST.format("", "layer.weight.data -= 0.1").replace(
        "layer(x).sum().backward()", "torch.autograd.grad(layer(x).sum(), layer.weight)"
    ),
    "a number read in a checkpoint": """
from torch.utils.checkpoint import checkpoint
y = checkpoint(lambda t: (t * x[0].item()).sin(), w, use_reentrant=False)
x += 1  # <-
y.sum().backward()
""",
    "an array on ctx": """
def keep(ctx, x):
    ctx.array = x.detach().numpy()[:]
h = w * 2
y = function(lambda ctx, g: g * torch.tensor(ctx.array.copy()), keep)(h)
h += 1  # <-
y.sum().backward()
""",
    "NumPy's own array on ctx": """
scale = np.ones(3, dtype=np.float32)
y = function(lambda ctx, g: g * float(ctx.s[0]), lambda ctx, x: setattr(ctx, "s", scale))(w)
scale[0] = 5  # <-
y.sum().backward()
""",
    "a helper on ctx": """
y = function(lambda ctx, g: g * ctx.b.content, lambda ctx, _: setattr(ctx, "b", Box(x)))(w)
x += 1  # <-
y.sum().backward()
""",
    "statistics": """
y = w * x
torch.batch_norm_update_stats(torch.rand(4, 3), torch.zeros(3), x, 0.5)  # <-
y.sum().backward()
""",
    "DLPack": """
y = w[1:] * x[1:]
dlpack.from_dlpack(dlpack.to_dlpack(x[2:])).zero_()  # <-
y.sum().backward()
""",
    "sparse values": """
adjacency = torch.eye(3).to_sparse_csr()
y = torch.sparse.mm(adjacency, w[:, None])
adjacency.values().data.mul_(0.5)  # <-
y.sum().backward()
""",
}
RIGHT = {
    "a gradient of its own": NEGATE + "(function(negate)(v) * weights + w).sum().backward()",
    "a branch that is done": NEGATE
    + "r = function(negate)(v)\n((r + w * 2) * weights).sum().backward()",
    "a leaf that has its copy": NEGATE + "((w + function(negate)(v)) * weights).sum().backward()",
    "a broadcast branch": NEGATE + "((w.sum() + function(negate)(v)) * weights).sum().backward()",
    "parts of a cat": NEGATE
    + "(torch.cat([w * 2, function(negate)(v)]) * torch.ones(6)).sum().backward()",
    "a copy of the gradient": "def negate(ctx, g):\n    g = g.clone()\n    return g.neg_()\n"
    + "((w * 2 + function(negate)(v)) * weights).sum().backward()",
    "a clamp that changes nothing": "a, b = w * 2, v * 2\nb.register_hook(lambda g: g.clamp_(0))\n"
    + "((a + b) @ weights).backward()",
    "a hook's own total": "a, b = w * 2, v * 2\nb.register_hook(lambda g, t=x: t.add_(g) * 0 + g)\n"
    + "((a + b) @ weights).backward()",
    "autocast without its cache": AUTOCAST.format("cache_enabled=False", "opt.step()"),
    "DLPack elsewhere": WRONG["DLPack"].replace("x[2:]", "x[:1]"),
    "an array that backward ignores": WRONG["an array on ctx"].replace("ctx.array.copy()", "2."),
}


@pytest.mark.parametrize("cell", WRONG.values(), ids=WRONG)
def test_a_wrong_gradient_is_blamed_on_its_write(notebook, cell):
    notebook.setup(SETUP)
    (finding,) = notebook.check(cell).findings
    assert notebook.error is None and (finding.kind, finding.severity) == ("silent-write", "error")
    assert [place.code for place in finding.writes] == re.findall(r"\S.*# <-", cell)


@pytest.mark.parametrize("cell", RIGHT.values(), ids=RIGHT)
def test_a_right_gradient_raises_no_alarm(notebook, cell):
    notebook.setup(SETUP)
    report = notebook.check(cell)
    assert notebook.error is None and report.ok and not report.blind_spots


@pytest.mark.parametrize(
    ("hook", "write"),
    [
        ("lambda g: g * x", "x.zero_()"),
        ("lambda g, box=Box([x]): g * box.content[0]", "x[0] = 0"),
        ("lambda g: g * float(array[0])", "array[0] = 0"),
    ],
)
def test_a_change_to_what_a_hook_keeps_is_named(notebook, hook, write):
    notebook.setup(SETUP)
    lines = ["array = np.ones(3)", "h = w * 2", f"h.register_hook({hook})", "h.sum().backward()"]
    assert not notebook.check("\n".join(lines)).blind_spots
    report = notebook.check("\n".join([*lines[:3], write, lines[3]]))
    assert "line 4 refers to" in report.blind_spots[0] and "harmless" not in str(report)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [8, 400])
def test_weights_that_are_put_back_to_within_rounding_are_unchanged(notebook, size, dtype):
    notebook.setup(f"""
        layer = nn.Linear({size}, {size}, dtype=torch.{dtype})
        adapter = torch.randn_like(layer.weight) * layer.weight.detach().std()
        x = torch.ones({size}, dtype=torch.{dtype}, requires_grad=True)
    """)
    cell = "y = layer(x).sum()\nlayer.weight.data += adapter\nlayer.weight.data -= {}\ny.backward()"
    assert notebook.check(cell.format("adapter")).ok
    assert not notebook.check(cell.format("adapter * 0.9")).ok


@pytest.mark.parametrize(
    ("steps", "is_in_doubt"), [("y = w * 2\nx.zero_()", True), ("x.zero_()\ny = w * 2", False)]
)
def test_a_leafs_hook_is_in_doubt_only_for_a_write_since_the_forward(notebook, steps, is_in_doubt):
    notebook.setup(SETUP)
    report = notebook.check(f"w.register_hook(lambda g: g * x)\n{steps}\ny.sum().backward()")
    assert any("refers to `x`" in words for words in report.blind_spots) is is_in_doubt
    assert ("harmless" not in str(report)) is is_in_doubt
