"""Asks the rules about each finding, ranks their answers, and joins them to cover all findings."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from inplace_magic.diagnose.faults import Fault
from inplace_magic.diagnose.summary import Cause, Diagnosis
from inplace_magic.events import BackwardFailure, Refusal, Visit
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.advice import advice, question
from inplace_magic.rewrite.analysis.program import Program
from inplace_magic.rewrite.candidate import Candidate, Plan, Rewrite, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.edits import Declined, Edit
from inplace_magic.rewrite.remedies import REMEDIES, Rule
from inplace_magic.rewrite.situations import Situation, situation_of
from inplace_magic.source.document import Function

MAX_FIXES = 6
MAX_CHOICES = 4


def make_plan(diagnosis: Diagnosis) -> Plan:
    plan = Plan()
    fixes, choices = [], []
    for case, situation in cases(diagnosis):
        rules = REMEDIES[situation] if situation else ()
        ranked = rank(candidate for rule in rules for candidate in ask(rule, case))
        fixes.append([candidate for candidate in ranked if not candidate.is_choice])
        choices.append([candidate for candidate in ranked if candidate.is_choice])
        if situation and (words := advice(case, situation)) and words not in plan.advice:
            plan.advice.append(words)
        if situation and choices[-1] and not (fixes[-1] or plan.question):
            plan.question = question(case, situation, choices[-1][0].doubts_write_to)
    pairs = list(zip(fixes, choices, strict=True))
    if not pairs or not all(own or open_ for own, open_ in pairs):
        return plan
    plan.fixes = _joined(itertools.islice(itertools.product(*fixes), 8 * MAX_FIXES), diagnosis)
    # Beside a fix every choice is an alternative; without one, only the open findings vary.
    varying = [(open_ if all(fixes) or not own else []) or own[:1] for own, open_ in pairs]
    count = max(len(open_) for own, open_ in pairs if all(fixes) or not own)
    rows = ([options[min(i, len(options) - 1)] for options in varying] for i in range(count))
    taken = {fix.changes for fix in plan.fixes}
    plan.choices = [each for each in _joined(rows, diagnosis) if each.changes not in taken]
    del plan.fixes[MAX_FIXES:], plan.choices[MAX_CHOICES:]
    return plan


def rank(candidates: Iterable[Candidate]) -> list[Candidate]:
    """The one ranking. Among equals, the order of the table holds."""
    found = list(candidates)
    if doubter := next((c for c in found if c.doubts_write_to), None):
        found = [doubter, *(_keeping_write(c, doubter) for c in found if c is not doubter)]
    found.sort(key=lambda c: (c.is_choice, c.is_last_resort, bool(c.stops_gradients)))
    if found and not (found[0].is_choice or found[0].is_last_resort):
        return [c for c in found if not (c.stops_gradients or (c.is_choice and c.is_last_resort))]
    return found


def _keeping_write(candidate: Candidate, doubter: Candidate) -> Candidate:
    """To keep the values is to keep the write. If that is an accident, the fix would hide it."""
    if candidate.is_choice:
        return candidate
    return dataclasses.replace(
        candidate,
        standing=Standing.CHOICE,
        effect=f"The write still reaches {doubter.doubts_write_to}. {candidate.effect}".strip(),
        when=f"if {doubter.doubts_write_to} was meant to change",
    )


def ask(rule: Rule, case: Case) -> Iterator[Candidate]:
    with contextlib.suppress(Declined):
        yield from rule(case)


def cases(diagnosis: Diagnosis) -> Iterator[tuple[Case, Situation | None]]:
    """One for each finding, but all the updates that spoil one backward pass are taken together."""
    programs: dict[int, Program] = {}
    together: dict[tuple[BackwardFailure, Situation], list[Case]] = {}
    for _, cause in diagnosis.findings:
        event = cause.failure if isinstance(cause, Fault) else cause
        if not isinstance(event, BackwardFailure | Refusal):
            continue  # no rule knows this kind; its advice is in the finding
        if id(event) not in programs:
            programs[id(event)] = Program(diagnosis.names.trace, event.surroundings, _visit(cause))
        case = Case(cause, diagnosis, programs[id(event)])
        situation = situation_of(case)
        if isinstance(cause, Fault) and situation and situation is not Situation.OVERWRITTEN:
            together.setdefault((cause.failure, situation), []).append(case)
        else:
            yield case, situation
    for (failure, situation), group in together.items():
        whole = Fault(failure, [pair for case in group for pair in case.fault.pairs])
        yield Case(whole, diagnosis, group[0].program), situation


def _visit(cause: Cause) -> Visit | None:
    if isinstance(cause, Refusal):
        return cause.visit
    backward = (cause.failure if isinstance(cause, Fault) else cause).backward
    if backward or not isinstance(cause, Fault):
        return backward.visit if backward else None
    # For a warning, the variables were copied when the checked block ended.
    visits = [event.visit for event in (*cause.writes, *cause.saves)]  # type: ignore[attr-defined]
    return list(visits[0].chain())[-1] if visits else None


def _joined(rows: Iterable[Sequence[Candidate]], diagnosis: Diagnosis) -> list[Rewrite]:
    found: dict[object, Rewrite] = {}
    for row in rows:
        parts = list({part.edits: part for part in reversed(row)}.values())[::-1]
        made = [edit for part in parts for edit in part.edits]
        removed = [edit for edit in made if not edit.text]
        with contextlib.suppress(Declined):
            if len(set(removed)) == len(removed):  # else two parts move one statement
                changes = tuple(edits.apply(made))
                plain = tuple(dataclasses.replace(part, edits=()) for part in parts)
                found.setdefault(changes, Rewrite(changes, plain, _already_ran(made, diagnosis)))
    return list(found.values())


def _already_ran(found: Iterable[Edit], diagnosis: Diagnosis) -> tuple[str, ...]:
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
