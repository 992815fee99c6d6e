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
    ],
    "restart_state": [
        (BANK, "in a list that this line adds to", "bank.append(q)"),
    ],
    "update_in_place": [
        (RNN, "computes `h` from several parameters", "h = cell(x, h)"),
    ],
    "detach_store": [
        (EPISODES, "`scores` is a record of the past", None),
    ],
    "clear_store": [
        (RNN, "no list was found", None),
    ],
    "detach_constant": [
        (ONCE, "comes from `w`, which training may change", None),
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
