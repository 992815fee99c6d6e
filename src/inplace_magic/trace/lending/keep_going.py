"""Puts together what a check needs to go on past its faults."""

from __future__ import annotations

from torch import Tensor

from inplace_magic.model.lending import Lending, MustRaise
from inplace_magic.trace.ledger import Ledger, Memory
from inplace_magic.trace.lending.kept_graphs import KeptGraphs
from inplace_magic.trace.lending.lender import Lender
from inplace_magic.trace.lending.passed import Growth, KnownFaults
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.saves import Call


class KeepGoing(Listener):
    """Holds the state that lasts from one backward pass of a check to the next."""

    def __init__(
        self, ledger: Ledger, must_raise: MustRaise | None, *, covers_silent: bool
    ) -> None:
        self.lending = Lending()
        self.lender = Lender(self.lending, ledger, must_raise, covers_silent=covers_silent)
        self.graphs = KeptGraphs(self.lending, self.lender)
        self.faults = KnownFaults()
        self.growth = Growth()

    def note_shared_memory(self, tensor: Tensor, memory: Memory, call: Call) -> None:
        self.graphs.note_export(memory)
