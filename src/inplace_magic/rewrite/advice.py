"""Says what to do by hand, why there is a choice, and why the usual rewrite is not offered."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.places import line_words, place_words
from inplace_magic.report import DeclinedRewrite
from inplace_magic.rewrite.candidate import Candidate
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.mistakes import mistake_in_words
from inplace_magic.rewrite.old_graph import old_graph
from inplace_magic.rewrite.rule import Answer
from inplace_magic.rewrite.situations import Situation
from inplace_magic.words import listed_code

_OLD_GRAPH = (
    "Something still holds the graph of an earlier backward. If it is state carried between "
    "iterations, `.detach()` it after each backward. If it is a list of earlier results, clear it. "
    "If it should be trained, compute it again after each step."
)
_STEP = (
    "Run every backward that needs the old weights before the step, with `inputs=` so that "
    "each loss reaches only its own parameters; or run the forward again after the step."
)
_VIEW = (
    "If the whole tensor must see the write, make the view by plain indexing with "
    "grad mode on. If not, write to a `.clone()` of the view."
)
_ADVICE = {
    Situation.STEP_BEFORE_BACKWARD: _STEP,
    Situation.FORWARD_BEFORE_LAST_STEP: _STEP,
    Situation.SECOND_BACKWARD: _OLD_GRAPH,
    Situation.CARRIED_GRAPH: _OLD_GRAPH,
    Situation.COMPUTED_ONCE: _OLD_GRAPH,
    Situation.LEAF: "If this is an update or initialisation, do it inside `with torch.no_grad():`. "
    "If it is part of the forward pass, compute a new tensor under a new name, and leave the leaf.",
    Situation.PART_OF_SPLIT: _VIEW,
    Situation.VIEW_WITHOUT_GRAD: _VIEW,
    Situation.VIEW_FROM_FUNCTION: _VIEW,
    Situation.REPEATED_ELEMENTS: "Use `repeat`, or `.clone()` the tensor after `expand`.",
    Situation.OVERLAPPING_SOURCE: "`.clone()` the source.",
    Situation.OUT_ARGUMENT: "Drop `out=` and assign the result.",
    Situation.INFERENCE_TENSOR: "Write to a `.clone()`, move the write inside `inference_mode`, "
    "or make the tensor under `no_grad` instead.",
}
_BY_KEEPER = {
    "checkpoint": "Run backward before this write, or pass a `.clone()` of the tensor into the "
    "checkpoint as an argument. A clone inside it does not help: it is made again during backward.",
    "ctx": "Keep a `.clone()` on `ctx`, or use `ctx.save_for_backward` so that PyTorch checks it.",
}
_IN_LIBRARY = (
    "The save and the write are both inside installed code. Switch off its in-place option, if it "
    "has one, or override the method that writes. Or run the forward pass under "
    "`torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t)`, which costs memory."
)
_QUESTIONS = {
    Situation.STEP_BEFORE_BACKWARD: "the second loss can use the weights from before the step or "
    "from after it.",
    Situation.LEAF: "the write can change the leaf for good, or only what is computed from it.",
    Situation.OUT_ARGUMENT: "the result can be a part of the graph, or a plain value.",
}
# These are the names of the rules whose rewrites a user looks for first.
EXPECTED = {
    Situation.OVERWRITTEN: ("copy_saved", "out_of_place"),
    Situation.STEP_BEFORE_BACKWARD: ("restrict_backward", "new_forward"),
    Situation.FORWARD_BEFORE_LAST_STEP: ("new_forward", "one_backward"),
    Situation.SECOND_BACKWARD: ("retain_graph", "new_forward"),
    Situation.CARRIED_GRAPH: ("detach_state", "restart_state"),
    Situation.COMPUTED_ONCE: ("detach_computed", "compute_in_loop"),
    Situation.LEAF: ("no_grad", "leave_leaf"),
}


def advice(case: Case, situation: Situation) -> str | None:
    """Say what to do by hand, or return None where the finding has advice of its own."""
    if mistake := _mistake(case, situation):
        return mistake[0].upper() + mistake[1:]
    if situation is not Situation.OVERWRITTEN:
        return _ADVICE.get(situation)
    overwrite = case.overwrite
    if overwrite.saves and (words := _BY_KEEPER.get(overwrite.saves[0].keeper)):
        return words
    if _is_inside_one_library_call(overwrite):
        return _IN_LIBRARY
    first = "Run backward before the write"
    if overwrite.writes:
        first += f" on {line_words(overwrite.writes[0].visit.site, case.diagnosis.home)}"
    if any(t.is_parameter and t.memory in overwrite.memories for _, t in case.scope.tensors):
        return f"{first}, or run the forward pass after it if that should see the new weights."
    return f"{first}, or write to a `.clone()` if nothing else has to see the change."


def _mistake(case: Case, situation: Situation) -> str | None:
    """Name a mistake in the order of backward calls and steps, which no rewrite may hide."""
    is_about_order = situation in (Situation.STEP_BEFORE_BACKWARD, Situation.SECOND_BACKWARD)
    return mistake_in_words(case) if is_about_order and case.failure.backward else None


def _is_inside_one_library_call(overwrite: Overwrite) -> bool:
    saving = {save.visit for save in overwrite.saves if save.keeper == "node"}
    return any(write.library and write.visit in saving for write in overwrite.writes)


def question(case: Case, situation: Situation, doubted: str | None) -> str:
    """State the fact that makes the rewrite a matter of choice."""
    if doubted:
        return f"the write also changes {doubted}, behind autograd's back."
    if mistake := _mistake(case, situation):
        return mistake
    try:
        old = old_graph(case)
    except Declined:
        return _QUESTIONS.get(situation, "the run does not show what you meant.")
    holders = listed_code(old.names, 2) or "a tensor"
    if situation is Situation.CARRIED_GRAPH:
        return f"{holders} brings the graph of one iteration into the next."
    trained = ", which training changes" if old.leaves & case.program.trained else ""
    return f"{holders} was computed once, from {old.learners}{trained}."


def held_back(
    case: Case, situation: Situation, answers: Sequence[Answer], offered: Sequence[Candidate]
) -> str | None:
    """Say why the rewrite that one would expect was declined, if what is `offered` needs that."""
    declined = {answer.rule.name: answer.declined for answer in answers if answer.declined}
    expected: Sequence[str] = EXPECTED.get(situation, [*declined])
    has_plain_fix = bool(offered) and not (offered[0].is_choice or offered[0].is_last_resort)
    names_mistake = len(offered) != 1 and bool(_mistake(case, situation))
    if situation is Situation.OVERWRITTEN and _is_augmented_assignment(case.overwrite):
        expected = ["out_of_place"]
    elif has_plain_fix or names_mistake:
        return None
    elif len(offered) > 1:
        expected = expected[:1]
    name = next((name for name in expected if name in declined), None)
    return _why_not(declined[name], case.diagnosis.home) if name else None


def _is_augmented_assignment(overwrite: Overwrite) -> bool:
    """Tell whether the write is like `y += 1`, for which everyone tries `y = y + 1` first."""
    statements = (write.visit.site.statement for write in overwrite.writes)
    return any(
        isinstance(each, ast.AugAssign) and isinstance(each.target, ast.Name) for each in statements
    )


def _why_not(declined: DeclinedRewrite, home: str) -> str:
    reason = declined.reason
    if declined.place:
        line = place_words(declined.place, home)
        is_named = "this line" in reason
        reason = reason.replace("this line", line) if is_named else f"{reason} ({line})"
    return f'The usual rewrite, "{declined.rewrite}", is not offered: {reason}.'
