"""Gives each repeat of an expanded tensor memory of its own."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.origins import expansion
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.analysis import torch_facts
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.edits import Declined
from inplace_magic.source import expressions


def copy_expansion(case: Case) -> Iterator[Candidate]:
    found = expansion(case.refusal, case.diagnosis.documents())
    if found is None or not isinstance(call := found[1], ast.Call):
        raise Declined
    document = found[0]
    if expressions.called_name(call) in torch_facts.EXPANDING_SEVERAL:
        copying = edits.surround(document, call, "[part.clone() for part in ", "]")
    else:
        copying = edits.append(document, call, ".clone()")
    yield Candidate(
        copying,
        "give each repeat its own memory",
        Standing.READING,
        "The repeats start with the same values, and a write changes only its own.",
        "if the repeats should be able to differ",
    )
