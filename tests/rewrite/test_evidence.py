"""A call that cannot be read reaches only what it is given, and a rewrite names what it trusts."""

import pytest

from tests.rewrite.examples.programs import SETUP, two_players

EXTRAS = """
import argparse, logging, pprint, numpy
args, log = argparse.Namespace(every=2, method="step"), logging.getLogger("train")
"""
INPUTS = "other.backward(inputs=list(G.parameters()))"


def check(notebook, *, before="pass", after="pass", flags=""):
    """Checks a GAN with one more line above the failing backward, and one below it."""
    notebook.setup(SETUP + EXTRAS)
    cell = two_players(before).replace("    g.step()", f"    {after}\n    g.step()")
    return notebook.check(cell, flags)


def keeps_gradient_from_critic(report):
    return report.fix is not None and any(
        edit in report.fix.sources[0].after for edit in (INPUTS, "detach")
    )


@pytest.mark.parametrize(
    "line",
    [
        "level = numpy.sqrt(i + 1.0)",
        "every = getattr(args, 'every', 1)",
        "log.debug('%s', vars(args))",
        "log.debug('%s', {'loss': other.item()})",
        "saved = d.state_dict()",
    ],
)
def test_a_call_that_gets_nothing_trained_costs_no_assumption(notebook, line):
    report = check(notebook, after=line)
    assert keeps_gradient_from_critic(report)
    assert not report.fix.assumes


@pytest.mark.parametrize(
    "given", ["D", "d", "other * 2", "getattr(D, args.method[:0] + 'training')"]
)
def test_a_call_that_gets_something_trained_and_did_not_run_is_named(notebook, given):
    report = check(notebook, after=f"pprint.pformat({given})")
    assert keeps_gradient_from_critic(report)
    (sentence,) = report.fix.assumes
    assert "pprint.pformat(" in sentence and "line 10" in sentence


def test_a_call_that_ran_without_an_operator_is_not_named(notebook):
    report = check(notebook, before="log.debug('%s', D)", after="log.info('%s', G)")
    (sentence,) = report.fix.assumes
    assert "log.info" in sentence


def test_a_run_that_keeps_going_settles_the_assumption(notebook):
    report = check(notebook, after="pprint.pformat(D)", flags="--keep-going")
    assert keeps_gradient_from_critic(report)
    assert not report.fix.assumes


@pytest.mark.parametrize(
    "line",
    [
        "getattr(d, 'step')()",
        "nn.utils.clip_grad_norm_([*D.parameters(), *G.parameters()], 0.1)",
        "exec('d.step()')",
        "if i > 1: d.step()",
    ],
)
def test_a_use_of_the_gradient_that_can_be_seen_is_not_assumed_away(notebook, line):
    assert not keeps_gradient_from_critic(check(notebook, after=line))


def test_a_long_chain_of_variables_is_followed_without_an_internal_error(notebook):
    views = "".join(f"v{n + 1} = v{n}.view(6)\n" for n in range(150))
    notebook.setup(SETUP)
    assert notebook.check(f"v0 = w.exp()\n{views}v150.add_(1)\nv0.sum().backward()").fix


def test_a_parameter_that_no_optimizer_holds_gets_choices_and_no_fix(notebook):
    notebook.setup(SETUP + "log_scale = nn.Parameter(torch.zeros(()))")
    loop = "for i in range(3):\n    (w * scale).sum().backward()\n    o.step()"
    report = notebook.check(f"scale = log_scale.exp()\n{loop}")
    assert report.fix is None
    assert any("exp().detach()" in each.sources[0].after for each in report.alternatives)
