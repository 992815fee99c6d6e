"""Asks the rules about each finding, and combines their answers to cover all findings."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.rewrite.advice import advice, question
from inplace_magic.rewrite.candidate import Candidate, Plan, Rewrite
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.joining import join_each
from inplace_magic.rewrite.ranking import rank
from inplace_magic.rewrite.rule import Answer
from inplace_magic.rewrite.rules.table import RULES_BY_SITUATION
from inplace_magic.rewrite.situations import Situation, cases

MAX_FIXES = 6
MAX_CHOICES = 4


@dataclass(frozen=True)
class _Options:
    """These are the rules' answers for one finding, with their candidates in order of rank."""

    answers: list[Answer]
    fixes: list[Candidate]
    choices: list[Candidate]
    advice: str | None = None
    question: str | None = None  # set where there are only choices


def make_plan(diagnosis: Diagnosis) -> Plan:
    """Return the rewrites that mend every finding, and what is to be said where there is none."""
    findings = [_options_for(case, situation) for case, situation in cases(diagnosis)]
    plan = _plan_in_words(findings)
    if findings and all(options.fixes or options.choices for options in findings):
        plan.fixes, plan.choices = _rewrites(findings, diagnosis)
    return plan


def _options_for(case: Case, situation: Situation | None) -> _Options:
    if situation is None:
        return _Options([], [], [])
    answers = [rule.ask(case) for rule in RULES_BY_SITUATION[situation]]
    ranked = rank(answers)
    fixes = [candidate for candidate in ranked if not candidate.is_choice]
    choices = [candidate for candidate in ranked if candidate.is_choice]
    asked = None
    if choices and not fixes:
        asked = question(case, situation, choices[0].doubts_write_to)
    return _Options(answers, fixes, choices, advice(case, situation), asked)


def _plan_in_words(findings: Sequence[_Options]) -> Plan:
    plan = Plan()
    for options in findings:
        plan.question = plan.question or options.question or ""
        if options.advice and options.advice not in plan.advice:
            plan.advice.append(options.advice)
        for answer in options.answers:
            if answer.declined and answer.declined not in plan.declined:
                plan.declined.append(answer.declined)
            if answer.internal_error:
                plan.internal_errors.setdefault(answer.rule.title, answer.internal_error)
    return plan


def _rewrites(
    findings: Sequence[_Options], diagnosis: Diagnosis
) -> tuple[list[Rewrite], list[Rewrite]]:
    """Return the fixes and the choices. Each of them covers all findings."""
    combinations = itertools.product(*(options.fixes for options in findings))
    fixes = join_each(itertools.islice(combinations, 8 * MAX_FIXES), diagnosis)
    taken = {fix.sources for fix in fixes}
    choices = join_each(_rows_of_choices(findings), diagnosis)
    return fixes[:MAX_FIXES], [each for each in choices if each.sources not in taken][:MAX_CHOICES]


def _rows_of_choices(findings: Sequence[_Options]) -> Iterator[list[Candidate]]:
    """Beside a fix, every choice is an alternative. Without one, only the open findings vary."""
    has_fix = all(options.fixes for options in findings)
    varying = [options.choices if has_fix or not options.fixes else [] for options in findings]
    for index in range(max(map(len, varying))):
        yield [
            choices[min(index, len(choices) - 1)] if choices else options.fixes[0]
            for options, choices in zip(findings, varying, strict=True)
        ]
