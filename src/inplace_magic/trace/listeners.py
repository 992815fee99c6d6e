"""The one way to hear what the tracer sees."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from torch import Tensor

from inplace_magic.model.events import BackwardFailure
from inplace_magic.torch_compat.operators import Arguments, Keywords, Operator
from inplace_magic.torch_compat.torch_api import hide_from_compiler
from inplace_magic.trace.backward_calls import Around, BackwardCall, Run
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import Memory, Slot
from inplace_magic.trace.saves import Call
from inplace_magic.trace.stack import FramePosition


class Listener:
    """A listener overrides the events that it wants to hear, and costs nothing for the others.

    A check's *own* listeners are made with it, from the list in `intercept/__init__.py`, and end
    with it. A *guest* is attached by other code, with `running.listening`, and hears whichever
    check runs on that thread. Both hear the same events, the own listeners first.

    To add an event, write its method here and `tell` it where it happens.
    """

    # Announcements. They come where no mode sees the listener's work, and they go on after an
    # internal error has ended the recording.

    def before_write(
        self, tensor: Tensor, *, may_grow: bool = False, is_sure: bool = False
    ) -> None:
        """The tensor's values may change. If it `may_grow`, so may the rest of its storage."""

    def before_rebinding(self, tensor: Tensor) -> None:
        """The tensor's storage, shape, history, version or `.grad` may change."""

    def before_freeing(self, node_number: int) -> None:
        """A backward pass will drop what its nodes saved. The oldest of them has this number."""

    def before_unseen(self, reason: str) -> None:
        """Code will run whose writes are not announced. `reason` is as in `Trace.unseen`."""

    # Backward calls. This event is not guarded: what it raises reaches the user's program.

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        """Call `run` once and return its result. The latest listener is the outermost.

        A guest gets the calls of every thread, whether or not a check is running.
        """
        return run()

    # The recording. An error in one of these ends it, as an internal error.

    def before_operator(
        self,
        operator: Operator,
        args: Arguments,
        kwargs: Keywords,
        operands: list[Tensor],
        call: Call,
        frame: FrameType | None,
        hooks: Any,
    ) -> None:
        """An operator that autograd records, and that is no view, is about to run.

        Under saved-tensor `hooks`, or while the recorder has followers, unrecorded ones come too.
        """

    def note_shared_slot(self, slot: Slot) -> None:
        """A slot was made in a memory that can change without any operator."""

    def note_shared_memory(self, tensor: Tensor, memory: Memory, call: Call) -> None:
        """The tensor has just come from NumPy, or is about to go there."""

    def pause(self) -> None:
        """A backward pass or a nested check is about to begin, or the recording has ended."""

    def before_pass(self, graph: Graph) -> None:
        """The engine is about to run `graph`. This follows `pause`."""

    def note_passed_fault(self, failure: BackwardFailure) -> None:
        """A backward pass has got past a fault that the check had not met before."""

    def resume(self, positions: list[FramePosition]) -> None:
        """A backward pass or a custom Function has ended."""


_EVENTS = [name for name in vars(Listener) if not name.startswith("_")]
_ANNOUNCEMENTS = ("before_write", "before_rebinding", "before_freeing", "before_unseen")

Own = TypeVar("Own", bound=Listener)
News = ParamSpec("News")


def hears(listener: Listener, event: str) -> bool:
    return getattr(type(listener), event) is not getattr(Listener, event)


class Listeners:
    """The listeners of one check, sorted by the events that they hear."""

    def __init__(self) -> None:
        self._own: dict[type[Listener], Listener] = {}
        self.own_arounds: list[Around] = []  # those of guests wrap the engine directly
        self.set_guests(())

    def add_own(self, listeners: Iterable[Listener]) -> None:
        for listener in listeners:
            self._own[type(listener)] = listener
            if hears(listener, "around_backward"):
                hide_from_compiler(listener.around_backward.__code__, callees_too=False)
                self.own_arounds.append(listener.around_backward)
        self.set_guests(self._guests)

    def set_guests(self, guests: tuple[Listener, ...]) -> None:
        self._guests = guests
        everyone = (*self._own.values(), *guests)
        self._methods: dict[str, list[Callable[..., object]]] = {
            event: [getattr(listener, event) for listener in everyone if hears(listener, event)]
            for event in _EVENTS
        }
        self.before_operator = self._methods["before_operator"]  # too frequent for `tell`
        self.of_announcements = [
            listener
            for listener in everyone
            if any(hears(listener, event) for event in _ANNOUNCEMENTS)
        ]

    def own(self, listener_class: type[Own]) -> Own:
        return cast(Own, self._own[listener_class])

    def tell(
        self,
        event: Callable[Concatenate[Listener, News], None],
        *args: News.args,
        **kwargs: News.kwargs,
    ) -> None:
        """Call `event`, a method of `Listener`, on each listener that overrides it."""
        for method in self._methods[event.__name__]:
            method(*args, **kwargs)
