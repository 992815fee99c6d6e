"""For each rule of `rules/carried_graph`, code that it fixes and code that it must leave."""

from tests.rewrite.examples.programs import (
    BANK,
    CACHE,
    CACHED_PROPERTY,
    EPISODES,
    LATE_STATE,
    MEMOISED,
    ONCE,
    RNN,
    training,
)

LAYER = """class Layer(nn.Module):
    def __init__(self, size=6):
        super().__init__()
        self.bias = nn.Parameter(torch.ones(size))
        {}
    def forward(self):
        {}
layer = Layer()
layer_opt = torch.optim.SGD(layer.parameters(), lr=0.1)
"""


def with_layer(made, forward="return (self.scale * self.bias).sum()"):
    return training("loss = layer()", before=LAYER.format(made, forward), optimizer="layer_opt")


def averaging(*lines, first="0"):
    """Returns a loop whose `mean` is a tensor at the fault, and something else at other times."""
    cell = training("y = G(x).tanh().mean()", *lines, "loss = (y - mean) * y", optimizer="g")
    return f"mean = {first}\n" + cell.replace("range(3)", "range(7)")


STATEFUL = "self.h = (self.h + 1).tanh() * self.bias\n        return self.h.sum()"
RESET = "self.reset()\n    def reset(self):\n        self.h = torch.ones(6)"
EITHER_CELL = """def blank(kind):
    zeros = torch.zeros(1, 2)
    return (zeros, zeros) if kind is nn.LSTM else zeros
for kind in (nn.LSTM, nn.GRU):
    rnn, h = kind(2, 2), None
    h = blank(kind)
    for i in range(3):
        y, h = rnn(x, h)
        y.sum().backward()
"""
CLOSURE = """lbfgs = torch.optim.LBFGS(G.parameters())
y = G(x)
def closure():
    lbfgs.zero_grad()
    loss = y.pow(2).mean()
    loss.backward()
    return loss
lbfgs.step(closure)
"""
PENALISED = training(
    "s['h'] = cell(x, s['h'])",
    "(slope,) = torch.autograd.grad(s['h'].sum(), x, create_graph=True)",
    "loss = s['h'].sum() + slope.norm()",
    before="s = {'h': None}\nx.requires_grad_()\n",
)
RETURNED = """scores = []
def learn():
    return sum(scores).backward()
for i in range(3):
    scores.append(G(x).sum())
    learn()
    g.step()
"""

# Each cell stands with a piece of the rewritten text.
FIXES = {
    "detach_state": [
        (
            training(
                LATE_STATE, "s = {0: h, 1: slow}", "loss = h.sum()", before="s = {0: x, 1: None}\n"
            ).replace("range(3)", "range(5)"),
            "s.update(",
        ),
        (
            training(LATE_STATE, "s = h, slow", "loss = h.sum()", before="s = x, None\n").replace(
                "range(3)", "range(5)"
            ),
            "s[1].detach() if",
        ),
        (
            training(
                "past.keys = cell(x, past.keys)",
                "loss = past.keys.sum()",
                before="import argparse\npast = argparse.Namespace(keys=None)\n",
            ),
            "past.keys = past.keys.detach()",
        ),
        (RNN, "loss.backward()\n    h = h.detach()"),
        (averaging("mean = max(0, mean + y + (2 if i < 4 else -99))"), "if torch.is_tensor(mean):"),
        (averaging("if i > 1: mean = 0.9 * mean + y"), "if torch.is_tensor(mean):"),
        (averaging("mean = 0.9 * mean + y"), "backward()\n    mean = mean.detach()"),
        (PENALISED, "loss.backward()\n    s.update("),
        (EITHER_CELL, "if isinstance(h, tuple) else h.detach()"),
        (
            training(
                "s = {'h': (cell(x, s['h'][0]), None)}",
                "loss = s['h'][0].sum()",
                before="s = {'h': (None, None)}\n",
            ),
            "{key: (held[0].detach(),",
        ),
    ],
    "restart_state": [
        (RNN, "for i in range(3):\n    h = torch.zeros(4, 2)"),
        (RNN.replace("for i", "size = h.shape\nfor i"), "2)\nsize = h.shape\nfor i"),
        (with_layer("self.h = 0 * self.bias.data", STATEFUL), "layer.h = 0 * layer.bias.data"),
        (with_layer("self.h = torch.zeros(size)", STATEFUL), "torch.zeros_like(layer.h)"),
        (
            with_layer(RESET, STATEFUL),
            "range(3):\n    layer.reset()",
        ),
    ],
    "update_in_place": [
        (
            training("loss = w.pow(2).sum()", optimizer="o", after="w = w / w.norm()"),
            "w.copy_(w / w.norm())",
        ),
        (
            training(
                "loss = w.pow(2).sum()",
                optimizer="o",
                after="w = w.div(\n        2,  # half\n    )",
            ),
            "w.copy_(w.div(\n            2,  # half\n        ))",
        ),
    ],
    "detach_store": [(BANK, "bank.append(q.detach())")],
    "clear_store": [
        (EPISODES, "scores.clear()\n    rewards.clear()"),
        (RETURNED, "g.step()\n    scores.clear()"),
    ],
    "make_parameter": [
        (with_layer("self.scale = 0.5 * nn.Parameter(b + 1)"), "nn.Parameter(0.5 * (b + 1))")
    ],
    "compute_at_use": [
        (
            with_layer("self.std = self.bias.exp()\n        self.scale = self.std**2"),
            "(self):\n        self.std = self.bias.exp()\n        self.scale = self.std**2\n",
        )
    ],
    "detach_constant": [
        (
            training("loss = (G(x) - t).pow(2).sum()", before="t = D(x)\n", optimizer="g").replace(
                "t = D(x)", "t = nn.Linear(2, 2)(x)"
            ),
            "(x).detach()",
        )
    ],
    "detach_computed": [(ONCE, "scale = w.exp().detach()")],
    "compute_in_loop": [
        (CLOSURE, "def closure():\n    y = G(x)\n"),
        (ONCE.replace("w.exp()\n", "w.exp(); k = scale.shape\n"), "w.exp(); k = scale.shape\nfor"),
        (ONCE, "for i in range(3):\n    scale = w.exp()"),
        (ONCE.replace("w.exp()\n", "(w * b).exp()\nb = None\n"), "scale = (w * b_before).exp()"),
    ],
    "drop_cache": [
        (
            training("loss = table().sum()", before=CACHE, optimizer="o"),
            "):\n        self.memo = w",
        ),
        (training("loss = table().sum()", before=MEMOISED, optimizer="o"), "tools\ndef table"),
        (training("loss = it.table.sum()", before=CACHED_PROPERTY, optimizer="o"), "@property"),
    ],
}

# Each cell stands with a piece of the reason, and the code of the line that the reason names.
LEAVES = {
    "detach_state": [
        (
            RNN.replace("h = torch.zeros(4, 2)", "h = G(x)").replace(
                "c.step()", "c.step(); g.step()"
            ),
            "`h` should carry its values over",
            None,
        ),
        (
            training("loss = loss + cell(x).sum()", before="loss = 0\n"),
            "only this iteration's part",
            None,
        ),
        (with_layer(RESET, STATEFUL), "`layer.h` should carry its values over", None),
    ],
    "restart_state": [
        (BANK, "in a list that this line adds to", "bank.append(q)"),
        (
            training(
                "loss = v.pow(2).sum()",
                optimizer="o",
                after="v = v / v.norm()",
                before="v = torch.ones(2, requires_grad=True)\no = torch.optim.SGD([v], lr=0.1)\n",
            ),
            "makes a parameter",
            "v = torch.ones(2, requires_grad=True)",
        ),
    ],
    "update_in_place": [
        (RNN, "computes `h` from several parameters", "h = cell(x, h)"),
    ],
    "detach_store": [
        (EPISODES, "no gradient left to compute", "loss.backward()"),
    ],
    "clear_store": [
        (RNN, "no list was found", None),
    ],
    "detach_constant": [
        (ONCE, "comes from `w`, which training may change", None),
    ],
    "make_parameter": [
        (
            training("loss = (t * w).sum()", before="t = nn.Parameter(b).exp()\n", optimizer="o"),
            "keeps the result in a module",
            None,
        ),
    ],
    "compute_at_use": [
        (
            with_layer("self.scale = (self.bias / size).exp()"),
            "variables that only its method has",
            "self.scale = (self.bias / size).exp()",
        ),
    ],
    "detach_computed": [
        (ONCE, "`scale` is meant to stay fixed", None),
    ],
    "compute_in_loop": [
        (
            training("loss = table().sum()", before=CACHE, optimizer="o"),
            "already computes the result inside the loop",
            "self.memo = w.exp()",
        ),
    ],
    "drop_cache": [
        (ONCE, "outside the code that repeats", "scale = w.exp()"),
    ],
}
