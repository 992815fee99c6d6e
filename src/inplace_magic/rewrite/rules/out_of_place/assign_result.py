"""Autograd cannot record a call with `out=`, but it can record an assignment of the result."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_magic.analysis import values
from inplace_magic.analysis.dispatch import Operation
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.liveness import is_live
from inplace_magic.analysis.tensor_properties import may_promote, without_grad
from inplace_magic.diagnose.places import loop_passes
from inplace_magic.model.objects import TensorObject
from inplace_magic.model.timeline import Site, TensorInfo
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import around, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.privacy import Privacy
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import memories_of, protect_saves
from inplace_magic.rewrite.rules.copy.costs import bytes_to_protect, size_in_bytes
from inplace_magic.source import expressions
from inplace_magic.source.names import is_load, is_local, own_nodes

_SUMMARY = "assign the result instead of using `out=`"


@rule("assign the result instead of passing `out=`")
def assign_result(case: Case) -> Iterator[Candidate]:
    """Drop `out=` and assign the result, into the old tensor if other code may hold that.

    Before:
        y = torch.zeros(6)
        torch.mul(w, 2, out=y)

    After:
        y = torch.zeros(6)
        y = torch.mul(w, 2)
    """
    bad_write = case.bad_write
    site, target = bad_write.visit.site, bad_write.target
    if target is None:
        raise Declined("the tensor that this line passes as `out=` was not seen", at=site)
    if target.is_parameter or bad_write.is_leaf:
        raise Declined(
            "this line writes into a parameter or a tensor that collects gradients, "
            "which should not become a computed result",
            at=site,
        )
    call = OutCall(site.node, case.frame(site))
    later = [edit for each in _refused_next(case, call) for edit in each.keeping_values(case)]
    if _can_rebind(case, call, target):
        yield Candidate([*call.rebinding(), *later], _SUMMARY, Standing.SAME_VALUES)
    elif 0 not in target.layout.shape:
        yield _into_buffer(case, call, target, later)
    elif call.is_statement:  # `out=` would have resized the empty tensor, and a copy cannot.
        yield _as_new_tensor(call, later, is_shared=_is_shared(case, call))
    else:
        raise Declined(
            f"`out=` would resize the empty `{call.text}`, "
            "which cannot be done in the middle of this line",
            at=site,
        )


def _can_rebind(case: Case, call: OutCall, target: TensorInfo) -> bool:
    """Tell whether a new tensor can take the target's name with no change of values."""
    writing = case.writings[0]
    return (
        call.has_sole_holder(case)
        and not Privacy(case).other_holders(writing, writing.visit.site, call.target)
        and not may_promote(case.program, target.dtype)
    )


def _into_buffer(case: Case, call: OutCall, target: TensorInfo, later: list[Edit]) -> Candidate:
    """Copy the result into the target, unless a target that is used again is better replaced."""
    found = [*call.copying_in(), *later]
    if _outlives_backward(case, call.target):
        # A buffer that got a graph in one iteration would hand it to the next.
        if call.is_statement and (_is_shared(case, call) or not call.can_assign):
            found.insert(0, _detaching(case, call))
        elif call.is_statement or not _is_read_elsewhere(case, call.target):
            return _as_new_tensor(call, later, is_shared=False)
    found += protect_saves(case, case.bad_write.saves, copies_back=True)
    size = size_in_bytes(target.layout) * len(call.own_operands)
    size += bytes_to_protect(case, case.bad_write.saves)
    return Candidate(found, _SUMMARY, Standing.SAME_VALUES, copied_bytes=size or None)


def _is_shared(case: Case, call: OutCall) -> bool:
    """Tell whether the target's memory has a name that an assignment would leave behind."""
    writing = case.writings[0]
    names = (name for name, _ in case.scope.aliases(writing.memory))
    own = ast.unparse(call.target)
    if owner := expressions.receiver(call.target):  # `self.buffer` is `model.buffer` too.
        return any(not name.code.endswith(own.removeprefix(ast.unparse(owner))) for name in names)
    site, is_local_name = writing.visit.site, not call.frame.is_top_level
    return any(
        name.path != own or not name.visible_from(site) or (name.is_global and is_local_name)
        for name in names
    )


def _detaching(case: Case, call: OutCall) -> Edit:
    """Cut the whole buffer off from the last iteration's graph, before it is filled again."""
    site, frame = case.bad_write.visit.site, call.frame
    whole = next(part for part in expressions.chain(call.target) if not _is_part(part, frame))
    buffer = site.document.brief(whole)
    if any(tensor.base != tensor.identity for tensor in _tensors(whole, frame)):
        raise Declined(
            f"`{buffer}` would have to be detached in place, and it may be a view, which cannot be",
            at=site,
        )
    if whole is not call.target and not case.effects(frame.statements, frame).runs_backward:
        raise Declined(
            f"`{buffer}` would have to be detached, and other calls may have filled the rest of it",
            at=site,
        )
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
    """An out call is a call that is given one tensor as `out=`.

    There are two ways to do without that argument. `rebinding` gives the target's name to the
    result, and `copying_in` copies the result into the target, where its aliases see it too.
    """

    def __init__(self, node: ast.AST | None, frame: Frame) -> None:
        out = expressions.keyword(node, "out")
        if out is None or not isinstance(node, ast.Call):
            raise Declined("`out=` is not spelled out on this line", at=node)
        if isinstance(out.value, ast.Tuple | ast.List):
            raise Declined("this call passes a tuple or a list as `out=`", at=node)
        self.node, self.frame, self.target = node, frame, out.value
        self.statement = frame.document.statement_of(node)
        self.is_statement = expressions.is_discarded(self.statement, node)
        self.text = edits.as_atom(frame.document, self.target)
        self._removal = edits.remove_argument(frame.document, node, out)

    @property
    def can_assign(self) -> bool:
        is_variable = isinstance(self.target, ast.Name) and is_local(self.text, self.frame.body)
        is_item = isinstance(self.target, ast.Subscript) and not _is_part(self.target, self.frame)
        return is_variable or is_item or isinstance(self.target, ast.Attribute)

    @property
    def own_operands(self) -> list[ast.expr]:
        """Return the operands that lie in the memory which the call writes."""
        written = memories_of(self.frame.resolve(self.target))
        return [
            operand
            for operand in self.node.args
            if ast.unparse(operand) == ast.unparse(self.target)
            or written & memories_of(self.frame.resolve(operand))
        ]

    def has_sole_holder(self, case: Case) -> bool:
        aliasing = case.aliasing(self.frame)
        return isinstance(self.target, ast.Name) and aliasing.is_sole_holder(
            self.text, self.statement, inclusive=False
        )

    def keeping_values(self, case: Case) -> list[Edit]:
        return self.rebinding() if self.has_sole_holder(case) else self.copying_in()

    def rebinding(self, *, is_needed: bool = True) -> list[Edit]:
        """Assign the result. Inside an expression, do so only if it `is_needed` and read again."""
        document = self.frame.document
        if self.is_statement:
            return [self._removal, edits.prefix(document, self.node, f"{self.text} = ")]
        if is_needed and is_live(self.text, self.frame.body, self.statement):
            return [self._removal, *edits.surround(document, self.node, f"({self.text} := ", ")")]
        return [self._removal]

    def copying_in(self) -> list[Edit]:
        document, found = self.frame.document, [self._removal]
        for operand in self.own_operands:  # The call may save what is about to be written.
            found += edits.append(document, operand, ".clone()")
        if not self.is_statement:
            return [*found, *edits.surround(document, self.node, f"{self.text}.copy_(", ")")]
        whole = self.text if _is_part(self.target, self.frame) else f"{self.text}[...]"
        return [*found, edits.prefix(document, self.node, f"{whole} = ")]


def _refused_next(case: Case, call: OutCall) -> Iterator[OutCall]:
    """Yield the calls of the same function that have yet to run, and would be refused too."""
    frame, ran = call.frame, {site.node for site in case.trace.sites}
    written = memories_of(frame.resolve(call.target))
    for node in own_nodes(*frame.statements):
        if node not in ran and _is_recorded_out_call(node, frame):
            other = OutCall(node, frame)
            if _meets_graph(other, written) and _can_be_copied_into(other):
                yield other


def _is_recorded_out_call(node: ast.AST, frame: Frame) -> bool:
    if not (isinstance(node, ast.Call) and expressions.keyword(node, "out")):
        return False
    if without_grad(node, frame):
        return False
    return all(isinstance(callee, Operation) for callee in frame.callees(node))


def _meets_graph(call: OutCall, written: set[int]) -> bool:
    """The `written` memories have no graph yet, but the rewrite gives them one."""
    operands = (*call.node.args, call.target)
    given = (tensor for operand in operands for tensor in _tensors(operand, call.frame))
    return any(tensor.requires_grad or tensor.memory in written for tensor in given)


def _can_be_copied_into(call: OutCall) -> bool:
    """An empty target would have been resized, and a leaf needs another rewrite."""
    targets = _tensors(call.target, call.frame)
    is_unfit = any(0 in target.layout.shape or target.is_plain_leaf for target in targets)
    return bool(targets) and not is_unfit


def _tensors(node: ast.expr, frame: Frame) -> list[TensorInfo]:
    return [value.info for value in frame.resolve(node) if isinstance(value, TensorObject)]


def _is_part(node: ast.expr, frame: Frame) -> bool:
    """Tell whether `node` indexes a tensor, and not a list or a dictionary."""
    return isinstance(node, ast.Subscript) and all(map(values.is_tensor, frame.resolve(node.value)))


def _before_inner_loops(case: Case, site: Site) -> ast.stmt:
    """Return the outermost statement around `site` that runs no backward pass."""
    frame = case.frame(site)
    inner = itertools.takewhile(lambda s: not case.effects([s], frame).runs_backward, around(site))
    return [statement_of(site), *inner][-1]


def _outlives_backward(case: Case, target: ast.expr) -> bool:
    """Tell whether the target may be filled again after a backward pass has gone through it."""
    training_loops = [
        loop
        for loop, _, level in loop_passes(case.bad_write.visit)
        if case.effects([loop], case.frame(level.site)).runs_backward
    ]
    if not training_loops:
        return isinstance(target, ast.Attribute)
    origin = case.bad_write.origin
    return origin is None or statement_in(training_loops[-1:], origin) is None


def _is_read_elsewhere(case: Case, target: ast.expr) -> bool:
    memory, own = case.writings[0].memory, set(ast.walk(target))
    for frame in case.program.frames:
        for node in own_nodes(*frame.statements):
            is_read = isinstance(node, ast.Name | ast.Attribute) and is_load(node)
            if is_read and node not in own and memory in memories_of(frame.resolve(node)):
                return True
    return False
