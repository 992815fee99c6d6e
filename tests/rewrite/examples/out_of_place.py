"""For each rule of `rules/out_of_place`, code that it fixes and code that it must leave."""

from tests.rewrite.examples.programs import BACK, IN_PLACE, SCORING, SQUARE

# Each cell stands with a piece of the rewritten text.
FIXES = {
    "spare_saved_in_backward": [(SQUARE + BACK, "return t.mul(grad)")],
    "out_of_place": [
        ("y = w.exp()\ny += b" + BACK, "y = y + b"),
        ("y = w.exp()\nth.relu_(y)" + BACK, "y = th.relu(y)"),
        ("y = w.exp()  # y.data, alias, no_grad\ny *= 2" + BACK, "y = y * 2"),
    ],
    "copy_before_writing": [
        ("def f(t):\n    t[0] = 0\ny = w * 1\ny.exp_()\nf(y)" + BACK, "y = y.clone()\nf(y)")
    ],
    "write_to_copy": [("y = w.exp()\nz = y\ny[0] = 0" + BACK, "y = y.clone()")],
    "copy_alias": [
        ("y = w.exp()\nz = y.detach()\nz -= 1" + BACK, "y.detach().clone()"),
        ("y = w.exp()\nz = y.detach().numpy()\nz -= 1" + BACK, "y.detach().numpy().copy()"),
    ],
    "copy_argument": [(SCORING + "return t.sum()\ny = w.exp()\nk = f(y)" + BACK, "f(y.clone())")],
    "record_write": [
        ("y = w.exp()\ny.data *= 2" + BACK, "\ny = y * 2\n"),
        ("y = w.exp()\ny.detach().mul_(2).add_(1)" + BACK, "\ny = y.mul(2).add(1)\n"),
        ("y = w.exp()\ny.data[y > 5] = 0" + BACK, "\ny = y.clone()\ny[y > 5] = 0\n"),
    ],
    "switch_off_inplace": [(IN_PLACE, "nn.ELU())")],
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
}

# Each cell stands with a piece of the reason, and the code of the line that the reason names.
LEAVES = {
    "spare_saved_in_backward": [
        (
            SQUARE.replace("return t.mul_(grad)", "u = t[:]\n        t *= grad\n        return u")
            + BACK,
            "uses `t`, and may make a view of it",
            "u = t[:]",
        ),
    ],
    "out_of_place": [
        (
            "k = torch.zeros(6).int()\ny = w[k]\nk += torch.arange(6)" + BACK,
            "may get another dtype",
            "k += torch.arange(6)",
        ),
        (
            "y = w.exp()\ny.retain_grad()\ny += 1" + BACK,
            "other code may share the data of `y`",
            "y += 1",
        ),
        (
            "y = w.exp()\nlater = lambda y=y: y\ny += 1" + BACK,
            "other code may share the data of `y`",
            "y += 1",
        ),
        (
            "def keep():\n    kept.append(y)\n"
            "kept = []\ny = w.exp()\nif b[0] > 5:\n    keep()\ny += 1" + BACK,
            "other code may share the data of `y`",
            "y += 1",
        ),
        ("y = w.exp()\nz = y\ny += 1" + BACK, "`z` shares the data of `y`", "y += 1"),
        (
            "y, kept = w.exp(), []\nif b[0] > 5:\n    kept.append(y)\ny += 1" + BACK,
            "other code may share the data of `y`",
            "y += 1",
        ),
        (
            "def f(t):\n    t += 1\n    return t\nz = w.exp()\ny = f(z) * z" + BACK,
            "`z` shares the data of `t`",
            "t += 1",
        ),
        (
            "y = w.exp()\ny += b if b[0] else b.double()" + BACK,
            "may get another dtype",
            "y += b if b[0] else b.double()",
        ),
        (
            "y = w * b\nu = b * 1\ny = w * u\nu.gt_(0)" + BACK,
            "`gt_` has no out-of-place form",
            "u.gt_(0)",
        ),
    ],
    "copy_before_writing": [
        ("y = w.exp()\nz = y[:2]\ny[0] = 0" + BACK, "`z` shares the data of `y`", "y[0] = 0"),
    ],
    "write_to_copy": [
        (
            "def f(t):\n    t[0] = 0\ny = w.exp()\nf(y)" + BACK,
            "does not read `t` after this line",
            "t[0] = 0",
        ),
    ],
    "copy_alias": [
        (
            "y = w * w\nw.data.mul_(2)" + BACK,
            "the write seems meant for the original",
            "w.data.mul_(2)",
        ),
    ],
    "record_write": [
        ("y = w * w\nw.data.mul_(2)" + BACK, "the result of a forward pass", "w.data.mul_(2)"),
    ],
    "copy_argument": [
        (SCORING + "return t\ny = w.exp()\nk = f(y)" + BACK, "may return `t`", "t.round_()"),
        (SCORING + "pass\ny = w.exp()\nf(y)" + BACK, "ignores the function's result", "f(y)"),
    ],
    "switch_off_inplace": [
        (
            "m = nn.ELU(inplace=True)\ny = w.exp()\ny = m(y) + y" + BACK,
            "nothing relies on the layer changing its input",
            None,
        ),
        (
            "m = nn.ELU(inplace=True)\ny = w.exp()\nm(y)" + BACK,
            "nothing relies on the layer changing its input",
            None,
        ),
    ],
    "assign_result": [
        (
            "torch.mul(D[0].bias, 2, out=G[0].bias)",
            "writes into a parameter",
            "torch.mul(D[0].bias, 2, out=G[0].bias)",
        ),
    ],
}
