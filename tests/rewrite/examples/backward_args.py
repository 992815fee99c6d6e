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

ACTOR_CRITIC = loop(
    "advantage = 1 - D(x)",
    "critic = advantage.pow(2).sum()",
    "actor = (G(x) * advantage).sum()",
    "d.zero_grad()",
    "critic.backward(retain_graph=True)",
    "d.step()",
    "g.zero_grad()",
    "actor.backward()",
    "g.step()",
)
WITH_HELPER = """def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward(retain_graph=True)
    optimizer.step()
advantage = 1 - D(x)
descend(d, advantage.pow(2).sum())
actor = (G(x) * advantage).sum()
descend(g, actor)
"""
NAMED_GAN = loop(
    "fake = G(x)",
    "d.zero_grad()",
    "output = D(fake)",
    "own = output.sum()",
    "own.backward()",
    "d.step()",
    "g.zero_grad()",
    "output = D(fake)",
    "other = output.mean()",
    "other.backward()",
    "g.step()",
)
TWICE = "part = G(x).sum()\npart.backward()\n(part + D(x).sum()).backward()"

# Each cell stands with a piece of the rewritten text.
FIXES = {
    "detach_input": [
        (ACTOR_CRITIC, "(G(x) * advantage.detach()).sum()"),
        (ACTOR_CRITIC, "critic.backward()"),
        (WITH_HELPER, "(G(x) * advantage.detach()).sum()"),
        (NAMED_GAN, "output = D(fake.detach())\n    own"),
    ],
    "drop_backward": [(TWICE, "part = G(x).sum()\n(part")],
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
    "detach_input": [
        (two_players(), "gives `G.0.weight`", "other.backward()"),
        (
            ACTOR_CRITIC + "    actor.mul(2).backward()\n",
            "would meet the same fault",
            "actor.mul(2).backward()",
        ),
        (
            NAMED_GAN.replace("    own.b", "    if i: own = own + D(fake * 2).sum()\n    own.b"),
            "in other iterations",
            "if i: own = own + D(fake * 2).sum()",
        ),
    ],
    "drop_backward": [
        (
            TWICE.replace("\n(part", "\nsize = G[0].bias.grad.norm()\n(part"),
            "may need the gradients",
            "part.backward()",
        )
    ],
    "restrict_backward": [
        (two_players(), "gives `G.0.weight`", "other.backward()"),
        (SAME_WEIGHTS, "gives `G.0.weight`", "second.backward()"),
    ],
    "restrict_first_backward": [
        (
            GAN.replace("    g.zero_grad()\n", ""),
            "gives `G.0.weight`",
            "D(fake).sum().backward()",
        ),
    ],
    "retain_graph": [
        (TWICE, "count twice", None),
        (RNN, "may update `cell.weight_hh`", "for i in range(3):"),
        (shared_features("g.step()"), "between the two backward passes", "g.step()"),
        (ONCE.replace("o.step()", "if i == 9: o.step()"), "may update `w`", "for i in range(3):"),
    ],
}
