"""For each rule of `rules/reorder`, code that it fixes and code that it must leave."""

from tests.rewrite.examples.programs import BACK, ONCE, SAME_WEIGHTS, STATISTICS, loop, two_players

NO_SECOND_STEP = SAME_WEIGHTS.split("    g.step()")[0] + "    g.step()\n    second.backward()\n"
TURNS = """opts, score = [d, g], D(G(x))
losses = [score.sum(), score.pow(2).sum()]
for k in range(2):
    opts[k].zero_grad()
    losses[k].backward()
    opts[k].step()
"""
SLOPES = "x.requires_grad_()\n" + SAME_WEIGHTS.replace(
    "first, second = out.sum(), out.pow(2).sum()",
    "(slope,) = th.autograd.grad(out.sum(), x, create_graph=True)\n"
    "    first, second = out.sum(), slope.pow(2).sum()",
)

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
    "steps_after_loop": [(TURNS, "for k in range(2):\n    opts[k].step()")],
    "swap_updates": [(two_players(), "g.step()\n    d.zero_grad()\n    own.backward()")],
    "new_forward": [
        (SAME_WEIGHTS, "first.backward()\n    g.step()\n    out = G(x)"),
        (SLOPES, "g.step()\n    out = G(x)\n    (slope,) ="),
    ],
    "one_step": [
        (SAME_WEIGHTS, "(retain_graph=True)\n    second.backward()"),
        (NO_SECOND_STEP, "second.backward()\n    g.step()"),
    ],
    "one_backward": [(ONCE, "o.zero_grad()\ntotal_loss.backward()\no.step()")],
}

# Each cell stands with a piece of the reason, and the code of the line that the reason names.
LEAVES = {
    "write_after_backward": [
        (
            loop("y = w * b", "b += 1", "if i == 2: continue", "y.sum().backward()"),
            "may skip the lines below",
            "if i == 2: continue",
        ),
        (
            "def f():\n    return b.sum()\ny = w * b\nb += 1\ny = y * f()" + BACK,
            "may have to run after the write",
            "y = y * f()",
        ),
        (
            "class K:\n    @property\n    def total(self):\n        return b.sum()\n"
            "k = K()\ny = w * b\nb += 1\ny = y * k.total" + BACK,
            "may have to run after the write",
            "y = y * k.total",
        ),
        (
            "y = w * b\nb += 1\nglobals()['net']()" + BACK,
            "effects are not known",
            "globals()['net']()",
        ),
        (
            "y = w * b\nb.normal_()\ny = y * torch.rand(())" + BACK,
            "may have to run after the write",
            "y = y * torch.rand(())",
        ),
    ],
    "split_backward": [
        (STATISTICS + "loss = a + z\nloss /= 4\nloss.backward()", "changes `loss`", "loss /= 4"),
        (STATISTICS + "g.zero_grad()\n(a + z).backward()", "change gradients", "g.zero_grad()"),
    ],
    "steps_last": [
        (two_players("if i == 2: continue"), "may skip the lines below", "if i == 2: continue"),
        (
            two_players("other = other * D(x).sum().item()"),
            "may have to run after the step",
            "other = other * D(x).sum().item()",
        ),
        (two_players(clear_d="pass"), "may also train `D.0.weight`", "other.backward()"),
    ],
    "gradients_before_step": [
        (two_players("other = other * 2"), "assigns to `other`", "other = other * 2"),
        (SAME_WEIGHTS, "may also train `G.2.weight`", "second.backward()"),
    ],
    "step_after_backward": [
        (two_players(), "follows a backward of its own", "d.step()"),
    ],
    "steps_after_loop": [
        (
            TURNS.replace("[d, g]", "[d, th.optim.SGD([*G.parameters(), D[0].bias])]"),
            "share parameters",
            "opts[k].step()",
        ),
        (
            TURNS.replace("    opts[k].s", "    print(D(x))\n    opts[k].s"),
            "may need the step",
            "print(D(x))",
        ),
    ],
    "swap_updates": [
        (two_players("if i == 2: continue"), "may skip the lines below", "if i == 2: continue"),
        (two_players().replace("D(x).pow", "D(G(x)).pow"), "also needs `G.0", "own.backward()"),
    ],
    "new_forward": [
        (NO_SECOND_STEP, "no step was found", "second.backward()"),
        (
            two_players()
            .replace("    own, o", "    z = x\n    own, o")
            .replace("G(x)", "G(z)")
            .replace("d.step()", "z = None; d.step()"),
            "may assign a variable",
            "z = None; d.step()",
        ),
    ],
    "one_step": [
        (two_players(), "does not seem to train `D.0.weight`", "other.backward()"),
    ],
    "one_backward": [
        (ONCE.replace("o.step()", "if i: o.step()"), "only single lines", "if i: o.step()"),
    ],
}
