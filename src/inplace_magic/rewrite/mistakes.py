"""Recognises the mistakes that a rewrite must name, and must not hide."""

from __future__ import annotations

import ast

from inplace_magic.diagnose.places import line_words
from inplace_magic.model.flow import Outcome
from inplace_magic.model.objects import GraphNode
from inplace_magic.model.timeline import Backward
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.retaining import loss_node
from inplace_magic.rewrite.updates import Interruption, trains_nothing
from inplace_magic.source import expressions


def mistake_in_words(case: Case) -> str | None:
    """Say what is wrong with the failing backward, beyond the error that it raises."""
    site, home = case.backward.visit.site, case.diagnosis.home
    if first := repeated_backward(case):
        earlier, later = line_words(first.visit.site, home), line_words(site, home)
        if is_repeated_by_caller(case, first):
            return f"{earlier} runs backward, and the code that {later} calls does so again."
        if counts_twice(case, first):
            return f"the loss of {earlier} goes through backward again on {later}."
    if trains_nothing(case):
        return f"no step uses the gradient from {line_words(site, home)}, so it trains nothing."
    return None


def is_repeated_by_caller(case: Case, first: Backward) -> bool:
    """Tell whether installed code has called the line with the first backward, and then failed."""
    return any(level.site is case.backward.visit.site for level in first.visit.chain())


def counts_twice(case: Case, first: Backward) -> bool:
    return not any(each.cleared_by or each.read_by for each in outcomes_of(case, first))


def outcomes_of(case: Case, backward: Backward) -> list[Outcome]:
    return list(case.trace.flow.outcomes.get(backward.visit.site, {}).values())


def repeated_backward(case: Case) -> Backward | None:
    """Return the earlier backward whose whole loss the failing one differentiates once more.

    That is so if the failing loss is the same tensor, a multiple of it, or a sum that holds it,
    and no step has used the first gradient.
    """
    terms = _terms(case.surroundings.roots)
    for first in dict.fromkeys(backward for _, backward in case.failure.freed):
        is_added = first.accumulates and case.backward.accumulates and not first.restricted
        is_own_line = first.visit.site.node is not case.backward.visit.site.node
        is_term = loss_node(case, first) in terms or _is_returned(case, first, terms)
        if is_added and is_own_line and is_term and not _has_step_between(case):
            return first
    return None


def _has_step_between(case: Case) -> bool:
    try:
        return bool(Interruption(case).updated)
    except Declined:
        return False


def _terms(roots: list[GraphNode]) -> set[GraphNode]:
    found, waiting = set(), list(roots)
    while waiting:
        node = waiting.pop()
        is_scaled = node.name.startswith(("Mul", "Div", "Clone")) and len(node.children) == 1
        if node not in found and (is_scaled or node.name.startswith("AddBackward")):
            waiting += node.children
        found.add(node)
    return found


def _is_returned(case: Case, first: Backward, terms: set[GraphNode]) -> bool:
    """Tell whether a function ran backward on its loss, and handed that to the failing call."""
    site = first.visit.site
    loss = expressions.receiver(site.node) if isinstance(site.node, ast.Call) else None
    info = first.visit.detail.values.get(loss) if loss and first.visit.detail else None
    visits = {node.made for node in terms}
    joins = (join for join in case.failure.joins if join.made in visits)
    return info is not None and any(info.memory in join.memories for join in joins)
