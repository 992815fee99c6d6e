"""For each rule of `rules/backward_args`, code that it fixes and code that it must leave."""

from tests.rewrite.examples.programs import (
    BACK,
    GAN,
    ONCE,
    RNN,
    SAME_WEIGHTS,
    loop,
    shared_features,
    two_players,
)

# Each cell stands with a piece of the rewritten text.
FIXES = {
    "restrict_backward": [(shared_features("g.step()"), "inputs=list(D.parameters())")],
    "restrict_first_backward": [(GAN, ".sum().backward(inputs=list(D.parameters()))")],
    "retain_graph": [
        ("y = w.exp()" + BACK * 3, "(retain_graph=True)\ny.sum().backward(retain_graph=True)\n"),
        (
            loop("h = cell(x, h)", "h.sum().backward()", before="h = None\n") + "c.step()",
            "retain_graph=True",
        ),
    ],
}

# Each cell stands with a piece of the reason, and the code of the line that the reason names.
LEAVES = {
    "restrict_backward": [
        (two_players(), "gradient for `G.0.weight`", "other.backward()"),
        (SAME_WEIGHTS, "gradient for `G.0.weight`", "second.backward()"),
    ],
    "restrict_first_backward": [
        (
            GAN.replace("    g.zero_grad()\n", ""),
            "gradient for `G.0.weight`",
            "D(fake).sum().backward()",
        ),
    ],
    "retain_graph": [
        (RNN, "may update `cell.weight_hh`", "for i in range(3):"),
        (shared_features("g.step()"), "between the two backward passes", "g.step()"),
        (ONCE.replace("o.step()", "if i == 9: o.step()"), "may update `w`", "for i in range(3):"),
    ],
}
