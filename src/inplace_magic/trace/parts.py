"""Puts together the parts that keep one check's records."""

from __future__ import annotations

from types import FrameType

from inplace_magic.model.events import Trace
from inplace_magic.model.lending import MustRaise
from inplace_magic.trace.clones import Clones
from inplace_magic.trace.details import Details
from inplace_magic.trace.ledger import Ledger
from inplace_magic.trace.lending.keep_going import KeepGoing
from inplace_magic.trace.listeners import Listener, Listeners
from inplace_magic.trace.saves import SaveReader
from inplace_magic.trace.scopes import Scopes
from inplace_magic.trace.stack import Stack
from inplace_magic.trace.writes import WriteLog


class Parts:
    """This is handed to constructors, and each of them keeps the parts that it needs."""

    def __init__(self, ledger: Ledger, root: FrameType | None) -> None:
        self.trace = Trace()
        self.ledger = ledger
        self.began = ledger.tick()
        self.listeners = listeners = Listeners()
        self.scopes = Scopes(ledger)
        self.stack = Stack(self.trace, root, self.scopes.detail)
        self.details = Details(self.trace, ledger, self.scopes)
        self.clones = Clones(ledger)
        self.writes = WriteLog(ledger, self.scopes, self.clones, self.began)
        self.saves = SaveReader(
            self.trace, ledger, lambda slot: listeners.tell(Listener.note_shared_slot, slot)
        )
        self.waiting = self.saves.waiting
        self.keep_going: KeepGoing | None = None

    def start_lending(self, must_raise: MustRaise | None, *, covers_silent: bool) -> None:
        self.keep_going = keep_going = KeepGoing(
            self.ledger, must_raise, covers_silent=covers_silent
        )
        self.trace.lending = keep_going.lending
        self.writes.lend = keep_going.lender.before_write
        self.saves.lend = keep_going.lender.note_own_write
        self.listeners.add_own([keep_going])
