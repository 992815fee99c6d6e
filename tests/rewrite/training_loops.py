"""Seeded training loops with an in-place fault, and with traps for a careless rewrite."""

import random
import textwrap

STEPS = 24  # the check fails in one of the first; the rare branches come later
SETUP = """
import torch as th
from torch import nn
th.manual_seed(0)
def net(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 4), nn.Tanh(), nn.Linear(4, outputs))
first, second, third = net(3, 3), net(3, 1), net(3, 1)
target = net(3, 1)
one, two, three = (th.optim.SGD(n.parameters(), lr=0.05) for n in (first, second, third))
schedule = th.optim.lr_scheduler.ExponentialLR(two, 0.9)
data = th.randn({steps}, 5, 3)
offset = th.linspace(0, 1, 3).to({dtype})
scale, seen, log = th.ones(3), [], []
def clear_all():
    for optimizer in (one, two, three):
        optimizer.zero_grad()
def shift(t, amount):
    t += amount
    return t
def remember(t):
    seen.append(t)
def sync():
    target.load_state_dict(second.state_dict())
"""
# Each leaves `h`. Most write to something that has been saved.
FORWARDS = [
    "h = first(x).tanh()\nh += offset",
    "h = first(x).sigmoid()\nh *= 2",
    "h = first(x).tanh()\nif step > 5:\n    remember(h)\nh -= 0.5",
    "h = first(x).tanh()\nalias = h if step > 7 else h.clone()\nh += 1\nh = h * alias",
    "h = shift(first(x).exp(), 0.5)\nif step % 9 == 8:\n    shift(scale, 0.1)",
    "h = first(x).tanh()\nshift(h, 0.1 * step)",
    "h = first(x).tanh()\nh += offset.double() if step > 10 else 1\nh = h * offset.float()",
    "h = first(x) * scale\nscale *= 0.99",
    "h = first(x) * (scale if step < 12 else 2.0)\nscale.add_(0.01 * th.rand(3))",
    "h = first(x)\nextra = h.pow(2)\nh.relu_()\nh = h + extra",
    "h = first(x).tanh()\nh[:, 0] = 0\nlog.append(h.sum().item())",
    "h = first(x).tanh() + state\nstate = 0.5 * h.detach()\nh = h.tanh()\nh.mul_(1.5)",
    "h = first(x * state)\nstate.copy_(h.detach().tanh())",
    "h = first(x)\nwith th.no_grad():\n    first[2].weight.mul_(0.99)",
    "h = first(x)",
    "h = first(x)",
    "h = first(x)",
]
BETWEEN = [
    "",
    "",
    "if step % 7 == 6:\n    continue",
    "if step % 10 == 9:\n    sync()",
    "schedule.step()",
    "log.append(th.rand(()).item())",
    "if step > 8:\n    log.append(second(x).sum().item())",
    "if step > 11:\n    log.append(scale.sum().item() + first[2].weight.sum().item())",
    "if step == 20:\n    break",
]


def generate(seed):
    """The setup cell and the loop."""
    choose = random.Random(seed).choice
    count = choose([1, 1, 2, 2, 3])
    lines = [
        "x = data[step]",
        choose(FORWARDS),
        "loss = (second(h) - target(x).detach()).pow(2).mean()",
    ]
    if count == 1:
        lines += [choose(BETWEEN), "one.zero_grad()", "loss.backward()", "one.step()"]
    else:
        lines += ["own = (second(x) - 1).pow(2).mean()"]
        if count == 3:
            lines += ["loss = loss + third(h).mean()", "last = third(x).pow(2).mean()"]
        clearing = choose(["before", "before", "all", "after"])
        updates = [("two", "own"), *[("three", "last")] * (count == 3), ("one", "loss")]
        for optimizer, loss in updates:
            lines += {"before": [f"{optimizer}.zero_grad()"], "all": ["clear_all()"]}.get(
                clearing, []
            )
            lines += [f"{loss}.backward()", f"{optimizer}.step()"]
            lines += [f"{optimizer}.zero_grad()"] * (clearing == "after")
            lines += [choose(BETWEEN)] * (optimizer != "one")
    body = textwrap.indent("\n".join(filter(None, lines)), "    ")
    setup = SETUP.format(steps=STEPS, dtype=choose(["th.float32", "th.float32", "th.float64"]))
    return setup, f"state = th.ones(5, 3)\nfor step in range({STEPS}):\n{body}\n"


def outcome(variables):
    nets = (variables[name] for name in ("first", "second", "third", "target"))
    weights = [parameter for net in nets for parameter in net.parameters()]
    held = [variables["scale"], variables["state"], variables["h"], *variables["seen"]]
    return [tensor.detach() for tensor in (*weights, *held)], variables["log"]
