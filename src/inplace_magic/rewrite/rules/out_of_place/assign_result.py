"""Assigns the result of a call in place of `out=`."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_magic.analysis import values
from inplace_magic.analysis.bindings import is_local, own_nodes
from inplace_magic.analysis.callees import Operation
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.kinds import may_promote, without_grad
from inplace_magic.analysis.liveness import is_live
from inplace_magic.diagnose.places import loop_passes
from inplace_magic.model.events import Site
from inplace_magic.model.objects import (
    TensorObject,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import around, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import protecting
from inplace_magic.rewrite.rules.out_of_place.rebinding import was_held_only_by
from inplace_magic.source import expressions

_SUMMARY = "assign the result instead of using `out=`"


@rule("assign the result instead of passing `out=`")
def assign_result(case: Case) -> Iterator[Candidate]:
    bad_write = case.bad_write
    if bad_write.target is None or bad_write.target.is_parameter or bad_write.is_leaf:
        raise Declined
    site = bad_write.visit.site
    call = OutCall(site.node, case.frame(site))
    later = [edit for each in _refused_next(case, call) for edit in each.keeping_values(case)]
    holders = case.aliasing(call.frame).holders(call.text, call.statement) or ()
    is_private = call.has_sole_holder(case) and was_held_only_by(case.writings[0], site, holders)
    if is_private and not may_promote(case.program, bad_write.target.dtype):
        yield Candidate([*call.rebinding(), *later], _SUMMARY, Standing.SAME_VALUES)
        return
    found, is_shared = [*call.copying_in(), *later], _is_shared(case, call)
    if 0 in bad_write.target.layout.shape:  # `out=` would have resized it, and a copy cannot
        if not call.is_statement:
            raise Declined
        yield _as_new_tensor(call, later, is_shared=is_shared)
        return
    if _outlives_backward(case, call.target, call.frame):
        # A buffer that got a graph in one iteration would hand it to the next.
        if call.is_statement and (is_shared or not call.can_assign):
            found.insert(0, _detaching(case, call))
        elif call.is_statement or not _is_read_elsewhere(case, call.target):
            yield _as_new_tensor(call, later, is_shared=False)
            return
    found += protecting(case, bad_write.saves, copies_back=True)
    yield Candidate(found, _SUMMARY, Standing.SAME_VALUES)


def _is_shared(case: Case, call: OutCall) -> bool:
    """Whether a name that an assignment to the target would not change leads to its memory."""
    writing = case.writings[0]
    names = (name for name, _ in case.scope.aliases(writing.memory))
    own = ast.unparse(call.target)
    if owner := expressions.receiver(call.target):  # `self.buffer` is `model.buffer` too
        return any(not name.code.endswith(own.removeprefix(ast.unparse(owner))) for name in names)
    site, is_local_name = writing.visit.site, not call.frame.is_top_level
    return any(
        n.path != own or not n.visible_from(site) or (n.is_global and is_local_name) for n in names
    )


def _detaching(case: Case, call: OutCall) -> Edit:
    site = case.bad_write.visit.site
    parts = expressions.chain(call.target)
    whole = next(p for p in parts if not isinstance(p, ast.Subscript) or _is_item(p, call.frame))
    if any(t.info.base != t.info.identity for t in _tensors(whole, call.frame)):
        raise Declined  # a view cannot be detached in place
    if (
        whole is not call.target
        and not case.effects(call.frame.statements, call.frame).runs_backward
    ):
        raise Declined  # another call may have filled the other parts
    line = f"{site.document.segment(whole)}.detach_()"
    return edits.insert_before(site.document, _before_inner_loops(case, site), line)


def _as_new_tensor(call: OutCall, later: list[Edit], *, is_shared: bool) -> Candidate:
    return Candidate(
        [*call.rebinding(is_needed=False), *later],
        _SUMMARY,
        Standing.CHOICE if is_shared or call.own_operands else Standing.READING,
        f"The result is a new tensor, and the old memory of `{call.text}` is not written.",
        "if gradients should flow through the result",
    )


class OutCall:
    """A call with one tensor for `out=`, and the ways to do without that."""

    def __init__(self, node: ast.AST | None, frame: Frame) -> None:
        out = expressions.keyword(node, "out")
        if (
            out is None
            or not isinstance(node, ast.Call)
            or isinstance(out.value, ast.Tuple | ast.List)
        ):
            raise Declined
        self.node, self.frame, self.target = node, frame, out.value
        self.statement = frame.document.statement_of(node)
        self.is_statement = expressions.is_discarded(self.statement, node)
        self.text = edits.as_atom(frame.document, self.target)
        self._removal = edits.remove_argument(frame.document, node, out)

    @property
    def can_assign(self) -> bool:
        is_variable = isinstance(self.target, ast.Name) and is_local(self.text, self.frame.body)
        is_item = isinstance(self.target, ast.Subscript) and _is_item(self.target, self.frame)
        return is_variable or is_item or isinstance(self.target, ast.Attribute)

    @property
    def own_operands(self) -> list[ast.expr]:
        """Those that lie in the memory which the call writes."""
        written = _memories(self.target, self.frame)
        return [
            operand
            for operand in self.node.args
            if ast.unparse(operand) == ast.unparse(self.target)
            or written & _memories(operand, self.frame)
        ]

    def has_sole_holder(self, case: Case) -> bool:
        aliasing = case.aliasing(self.frame)
        return isinstance(self.target, ast.Name) and aliasing.is_sole_holder(
            self.text, self.statement, inclusive=False
        )

    def keeping_values(self, case: Case) -> list[Edit]:
        return self.rebinding() if self.has_sole_holder(case) else self.copying_in()

    def rebinding(self, *, is_needed: bool = True) -> list[Edit]:
        """Inside an expression, the name is bound only if it `is_needed` and is read again."""
        document = self.frame.document
        if self.is_statement:
            return [self._removal, edits.prefix(document, self.node, f"{self.text} = ")]
        if is_needed and is_live(self.text, self.frame.body, self.statement):
            return [self._removal, *edits.surround(document, self.node, f"({self.text} := ", ")")]
        return [self._removal]

    def copying_in(self) -> list[Edit]:
        document, found = self.frame.document, [self._removal]
        for operand in self.own_operands:  # the call may save what is about to be written
            found += edits.append(document, operand, ".clone()")
        if not self.is_statement:
            return [*found, *edits.surround(document, self.node, f"{self.text}.copy_(", ")")]
        is_part = isinstance(self.target, ast.Subscript) and not _is_item(self.target, self.frame)
        whole = self.text if is_part else f"{self.text}[...]"
        return [*found, edits.prefix(document, self.node, f"{whole} = ")]


def _refused_next(case: Case, call: OutCall) -> Iterator[OutCall]:
    """The calls of its function that have yet to run, and that will meet a tensor with a graph."""
    frame, ran = call.frame, {site.node for site in case.trace.sites}
    written = _memories(call.target, frame)
    for node in own_nodes(*frame.statements):
        if not (isinstance(node, ast.Call) and expressions.keyword(node, "out")) or node in ran:
            continue
        if without_grad(node, frame) or not all(
            isinstance(c, Operation) for c in frame.callees(node)
        ):
            continue
        other = OutCall(node, frame)
        targets = _tensors(other.target, frame)
        given = [t for each in (*node.args, other.target) for t in _tensors(each, frame)]
        has_graph = any(t.info.requires_grad or t.info.memory in written for t in given)
        # An empty target would have been resized, and a leaf needs another remedy.
        if (
            has_graph
            and targets
            and not any(0 in t.info.layout.shape or t.info.is_plain_leaf for t in targets)
        ):
            yield other


def _tensors(node: ast.expr, frame: Frame) -> list[TensorObject]:
    return [value for value in frame.resolve(node) if isinstance(value, TensorObject)]


def _memories(node: ast.expr, frame: Frame) -> set[int]:
    return {tensor.info.memory for tensor in _tensors(node, frame)}


def _is_item(target: ast.Subscript, frame: Frame) -> bool:
    return not all(map(values.is_tensor, frame.resolve(target.value)))


def _before_inner_loops(case: Case, site: Site) -> ast.stmt:
    frame = case.frame(site)
    inner = itertools.takewhile(lambda s: not case.effects([s], frame).runs_backward, around(site))
    return [statement_of(site), *inner][-1]


def _outlives_backward(case: Case, target: ast.expr, frame: Frame) -> bool:
    born = case.bad_write.born
    loops = [(loop, case.frame(level.site)) for loop, _, level in loop_passes(case.bad_write.visit)]
    training = [loop for loop, where in loops if case.effects([loop], where).runs_backward]
    is_made_inside = (
        born is not None and bool(training) and statement_in(training[-1:], born) is not None
    )
    return not is_made_inside and (bool(training) or isinstance(target, ast.Attribute))


def _is_read_elsewhere(case: Case, target: ast.expr) -> bool:
    memory = case.writings[0].memory
    for frame in case.program.frames:
        for node in own_nodes(*frame.statements):
            if (
                isinstance(node, ast.Name | ast.Attribute)
                and isinstance(node.ctx, ast.Load)
                and node not in ast.walk(target)
            ) and any(
                isinstance(v, TensorObject) and v.info.memory == memory for v in frame.resolve(node)
            ):
                return True
    return False
