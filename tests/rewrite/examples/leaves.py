"""For each rule of `rules/leaves`, code that it fixes and code that it must leave."""

from tests.rewrite.examples.programs import BACK, training

# Each cell stands with a piece of the rewritten text.
FIXES = {
    "no_grad": [
        ("v = b.clone().requires_grad_()\nv += 1; v.clamp_(0, 1)", "():\n    v += 1; v.clamp_"),
        ("w.sum().backward()\nw -= w.grad", "no_grad():\n    w -= w.grad"),
        ("G[0].weight.zero_()\nk = 1\nG[0].bias.zero_()", "no_grad():\n    G[0].bias.zero_()"),
    ],
    "drop_requires_grad": [("y = torch.zeros(6, requires_grad=True)\ny += w" + BACK, "zeros(6)")],
    "leave_leaf": [("y = w\ny += G(x).sum()" + BACK, "y = y + G(x).sum()")],
}

# Each cell stands with a piece of the reason, and the code of the line that the reason names.
LEAVES = {
    "no_grad": [
        (
            training("D[0].bias.copy_(G(x)[0])", "loss = D(x).sum()", optimizer="g"),
            "the tensor itself should change",
            None,
        ),
        ("y = w\ny += G(x).sum()" + BACK, "the tensor itself should change", None),
        (
            "def f(t):\n    t *= 2\n    return t.exp()\ny = f(w)" + BACK,
            "the tensor itself should change",
            None,
        ),
        (
            "w -= torch.autograd.grad(w.exp().sum(), w, create_graph=True)[0]",
            "the tensor itself should change",
            None,
        ),
    ],
    "drop_requires_grad": [
        (
            "y = torch.zeros(6, requires_grad=True)\ny += w" + BACK + "\ny.grad",
            "may use the gradient of `y`",
            "y.grad",
        ),
    ],
    "leave_leaf": [
        ("w.sum().backward()\nw -= w.grad", "a new tensor would get no `.grad`", "w -= w.grad"),
        (
            "for p in G.parameters():\n    p *= 2",
            "nothing after this line would use a new `p`",
            "p *= 2",
        ),
    ],
}
