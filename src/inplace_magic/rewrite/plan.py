"""Ranks the candidates for each finding, and joins them into fixes that cover all findings."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from inplace_magic.diagnose.faults import Fault
from inplace_magic.diagnose.summary import Cause, Diagnosis
from inplace_magic.events import BackwardFailure, Refusal
from inplace_magic.rewrite import (
    cached,
    candidate,
    carried,
    copies,
    edits,
    inplace_flag,
    old_graphs,
    out_of_place,
    refused,
    reorder,
    steps,
)
from inplace_magic.rewrite.advice import advise
from inplace_magic.rewrite.candidate import Plan, Rewrite, Standing
from inplace_magic.rewrite.edits import Candidate, CannotEdit, Edit
from inplace_magic.rewrite.refused import Family
from inplace_magic.source.document import Function

MAX_COMBINATIONS = 6


def make_plan(diagnosis: Diagnosis) -> Plan:
    plan = Plan()
    ranked, others = [], []
    for finding, cause in diagnosis.findings:
        found = [candidate for family in _families(cause, diagnosis) for candidate in _try(family)]
        own = (candidate for candidate in found if not candidate.is_other_choice)
        ranked.append(sorted(own, key=lambda c: (c.is_last_resort, not c.is_sure)))
        others.append([candidate for candidate in found if candidate.is_other_choice])
        if (words := advise(finding, cause, diagnosis.home)) and words not in plan.advice:
            plan.advice.append(words)
    if ranked:
        sure = _combinations([[c for c in own if c.is_sure] for own in ranked])
        plan.fixes = [_rewrite(candidate, diagnosis) for candidate in sure]
    if any(others) and all(ranked):
        choice = join(tuple((other or best)[0] for other, best in zip(others, ranked, strict=True)))
        plan.choices = [_rewrite(choice, diagnosis)] if choice else []
    return plan


def _combinations(ranked: list[list[Candidate]]) -> list[Candidate]:
    joined = map(join, itertools.islice(itertools.product(*ranked), 8 * MAX_COMBINATIONS))
    return list(filter(None, joined))[:MAX_COMBINATIONS]


def _rewrite(found: Candidate, diagnosis: Diagnosis) -> Rewrite:
    is_same = found.keeps_values and not found.drops_gradients
    standing = Standing.SAME_VALUES if is_same else Standing.READING
    part = candidate.Candidate(
        (),
        found.summary,
        Standing.CHOICE if found.is_other_choice else standing,
        found.effect.removeprefix("Values stay the same."),
        None if is_same else "if that is what you meant",
        is_last_resort=found.is_last_resort,
        only_drops_unread_gradients=found.drops_gradients,
    )
    ran = already_ran(found.edits, diagnosis)
    return Rewrite(tuple(edits.apply(found.edits)), (part,), ran)


def already_ran(found: Iterable[Edit], diagnosis: Diagnosis) -> tuple[str, ...]:
    """The sources in which these edits touch code that the check did not run."""
    running = {
        (site.document, function)
        for site in diagnosis.names.trace.sites
        for function in (site.document.ancestors(site.node) if site.node else ())
        if isinstance(function, Function)
    }

    def is_run_again(edit: Edit) -> bool:
        return edit.document.name == diagnosis.home or any(
            (span := document.span(function))
            and span[0] <= edit.start
            and edit.end <= document.line_start(document.typed_line(function.end_lineno or 0) + 1)
            for document, function in running
            if document is edit.document
        )

    return tuple(dict.fromkeys(edit.document.name for edit in found if not is_run_again(edit)))


def join(parts: tuple[Candidate, ...]) -> Candidate | None:
    found = tuple(edit for part in parts for edit in part.edits)
    try:
        edits.apply(found)
    except CannotEdit:
        return None
    return Candidate(
        found,
        "; ".join(dict.fromkeys(part.summary for part in parts)),
        min(parts, key=lambda part: (part.keeps_values, -len(part.effect))).effect,
        keeps_values=all(part.keeps_values for part in parts),
        is_sure=all(part.is_sure for part in parts),
        is_last_resort=any(part.is_last_resort for part in parts),
        drops_gradients=any(part.drops_gradients for part in parts),
        spares=frozenset().union(*(part.spares for part in parts)),
    )


def _try(family: Family) -> Iterator[Candidate]:
    try:
        yield from family()
    except CannotEdit:
        return


def _families(cause: Cause, diagnosis: Diagnosis) -> list[Family]:
    if isinstance(cause, Refusal):
        return refused.families(cause, diagnosis)
    if isinstance(cause, Fault):
        return _for_fault(cause, diagnosis)
    if cause.raised != "freed":
        return []
    if old_graphs.repeating_loop(cause):
        return _for_loop(cause, diagnosis)
    if not cause.freed or cause.freed[0][1] not in diagnosis.names.trace.backwards:
        return []  # the cell with the backward call was run twice
    return [
        lambda: old_graphs.spare_shared_part(cause),
        lambda: steps.restrict(cause),
        lambda: old_graphs.keep_graph(cause),
    ]


def _for_loop(failure: BackwardFailure, diagnosis: Diagnosis) -> list[Family]:
    trace = diagnosis.names.trace
    return [
        lambda: steps.restrict(failure),
        lambda: carried.detach_carried(failure, trace),
        lambda: carried.clear_results(failure, trace),
        lambda: cached.cached_before_loop(failure, trace),
    ]


def _for_fault(fault: Fault, diagnosis: Diagnosis) -> list[Family]:
    names, failure = diagnosis.names, fault.failure
    trace = names.trace
    if not all(pair.writes for pair in fault.pairs):
        return []
    if old_graphs.repeating_loop(failure):
        return _for_loop(failure, diagnosis)
    if steps.is_update(fault):
        same = [*_try(lambda: steps.restrict(failure)), *_try(lambda: steps.delay(fault, trace))]
        return [lambda: iter(same), lambda: steps.recompute(fault, is_other_choice=bool(same))]
    reordering: list[Family] = [
        lambda: reorder.write_last(fault, trace),
        lambda: reorder.backward_first(fault),
    ]
    if any(save.keeper == "checkpoint" for save in fault.saves):
        return reordering  # recomputation reads the variable, whichever tensor it then holds
    writers = [(write.visit, write.library) for write in fault.writes]
    copying: list[Family] = [
        lambda: copies.copy_saved(fault, names),
        lambda: inplace_flag.switch_off(writers, failure.scope, trace, diagnosis.documents()),
        lambda: out_of_place.copy_before_writing(fault),
    ]
    if copies.needs_copying_back(fault, names):
        copying.append(copying.pop(0))  # `x.copy_(x.clone().relu_())` is right, but hard to read
    return [
        lambda: copies.copy_alias(fault, names),
        lambda: out_of_place.for_fault(fault, trace),
        *copying,
        *reordering,
        lambda: copies.copy_all_saved(fault),
    ]
