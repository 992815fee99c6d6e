"""Asks the rules about each finding, and combines their answers to mend as many as they can."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.summary import Diagnosis, Fault
from inplace_magic.rewrite.advice import advice, held_back, question
from inplace_magic.rewrite.candidate import Candidate
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.joining import Joiner, Wish
from inplace_magic.rewrite.planned import Plan, Rewrite
from inplace_magic.rewrite.ranking import rank
from inplace_magic.rewrite.rule import Answer
from inplace_magic.rewrite.rules.table import RULES_BY_SITUATION
from inplace_magic.rewrite.situations import Situation, cases
from inplace_magic.rewrite.symptoms import Symptom, symptoms

MAX_FIXES = 6
MAX_CHOICES = 4
# A rule may read the whole program. Findings beyond these get the first fix that is found, since
# there is no room to show their alternatives.
ASKED_IN_FULL = 5


@dataclass(frozen=True)
class _Options:
    """These are the rules' answers for one case, with their candidates in order of rank."""

    case: Case
    situation: Situation
    symptoms: list[Symptom]  # of the findings that make up the case
    answers: list[Answer]
    fixes: list[Candidate]
    choices: list[Candidate]

    @property
    def is_open(self) -> bool:
        return bool(self.choices) and not self.fixes

    def wish_for_fix(self) -> Wish:
        """A clash with another finding's fix is no reason for a last resort: a next run may do."""
        ordinary = [fix for fix in self.fixes if not fix.is_last_resort]
        return Wish(self.symptoms, ordinary or self.fixes)


def make_plan(diagnosis: Diagnosis) -> Plan:
    """Return the rewrites for the findings, and what is to be said where there is none."""
    failing = (each.backward.number for each in diagnosis.names.trace.failures if each.backward)
    plan = Plan(symptoms(diagnosis), first_failing_pass=min(failing, default=0))
    findings = _options(diagnosis, plan.symptoms)
    joiner = Joiner(diagnosis)
    plan.fixes = _distinct(_fixes(findings, joiner), MAX_FIXES)
    plan.choices = _distinct(_choices(findings, joiner), MAX_CHOICES, other_than=plan.fixes)
    if first := next((options for options in findings if options.is_open), None):
        plan.question = question(first.case, first.situation, first.choices[0].doubts_write_to)
    _add_words(plan, findings)
    return plan


def _options(diagnosis: Diagnosis, all_symptoms: list[Symptom]) -> list[_Options]:
    """Ask the rules about each case. The answers are in the order of the findings."""
    first = len(diagnosis.without_rules)
    numbers = {
        piece: number
        for number, (_, fault) in enumerate(diagnosis.findings, first)
        for piece in _pieces(fault)
    }
    numbered = [
        (sorted({numbers[piece] for piece in _pieces(case.fault)}), case, situation)
        for case, situation in cases(diagnosis)
        if situation is not None
    ]
    numbered.sort(key=lambda each: each[0])
    return [
        _ask_rules(case, situation, [all_symptoms[n] for n in own], in_full=index < ASKED_IN_FULL)
        for index, (own, case, situation) in enumerate(numbered)
    ]


def _pieces(fault: Fault) -> Sequence[object]:
    """Return what a fault is made of. One case may hold the pairs of several findings."""
    return fault.pairs if isinstance(fault, Overwrite) else [fault]


def _ask_rules(case: Case, situation: Situation, own: list[Symptom], *, in_full: bool) -> _Options:
    answers: list[Answer] = []
    is_settled = False
    for rule in RULES_BY_SITUATION[situation]:
        if in_full or rule.doubts_writes or not is_settled:
            answers.append(rule.ask(case))
            is_settled |= any(not (c.is_choice or c.is_last_resort) for c in answers[-1].candidates)
    ranked = rank(answers)
    fixes = [candidate for candidate in ranked if not candidate.is_choice]
    choices = [candidate for candidate in ranked if candidate.is_choice]
    return _Options(case, situation, own, answers, fixes, choices)


def _fixes(findings: Sequence[_Options], joiner: Joiner) -> Iterator[Rewrite | None]:
    yield joiner.join(options.wish_for_fix() for options in findings)
    for options in findings:
        for fix in options.fixes:
            yield joiner.join([Wish(options.symptoms, [fix])])


def _choices(findings: Sequence[_Options], joiner: Joiner) -> Iterator[Rewrite | None]:
    """Yield the choices of the first open finding, or else the alternatives to a whole fix."""
    varying = [options for options in findings if options.is_open][:1]
    if not varying and all(options.fixes for options in findings):
        varying = list(findings)
    for options in varying:
        for choice in options.choices:
            others = (_wish_beside(choice, other) for other in findings if other is not options)
            yield joiner.join([Wish(options.symptoms, [choice]), *others])


def _wish_beside(choice: Candidate, options: _Options) -> Wish:
    """One mistake can show as several findings, and then the same choice mends them all."""
    if any(each.edits == choice.edits for each in options.choices):
        return Wish(options.symptoms, [choice])
    return options.wish_for_fix()


def _distinct(
    rewrites: Iterable[Rewrite | None], most: int, other_than: Sequence[Rewrite] = ()
) -> list[Rewrite]:
    seen = {rewrite.sources for rewrite in other_than}

    def is_new(rewrite: Rewrite) -> bool:
        was_seen = rewrite.sources in seen
        seen.add(rewrite.sources)
        return not was_seen

    return list(itertools.islice(filter(is_new, filter(None, rewrites)), most))


def _add_words(plan: Plan, findings: Sequence[_Options]) -> None:
    answers = [answer for options in findings for answer in options.answers]
    plan.declined = list(dict.fromkeys(each.declined for each in answers if each.declined))
    for answer in answers:
        if answer.internal_error:
            plan.internal_errors.setdefault(answer.rule.title, answer.internal_error)
    for options in findings:
        case, situation, offered = options.case, options.situation, options.fixes or options.choices
        if words := advice(case, situation):
            plan.advice |= dict.fromkeys(options.symptoms, words)
        if words := held_back(case, situation, options.answers, offered):
            plan.held_back |= dict.fromkeys(options.symptoms, words)
