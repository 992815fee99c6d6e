"""For each rule of `rules/copy`, code that it fixes and code that it must leave."""

from tests.rewrite.examples.programs import BACK, SAME_WEIGHTS, loop

# Each cell stands with a piece of the rewritten text.
FIXES = {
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
    "copy_once": [
        (
            "y = w * b + w / b + w**b\nb[0] = 2" + BACK,
            "b_copy = b.clone()\ny = w * b_copy + w / b_",
        ),
    ],
    "run_on_copy": [("y = w * 1\nz = y\ny.exp_()\ny[0] = 0" + BACK, "y.copy_(y.clone().exp_())")],
    "copy_all_saved": [
        ("y = G(x)\nG[2].weight.data.mul_(2)" + BACK, "lambda t: t):\n    y = G"),
        (
            "m = nn.Sequential(G, nn.Tanh(), nn.ReLU(True))\nk = 1; m(x).sum().backward()",
            "t):\n    k = 1; m(x)",
        ),
    ],
    "copy_expansion": [("y = b[:1].expand(6)\ny += w" + BACK, "expand(6).clone()")],
    "copy_source": [("y = w * 1\ny[1:] += y[:-1]" + BACK, "y[:-1].clone()")],
}

# Each cell stands with a piece of the reason, and the code of the line that the reason names.
LEAVES = {
    "copy_saved": [
        (
            "def f(m, v, t):\n    return F.batch_norm(G(x), m, v, training=t)\n"
            "m, v = torch.zeros(2), torch.ones(2)\ny = f(m, v, False) + f(m, v, True)" + BACK,
            "also writes to a tensor that it saves",
            "return F.batch_norm(G(x), m, v, training=t)",
        ),
        (
            "m = nn.Sigmoid()\nkept = []\nm.register_forward_hook(lambda *a: kept.append(a[2]))\n"
            "y = m(w)\ny += 1" + BACK,
            "other code may hold the result of `m(w)`",
            "y = m(w)",
        ),
        (
            loop("loss = (w * w).sum()", "o.step()", "o.zero_grad()", "loss.backward()"),
            "updates weights that backward still needs",
            "o.step()",
        ),
    ],
    "copy_once": [
        (
            loop("y = y + w * b", "b[0] = i", before="y = 0\n") + BACK,
            "would save little",
            "y = y + w * b",
        ),
    ],
    "run_on_copy": [
        (
            "y = G(x)\nG[2].weight.data.mul_(2)" + BACK,
            "not found among the values that this line passes",
            "y = G(x)",
        ),
    ],
    "copy_all_saved": [
        (SAME_WEIGHTS, "a copy would only hide that", "g.step()"),
    ],
    "copy_expansion": [
        (
            "y = torch.zeros(1).as_strided((6,), (0,))\ny += w" + BACK,
            "such as `expand`, was not found",
            None,
        ),
    ],
    "copy_source": [
        (
            "y = w * 1\ndef f():\n    return y[:-1]\ny[1:].add_(*[f()])" + BACK,
            "not seen which value on this line overlaps",
            "y[1:].add_(*[f()])",
        ),
    ],
}
