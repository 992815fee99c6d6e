"""For each rule of `rules/reorder`, code that it fixes and code that it must leave."""

from tests.rewrite.examples.programs import BACK, ONCE, SAME_WEIGHTS, STATISTICS, loop, two_players

# Each cell stands with a piece of the rewritten text.
FIXES = {
    "write_after_backward": [("y = w * b\nb += 1\nk = b.sum()" + BACK, "()\nb += 1\nk = b.sum()")],
    "split_backward": [(STATISTICS + "(a + z).backward()", "(a.detach() + z).backward()")],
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
    "one_backward": [(ONCE, "o.zero_grad()\ntotal_loss.backward()\no.step()")],
}

# Each cell stands with a piece of the reason, and the code of the line that the reason names.
LEAVES = {
    "write_after_backward": [
        (loop("y = w * b", "b += 1", "if i == 2: continue", "y.sum().backward()"), "", None),
        ("def f():\n    return b.sum()\ny = w * b\nb += 1\ny = y * f()" + BACK, "", None),
        (
            "class K:\n    @property\n    def total(self):\n        return b.sum()\n"
            "k = K()\ny = w * b\nb += 1\ny = y * k.total" + BACK,
            "",
            None,
        ),
        ("y = w * b\nb += 1\nglobals()['print']()" + BACK, "", None),
        ("y = w * b\nb.normal_()\ny = y * torch.rand(())" + BACK, "", None),
    ],
    "split_backward": [
        (STATISTICS + "loss = a + z\nloss /= 4\nloss.backward()", "", None),
        (STATISTICS + "g.zero_grad()\n(a + z).backward()", "", None),
    ],
    "steps_last": [
        (two_players("if i == 2: continue"), "", None),
        (two_players("other = other * D(x).sum().item()"), "", None),
        (two_players(clear_d="pass"), "", None),
    ],
    "gradients_before_step": [
        (two_players("other = other * 2"), "", None),
        (SAME_WEIGHTS, "", None),
    ],
    "step_after_backward": [
        (two_players(), "", None),
    ],
    "new_forward": [
        (
            two_players()
            .replace("    own, o", "    z = x\n    own, o")
            .replace("G(x)", "G(z)")
            .replace("d.step()", "z = None; d.step()"),
            "",
            None,
        ),
    ],
    "one_step": [
        (two_players(), "", None),
    ],
    "one_backward": [
        (ONCE.replace("o.step()", "if i: o.step()"), "", None),
    ],
}
