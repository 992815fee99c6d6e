"""Fills in the detail of a site's first few visits, from which the table is made."""

from __future__ import annotations

import ast
from collections import deque
from itertools import islice
from types import FrameType

import torch
from torch import Tensor

from inplace_magic.model.events import Trace
from inplace_magic.model.timeline import Detail, Save, View, Visit
from inplace_magic.torch_compat.nodes import Node, hidden_slots
from inplace_magic.torch_compat.operators import Arguments, Keywords, Operator
from inplace_magic.torch_compat.torch_api import next_node_number
from inplace_magic.trace.ledger import RECORD_KEY, Ledger, Memory
from inplace_magic.trace.saves import MAX_DETAIL, Call
from inplace_magic.trace.scopes import Scopes

VIEWS_PER_MEMORY = 64
CALLERS_TOLD = 24  # of a recursion's hundreds, or each would list all that those below it did
_TUPLE_MODULES = ("RNN", "GRU", "LSTM", "Attention", "Adaptive")


class Details:
    """Notes which memories a visit read, made and viewed, and which nodes it made."""

    def __init__(self, trace: Trace, ledger: Ledger, scopes: Scopes) -> None:
        self._trace = trace
        self._ledger = ledger
        self._scopes = scopes
        self._makers: dict[int, Visit] = {}  # by node number, for nodes that cannot be read
        self._last_operation, self._next_node = 0, next_node_number()

    def maker_of(self, node: Node) -> Visit | None:
        record = node.metadata.get(RECORD_KEY)
        return record.visit if record else self._makers.get(node._sequence_nr())

    def note_holders(self, source: Tensor, detail: Detail, frame: FrameType) -> None:
        """Name the owner of a view's view, which the expression does not mention."""
        memory = self._ledger.known_memory(source)
        if memory and memory.serial not in detail.holders:
            is_typed = any(info.memory == memory.serial for info in detail.values.values())
            if is_typed and (memory.views or source._base is not None):
                detail.holders[memory.serial] = self._scopes.holders(memory, frame)

    def note_views(self, operation: str, viewed: Tensor, results: list[Tensor], call: Call) -> None:
        source, memory = self._ledger.info(viewed), self._ledger.memory(viewed)
        if source and memory:
            made, grad_enabled = self._ledger.infos(results), torch.is_grad_enabled()
            view = View(call.visit, call.time, operation, source, made, grad_enabled, call.library)
            add_view(view, memory)

    def note_private_copies(
        self, operator: Operator, args: Arguments, kwargs: Keywords, call: Call, detail: Detail
    ) -> None:
        """List the copy of its target that a write through a view saves. No write can reach it.

        Autograd has only just made that copy, so it is the visit's latest result.
        """
        copy = detail.result
        if copy is None or copy.memory not in detail.born or len(detail.saves) >= MAX_DETAIL:
            return
        for slot, operand in hidden_slots(operator, args, kwargs):
            if operand is None:
                save = Save(
                    call.visit,
                    call.time,
                    -1,  # the visits without a detail do not count it
                    operator.name.removesuffix("_"),
                    slot,
                    "node",
                    copy.memory,
                    copy.layout,
                    copy.identity,
                    copy.version,
                    call.library,
                )
                detail.saves.append(save)

    def note_operator(
        self, operands: list[Tensor], results: list[Tensor], call: Call, detail: Detail
    ) -> None:
        if detail.operations >= MAX_DETAIL:
            return
        detail.operations += 1
        detail.direct &= call.library is None
        self._note_maker(call.visit)
        self._note_memories(operands, results, call.visit)
        if results:
            detail.result = self._ledger.info(results[0])
            detail.result_is_value = len(results) == 1 and _returns_last_result(call)

    def _note_maker(self, visit: Visit) -> None:
        """Autograd makes an operator's node just before the handler runs, so it is the newest."""
        operation, number = self._trace.operations, next_node_number()
        if operation == self._last_operation + 1 and number > self._next_node:
            self._makers[number - 1] = visit
        self._last_operation, self._next_node = operation, number

    def _note_memories(self, operands: list[Tensor], results: list[Tensor], visit: Visit) -> None:
        """What an operator reads and makes counts for the callers of its visit too."""
        read = {memory.serial for memory in map(self._ledger.memory, operands) if memory}
        born = set()
        for memory in map(self._ledger.memory, results):
            if memory and memory.serial not in read:
                memory.born = visit
                born.add(memory.serial)
        for each in islice(visit.chain(), CALLERS_TOLD):
            if each.detail and len(each.detail.read) < MAX_DETAIL:
                each.detail.read |= read
                each.detail.born |= born
                each.detail.result, each.detail.result_is_value = None, False


def add_view(view: View, memory: Memory) -> None:
    if memory.views is None:
        memory.views = deque(maxlen=VIEWS_PER_MEMORY)
    memory.views.append(view)
    detail = view.visit.detail
    if detail and len(detail.views) < MAX_DETAIL:
        detail.views.append(view)


def _returns_last_result(call: Call) -> bool:
    """Tell whether the user's expression evaluates to the tensor that its last operator made."""
    library = call.library
    if library is None:
        return not isinstance(call.visit.site.node, ast.stmt)
    if library.module:
        return library.is_torch and not any(word in library.call for word in _TUPLE_MODULES)
    return library.is_torch and "." not in library.call.removeprefix("Tensor.")
