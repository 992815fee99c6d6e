"""Shapes that whole programs have and miniatures lack. Each gets the edit that one would write."""

import pytest

from tests.rewrite.examples.programs import SETUP
from tests.support import rewritten

HELPER = """
def descend(optimizer, model, loss):
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
"""
# Each cell stands with a piece of its fix. The fix gives the gradients of the code as written.
SAME_UPDATES = {
    "a trainer that has no variable": (
        """
        class Trainer:
            def __init__(self):
                self.G, self.D = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 1)
                self.g, self.d = (th.optim.SGD(m.parameters(), 0.1) for m in (self.G, self.D))
            def fit(self):
                for _ in range(3):
                    score = self.D(self.G(x))
                    self.g.zero_grad()
                    score.sum().backward(retain_graph=True)
                    self.g.step()
                    self.d.zero_grad()
                    score.pow(2).sum().backward()
                    self.d.step()
        Trainer().fit()
        """,
        "backward(inputs=list(self.D.parameters()))",
    ),
    "updates under conditions": (
        """
        for i in range(4):
            own, other = D(x).sum(), D(G(x)).sum()
            if i >= 0:
                d.zero_grad()
                own.backward()
                d.step()
            if i % 2 == 0:
                g.zero_grad()
                total = 2 * other
                total.backward()
                g.step()
        """,
        "g.step()\n    if i >= 0:",
    ),
    "two critics and a helper that clips": (
        """
        E = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        e = th.optim.SGD(E.parameters(), 0.1)
        for i in range(3):
            first, second, policy = D(x).sum(), E(x).sum(), (D(G(x)) + E(G(x))).sum()
            descend(d, D, first)
            descend(e, E, second)
            descend(g, G, policy)
        """,
        "descend(g, G, policy)\n    descend(d, D, first)\n    descend(e, E, second)",
    ),
    "optimizers in a dictionary": (
        """
        optimizers = {"critic": d, "actor": g}
        def update(which, loss):
            optimizers[which].zero_grad()
            loss.backward()
            optimizers[which].step()
        for i in range(50):  # The trials end before the loop does.
            own, other = D(x).tanh().sum(), D(G(x)).tanh().sum()
            update("critic", own)
            update("actor", other)
        """,
        'update("actor", other)\n    update("critic", own)',
    ),
    "updates in paragraphs": (
        """
        own, other = D(x).sum(), D(G(x)).sum()

        # critic
        descend(d, D, own)

        # actor
        descend(g, G, other)
        """,
        "sum()\n\n# actor\ndescend(g, G, other)\n\n# critic\ndescend(d, D, own)\n",
    ),
    "a queue in an einsum": (
        """
        queue = th.ones(2, 5)
        logits = th.einsum("nc,ck->nk", [G(x), queue.detach()])
        queue[:, 0] = 2
        logits.sum().backward()
        """,
        "queue.detach().clone()",
    ),
}
# These fixes change the computation, so they only have to run.
NEW_READINGS = {
    "a multiplier that is updated below the backward": (
        """
        price = 0
        for i in range(9):
            excess = G(x).sigmoid().mean() - (0.9 if i < 3 else 0.1)
            g.zero_grad()
            (G(x).pow(2).mean() + price * excess).backward(retain_graph=True)
            g.step()
            price = max(0, price + excess)
        """,
        ".backward()\n    excess = excess.detach()",
    ),
    "features that are computed for the next iteration": (
        """
        seen = np.ones((4, 2), "f")
        state = G(th.from_numpy(np.asarray(seen)))
        for i in range(4):
            loss = D(state).sum()
            state = G(th.from_numpy(np.asarray(seen)))
            is_done = state.sum() > 0
            g.zero_grad()
            loss.backward()
            g.step()
        """,
        "g.step()\n    state = G(",
    ),
    "a write between semicolons": (
        "for i in range(2):\n    w.exp().sum().backward(); o.step(); w.clamp_(0, 1); done = i",
        "o.step()\n    with torch.no_grad():\n        w.clamp_(0, 1)\n    done = i",
    ),
}


@pytest.mark.parametrize("name", SAME_UPDATES)
def test_the_fix_matches_the_reference(notebook, name):
    cell, expected = SAME_UPDATES[name]
    notebook.setup(SETUP + HELPER)
    report = notebook.check(cell, "--verify")
    assert expected in rewritten(report) and report.fix.verified


@pytest.mark.parametrize("name", NEW_READINGS)
def test_the_fix_runs(notebook, name):
    cell, expected = NEW_READINGS[name]
    notebook.setup(SETUP)
    fixed = rewritten(notebook.check(cell))
    notebook.setup(SETUP)
    assert expected in fixed and notebook.check(fixed).ok and notebook.error is None


def test_a_result_is_not_recomputed_from_parts_that_stay_old(notebook):
    notebook.setup(SETUP)
    report = notebook.check("""
        def collect():
            return [G(row).sum() for row in x]
        def update(stored):
            old = th.stack(stored)
            for i in range(3):
                (G(x).sum(1) - old).exp().sum().backward()
                g.step()
        update(collect())
    """)
    summaries = [each.summary for each in report.alternatives]
    assert "detach it" in summaries and "compute `old` in each iteration" not in summaries


def test_two_fixes_that_move_the_same_lines_are_taken_one_after_the_other(notebook):
    cell = """
        out = D(x)
        first = out.sum()
        second = out.pow(2).sum()
        policy = D(G(x)).sum()
        d.zero_grad()
        first.backward()
        d.step()
        d.zero_grad()
        second.backward()
        d.step()
        g.zero_grad()
        policy.backward()
        g.step()
    """
    notebook.setup(SETUP)
    report = notebook.check(cell, "--keep-going")
    assert report.fix is None and report.partial_fix.mends == [0]
    assert "d.step()\nout = D(x)\nsecond =" in report.partial_fix.sources[0].after


def test_the_excerpt_marks_the_calls_that_tell_a_helpers_uses_apart(notebook):
    notebook.setup(SETUP + HELPER)
    report = notebook.check("""
        def learn():
            own, other = D(x).sum(), D(G(x)).sum()
            descend(d, D, own)
            descend(g, G, other)
        learn()
    """)
    calls = [mark for mark in report.findings[0].marks if mark.role == "call"]
    assert {(mark.line, mark.label) for mark in calls} == {
        (4, "calls `descend`"),
        (6, "calls `learn` → `descend`"),
    }


def test_of_two_names_for_a_model_the_fix_uses_the_one_whose_parts_are_used(notebook):
    notebook.setup(SETUP)
    report = notebook.check("""
        wrapped = plain = nn.Module()
        plain.gen, plain.dis = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 1)
        opt_g, opt_d = (th.optim.SGD(m.parameters(), 0.1) for m in (plain.gen, plain.dis))
        score = plain.dis(plain.gen(x))
        score.sum().backward(retain_graph=True)
        opt_g.step()
        opt_d.zero_grad()
        score.pow(2).sum().backward()
        opt_d.step()
    """)
    assert "inputs=list(plain.dis.parameters())" in rewritten(report)


def test_swapped_updates_that_end_at_once_are_not_said_to_match(notebook, tmp_path):
    notebook.setup(SETUP + HELPER + f"best = {str(tmp_path / 'best')!r}\nth.save(0, best)")
    updates = "own, other = D(x).sum(), D(G(x)).sum()\ndescend(d, D, own)\ndescend(g, G, other)"
    fix = notebook.check(f"{updates}\nth.save(1, best)", "--verify").fix
    assert (fix.summary, fix.verified, fix.ran_clean) == ("swap the two updates", None, True)
    assert "match" not in fix.verification
