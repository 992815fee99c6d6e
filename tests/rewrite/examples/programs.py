"""Programs that the examples of several rules are made from."""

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
