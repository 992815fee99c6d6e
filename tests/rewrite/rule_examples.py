"""For each rule, code that it fixes (with a piece of the result) and code that it must leave."""

SETUP = """
import torch as th
w = torch.linspace(1, 2, 6).requires_grad_()
b = torch.ones(6)
x = torch.randn(4, 2)
def net():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
G, D, cell = net(), net(), nn.RNNCell(2, 2)
g, d, c = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (G, D, cell))
o = torch.optim.SGD([w], lr=0.1)
"""
BACK = "\ny.sum().backward()"


def loop(*lines, before=""):
    return before + "for i in range(3):\n" + "".join(f"    {line}\n" for line in lines)


def two_players(between="pass", clear_d="d.zero_grad()"):
    return loop(
        "own, other = D(x).pow(2).sum(), D(G(x)).sum()",
        clear_d,
        "own.backward()",
        "d.step()",
        between,
        "g.zero_grad()",
        "other.backward()",
        "g.step()",
    )


def training(*forward, before="", optimizer="c", after="pass"):
    step = (f"{optimizer}.zero_grad()", "loss.backward()", f"{optimizer}.step()", after)
    return loop(*forward, *step, before=before)


def shared_features(after_first):
    lines = ("f = G(x)", "d.zero_grad()", "g.zero_grad()", "D(f).sum().backward()", after_first)
    return loop(*lines, "d.zero_grad()", "D(f).mean().backward()", "d.step()")


RNN = training("h = cell(x, h)", "loss = h.pow(2).sum()", before="h = torch.zeros(4, 2)\n")
ONCE = training("loss = (scale * w).sum()", before="scale = w.exp()\n", optimizer="o")
SAME_WEIGHTS = loop(
    "out = G(x)",
    "first, second = out.sum(), out.pow(2).sum()",
    "g.zero_grad()",
    "first.backward(retain_graph=True)",
    "g.step()",
    "g.zero_grad()",
    "second.backward()",
    "g.step()",
)
SCORING = "@torch.no_grad()\ndef f(t):\n    t.round_()\n    "
MEMOISED = "import functools\n@functools.lru_cache(maxsize=2)\ndef table():\n    return w.exp()\n"
CACHED_PROPERTY = """from functools import cached_property
class Tables:
    @cached_property
    def table(self):
        return w.exp()
it = Tables()
"""
LATE_STATE = "h, slow = cell(x, s[0] + (0 if s[1] is None else s[1])), cell(x) if i > 1 else None"
BANK = training(
    "q = G(x)",
    "loss = (q @ torch.cat([q, *bank]).T).sum()",
    "bank.append(q)",
    before="bank = []\n",
    optimizer="g",
)
EPISODES = training(
    "scores.append(G(x).sum())",
    "rewards.append(1.0)",
    "loss = (torch.stack(scores) * torch.tensor(rewards)).sum()",
    before="scores, rewards = [], []\n",
    optimizer="g",
)
CACHE = """class Table:
    memo = None
    def __call__(self):
        if self.memo is None:
            self.memo = w.exp()
        return self.memo
table = Table()
"""
GAN = loop(
    "fake = G(x)",
    "d.zero_grad()",
    "D(fake).sum().backward()",
    "d.step()",
    "g.zero_grad()",
    "D(fake).mean().backward()",
    "g.step()",
)
IN_PLACE = "m = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.ELU(inplace=True))\ny = m(x)" + BACK
STATISTICS = "m = nn.BatchNorm1d(2).eval()\na = m(G(x)).sum()\nm.train()\nz = m(x * 3).sum()\n"

SQUARE = """class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        ctx.save_for_backward(t)
        return t * t / 2
    @staticmethod
    def backward(ctx, grad):
        (t,) = ctx.saved_tensors
        return t.mul_(grad)
h = w + 1
y = h * w + Square.apply(h)"""

FIXES = {
    "spare_saved_in_backward": [(SQUARE + BACK, "return t.mul(grad)")],
    "out_of_place": [
        ("y = w.exp()\ny += b" + BACK, "y = y + b"),
        ("y = w.exp()\nth.relu_(y)" + BACK, "y = th.relu(y)"),
        ("y = w.exp()  # y.data, alias, no_grad\ny *= 2" + BACK, "y = y * 2"),
    ],
    "copy_saved": [
        ("y = w * b\nb += 1" + BACK, "w * b.clone()"),
        ("def f(k=1.0):\n    return w * k\ny = f(b)\nb += 1" + BACK, "f(b.clone())"),
        ("def rows():\n    return x\ny = G(rows())\nx += 1" + BACK, "G(rows().clone())"),
        (
            "class Ring:\n    @property\n    def first(self):\n        return x[0]\n"
            "ring = Ring()\ny = G(ring.first)\nx += 1" + BACK,
            "G(ring.first.clone())",
        ),
    ],
    "run_on_copy": [("y = w * 1\nz = y\ny.exp_()\ny[0] = 0" + BACK, "y.copy_(y.clone().exp_())")],
    "copy_before_writing": [
        ("def f(t):\n    t[0] = 0\ny = w * 1\ny.exp_()\nf(y)" + BACK, "y = y.clone()\nf(y)")
    ],
    "write_to_copy": [("y = w.exp()\nz = y\ny[0] = 0" + BACK, "y = y.clone()")],
    "copy_alias": [
        ("y = w.exp()\nz = y.detach()\nz -= 1" + BACK, "y.detach().clone()"),
        ("y = w.exp()\nz = y.detach().numpy()\nz -= 1" + BACK, "y.detach().numpy().copy()"),
    ],
    "copy_argument": [(SCORING + "return t.sum()\ny = w.exp()\nk = f(y)" + BACK, "f(y.clone())")],
    "copy_all_saved": [
        ("y = G(x)\nG[2].weight.data.mul_(2)" + BACK, "lambda t: t):\n    y = G"),
        (
            "m = nn.Sequential(G, nn.Tanh(), nn.ReLU(True))\nk = 1; m(x).sum().backward()",
            "t):\n    k = 1; m(x)",
        ),
    ],
    "switch_off_inplace": [(IN_PLACE, "nn.ELU())")],
    "write_after_backward": [("y = w * b\nb += 1\nk = b.sum()" + BACK, "()\nb += 1\nk = b.sum()")],
    "split_backward": [(STATISTICS + "(a + z).backward()", "(a.detach() + z).backward()")],
    "restrict_backward": [(shared_features("g.step()"), "inputs=list(D.parameters())")],
    "restrict_first_backward": [(GAN, ".sum().backward(inputs=list(D.parameters()))")],
    "retain_graph": [
        ("y = w.exp()" + BACK * 3, "(retain_graph=True)\ny.sum().backward(retain_graph=True)\n"),
        (
            loop("h = cell(x, h)", "h.sum().backward()", before="h = None\n") + "c.step()",
            "retain_graph=True",
        ),
    ],
    "steps_last": [
        (
            two_players().replace("\n    d.step", "; d.step").replace("\n    g.step", "; g.step"),
            "own.backward()\n    pass\n    g.zero_grad()\n"
            "    other.backward(inputs=list(G.parameters()))\n    d.step()\n    g.step()",
        ),
        (two_players(), "other.backward(inputs=list(G.parameters()))\n    d.step()"),
        (two_players("print(D(x))"), "d.step()\n    print(D(x))\n    g.step()"),
    ],
    "gradients_before_step": [
        (two_players("if i == 2: continue"), "torch.autograd.grad(other, trained)\n    d.step()")
    ],
    "step_after_backward": [
        (
            loop("loss = G(x).sum()", "g.step()", "g.zero_grad()", "loss.backward()"),
            "loss.backward()\n    g.step()",
        )
    ],
    "new_forward": [(SAME_WEIGHTS, "g.step()\n    out = G(x)")],
    "one_step": [(SAME_WEIGHTS, "(retain_graph=True)\n    second.backward()")],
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
        (
            training(
                "s = {'h': (cell(x, s['h'][0]), None)}",
                "loss = s['h'][0].sum()",
                before="s = {'h': (None, None)}\n",
            ),
            "{key: (held[0].detach(),",
        ),
    ],
    "restart_state": [(RNN, "for i in range(3):\n    h = torch.zeros(4, 2)")],
    "update_in_place": [
        (
            training("loss = w.pow(2).sum()", optimizer="o", after="w = w / w.norm()"),
            "w.copy_(w / w.norm())",
        )
    ],
    "detach_store": [(BANK, "bank.append(q.detach())")],
    "clear_store": [(EPISODES, "scores.clear()\n    rewards.clear()")],
    "one_backward": [(ONCE, "o.zero_grad()\ntotal_loss.backward()\no.step()")],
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
    "no_grad": [
        ("v = b.clone().requires_grad_()\nv += 1; v.clamp_(0, 1)", "():\n    v += 1; v.clamp_"),
        ("w.sum().backward()\nw -= w.grad", "no_grad():\n    w -= w.grad"),
        ("G[0].weight.zero_()\nk = 1\nG[0].bias.zero_()", "no_grad():\n    G[0].bias.zero_()"),
    ],
    "drop_requires_grad": [("y = torch.zeros(6, requires_grad=True)\ny += w" + BACK, "zeros(6)")],
    "leave_leaf": [("y = w\ny += G(x).sum()" + BACK, "y = y + G(x).sum()")],
    "copy_parts": [
        ("p, q = (w * 1).chunk(2)\ny = p * q\np /= 2" + BACK, "y = p.clone() * q"),
        ("y, z = w.exp().chunk(2)\ny += 1" + BACK, "[part.clone() for part in w.exp"),
    ],
    "index_parts": [
        ("y = w.exp()\np, q = th.chunk(y, 2)\np += 1" + BACK, "th.tensor_split(y, 2)"),
        ("y = w * 1\nfor p in y.chunk(4):\n    p += 1" + BACK, "size = y.chunk(4)[0].size(0)"),
    ],
    "view_with_grad": [
        ("y = w * 1\nwith torch.no_grad():\n    p = y[:2]\np += 1" + BACK, "1\np = y[:2]\np += 1")
    ],
    "copy_expansion": [("y = b[:1].expand(6)\ny += w" + BACK, "expand(6).clone()")],
    "copy_source": [("y = w * 1\ny[1:] += y[:-1]" + BACK, "y[:-1].clone()")],
    "assign_result": [
        ("y = torch.zeros(6)\nz = y\ntorch.mul(w, 2, out=y)" + BACK, "y[...] = "),
        (
            "y = torch.zeros(6)\ntorch.mul(w, 2, out=y)\ntorch.exp(y, out=y)" + BACK,
            "y = torch.exp(y)",
        ),
        (
            "y = torch.zeros(2, 6)\ntorch.exp(w, out=y[0])\nif b[0]:\n    th.sin(w, out=y[1])"
            + BACK,
            "y[1] = th.sin(w)",
        ),
    ],
    "leave_inference_mode": [
        ("with th.inference_mode():\n    y = [w * 2]\ny[0] += 1", "with torch.no_grad():")
    ],
}

LEAVES = {
    "spare_saved_in_backward": [
        SQUARE.replace("return t.mul_(grad)", "u = t[:]\n        t *= grad\n        return u")
        + BACK
    ],
    "out_of_place": [
        "k = torch.zeros(6).int()\ny = w[k]\nk += torch.arange(6)" + BACK,
        "y = w.exp()\ny.retain_grad()\ny += 1" + BACK,
        "y = w.exp()\nlater = lambda y=y: y\ny += 1" + BACK,
        "def keep():\n    kept.append(y)\nkept = []\ny = w.exp()\nif b[0] > 5:\n    keep()\ny += 1"
        + BACK,
        "y = w.exp()\nz = y\ny += 1" + BACK,
        "y, kept = w.exp(), []\nif b[0] > 5:\n    kept.append(y)\ny += 1" + BACK,
        "def f(t):\n    t += 1\n    return t\ny = f(w.exp())" + BACK,
        "y = w.exp()\ny += b if b[0] else b.double()" + BACK,
        "y = w * b\nu = b * 1\ny = w * u\nu.gt_(0)" + BACK,
    ],
    "copy_saved": [
        "def f(m, v, t):\n    return F.batch_norm(G(x), m, v, training=t)\n"
        "m, v = torch.zeros(2), torch.ones(2)\ny = f(m, v, False) + f(m, v, True)" + BACK,
        "m = nn.Sigmoid()\nkept = []\nm.register_forward_hook(lambda *a: kept.append(a[2]))\n"
        "y = m(w)\ny += 1" + BACK,
        loop("loss = (w * w).sum()", "o.step()", "o.zero_grad()", "loss.backward()"),
    ],
    "run_on_copy": ["y = G(x)\nG[2].weight.data.mul_(2)" + BACK],
    "copy_before_writing": ["y = w.exp()\nz = y[:2]\ny[0] = 0" + BACK],
    "write_to_copy": ["def f(t):\n    t[0] = 0\ny = w.exp()\nf(y)" + BACK],
    "copy_alias": ["y = w * w\nw.data.mul_(2)" + BACK],
    "copy_argument": [
        SCORING + "return t\ny = w.exp()\nk = f(y)" + BACK,
        SCORING + "pass\ny = w.exp()\nf(y)" + BACK,
    ],
    "copy_all_saved": [SAME_WEIGHTS],
    "switch_off_inplace": [
        "m = nn.ELU(inplace=True)\ny = w.exp()\ny = m(y) + y" + BACK,
        "m = nn.ELU(inplace=True)\ny = w.exp()\nm(y)" + BACK,
    ],
    "write_after_backward": [
        loop("y = w * b", "b += 1", "if i == 2: continue", "y.sum().backward()"),
        "def f():\n    return b.sum()\ny = w * b\nb += 1\ny = y * f()" + BACK,
        "class K:\n    @property\n    def total(self):\n        return b.sum()\n"
        "k = K()\ny = w * b\nb += 1\ny = y * k.total" + BACK,
        "y = w * b\nb += 1\nglobals()['print']()" + BACK,
        "y = w * b\nb.normal_()\ny = y * torch.rand(())" + BACK,
    ],
    "split_backward": [
        STATISTICS + "loss = a + z\nloss /= 4\nloss.backward()",
        STATISTICS + "g.zero_grad()\n(a + z).backward()",
    ],
    "restrict_backward": [two_players(), SAME_WEIGHTS],
    "restrict_first_backward": [GAN.replace("    g.zero_grad()\n", "")],
    "retain_graph": [
        RNN,
        shared_features("g.step()"),
        ONCE.replace("o.step()", "if i == 9: o.step()"),
    ],
    "steps_last": [
        two_players("if i == 2: continue"),
        two_players("other = other * D(x).sum().item()"),
        two_players(clear_d="pass"),
    ],
    "gradients_before_step": [two_players("other = other * 2"), SAME_WEIGHTS],
    "step_after_backward": [two_players()],
    "new_forward": [
        two_players()
        .replace("    own, o", "    z = x\n    own, o")
        .replace("G(x)", "G(z)")
        .replace("d.step()", "z = None; d.step()")
    ],
    "one_step": [two_players()],
    "detach_state": [
        RNN.replace("h = torch.zeros(4, 2)", "h = G(x)").replace("c.step()", "c.step(); g.step()"),
        training("loss = loss + cell(x).sum()", before="loss = 0\n"),
    ],
    "restart_state": [BANK],
    "update_in_place": [RNN],
    "detach_store": [EPISODES],
    "clear_store": [RNN],
    "one_backward": [ONCE.replace("o.step()", "if i: o.step()")],
    "detach_constant": [ONCE],
    "detach_computed": [ONCE],
    "compute_in_loop": [training("loss = table().sum()", before=CACHE, optimizer="o")],
    "drop_cache": [ONCE],
    "no_grad": [
        training("D[0].bias.copy_(G(x)[0])", "loss = D(x).sum()", optimizer="g"),
        "y = w\ny += G(x).sum()" + BACK,
        "def f(t):\n    t *= 2\n    return t.exp()\ny = f(w)" + BACK,
        "w -= torch.autograd.grad(w.exp().sum(), w, create_graph=True)[0]",
    ],
    "drop_requires_grad": ["y = torch.zeros(6, requires_grad=True)\ny += w" + BACK + "\ny.grad"],
    "leave_leaf": ["w.sum().backward()\nw -= w.grad", "for p in G.parameters():\n    p *= 2"],
    "copy_parts": ["y = w * 1\np, q = y.chunk(2)\np += 1" + BACK],
    "index_parts": ["y = w * 1\nfor p in y.view(-1).chunk(4):\n    p += 1" + BACK],
    "view_with_grad": ["with torch.no_grad():\n    y = (w * 2)[:2]\ny += w[:2]" + BACK],
    "copy_expansion": ["y = torch.zeros(1).as_strided((6,), (0,))\ny += w" + BACK],
    "copy_source": ["y = w * 1\ndef f():\n    return y[:-1]\ny[1:].add_(*[f()])" + BACK],
    "assign_result": ["torch.mul(D[0].bias, 2, out=G[0].bias)"],
    "leave_inference_mode": [
        "with torch.inference_mode(b[0] > 0 or True):\n    y = [w * 2]\ny[0] += 1".replace(
            "b[0] > 0 or True", "mode=True"
        )
    ],
}
