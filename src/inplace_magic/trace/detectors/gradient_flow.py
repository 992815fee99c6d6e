"""Follows each backward line's gradient until a step uses it, or something clears it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from inplace_magic.model.flow import Leaf, Line, Outcome
from inplace_magic.model.timeline import Site
from inplace_magic.source.live_objects import is_a
from inplace_magic.torch_compat.operators import Arguments, Operator
from inplace_magic.torch_compat.torch_api import plain_dispatch, storage_of, values_of, version_of
from inplace_magic.trace.backward_calls import BackwardCall, Run
from inplace_magic.trace.detectors.gradient_account import Account, Share, Source
from inplace_magic.trace.detectors.leaf_names import LeafNames, parameters_in
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import current_mode
from inplace_magic.trace.saves import Call

FOLLOWED_PASSES = 6  # at least, after a line has run for the first time
MOST_CALLS = 1000  # a loop may make new optimizers without end
_ZEROING = ("zero_", "_foreach_zero_")
_ZEROING_IF_GIVEN_ZERO = ("fill_", "copy_", "mul_", "_foreach_mul_")


class GradientFlow(Listener):
    """Fills the trace's `Flow`, from what happens to the gradients and not from the source.

    Each backward pass opens a share in the account of each leaf that it reaches. A share is used
    when an optimizer that holds the leaf steps, or when the gradient is read and the leaf is then
    written to. It is cleared when the gradient is dropped or set to zero before that.

    A loop soon repeats itself. So passes are followed only for a while after a backward, a step or
    a `zero_grad` has run on a new line, or a backward has reached a new number of leaves: for as
    long again as the run has lasted, and a little more.
    """

    def __init__(self, recorder: Recorder, parts: Parts) -> None:
        self._recorder = recorder
        self._flow = parts.trace.flow
        self._ledger = parts.ledger
        self._stack = parts.stack
        self._names = LeafNames(parts.ledger)
        self._sources: dict[Site, Source] = {}
        self._accounts: dict[Leaf, Account] = {}
        self._open: dict[Account, None] = {}  # those that may have shares
        self._by_storage: dict[int, list[Account]] = {}
        self._known_calls: set[Hashable] = set()
        self._passes = self._last_followed = 0
        self._running: list[tuple[BackwardCall, list[tuple[Tensor, Account, Source]]]] = []
        self._spans: dict[int, list[tuple[Any, ...]]] = {}

    # Backward passes.

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        has_failed = True
        self._running.append((call, []))
        try:
            result = run()
            has_failed = False
            return result
        finally:
            if reached := self._running.pop()[1]:
                self._recorder.peek(self._after_pass, reached, has_failed)

    def before_pass(self, graph: Graph) -> None:
        """Open the shares now, since a hook may step and clear before the pass has ended."""
        if not self._running or not self._running[-1][0].accumulates:
            return
        call, reached = self._running[-1]
        self._passes += 1
        self._note_call(call.frame, len(graph.leaves))
        if self._passes > self._last_followed:
            return
        caller, positions = self._recorder.call_at(call.frame)
        site = caller.visit.site
        strangers = [tensor for tensor in graph.leaves if not self._names.find(tensor)]
        has_parameter = any(is_a(tensor, nn.Parameter) for tensor in strangers)
        if strangers and (has_parameter or site not in self._sources):
            self._names.learn(strangers, positions)
        source = self._sources.setdefault(site, Source({}))
        for tensor in graph.leaves:
            if account := self._account_of(tensor):
                self._catch_up(account, tensor, None)
                self._open_share(account, source, tensor)
                reached.append((tensor, account, source))
        if site.line:
            self._flow.outcomes[site] = source.outcomes

    def _open_share(self, account: Account, source: Source, tensor: Tensor) -> None:
        time = self._ledger.time
        account.meet_loss(source)
        if source not in account.shares:
            outcome = source.outcomes.setdefault(account.leaf, Outcome())
            account.shares[source] = Share(outcome, time)
        account.storage, account.version = None, version_of(tensor)
        account.added_at, account.read_at = time, 0
        self._open[account] = None

    def _after_pass(self, reached: list[tuple[Tensor, Account, Source]], has_failed: bool) -> None:
        for tensor, account, source in reached:
            if has_failed or tensor.grad is None:  # the leaf got nothing, or not for certain
                share = account.shares.pop(source, None)
                if share and share.outcome.fate == "pending":
                    source.outcomes.pop(account.leaf, None)
            if tensor.grad is not None:
                _watch(account, tensor.grad)
        self._index()

    # Steps and `zero_grad`. These two are called outside any guard.

    def after_step(self, optimizer: object, frame: FrameType | None) -> None:
        self._after_call(self._use, optimizer, frame)

    def after_zero_grad(self, owner: object, frame: FrameType | None) -> None:
        self._after_call(self._catch_up, owner, frame)

    def _after_call(
        self,
        action: Callable[[Account, Tensor, Line | None], None],
        owner: object,
        frame: FrameType | None,
    ) -> None:
        def for_each_parameter() -> None:
            line = self._line_at(*position) if position else None
            for tensor in parameters_in(owner):
                if (account := self._account_of(tensor)) and account.shares:
                    action(account, tensor, line)
            self._index()

        position = self._note_call(frame, id(owner))
        if self._open:
            self._recorder.peek(for_each_parameter)

    def _use(self, account: Account, tensor: Tensor, line: Line | None) -> None:
        if account.storage is not None:
            self._catch_up(account, tensor, None, is_stepped=True)
        if tensor.grad is not None:
            account.use(line, self._ledger.time)

    def _note_call(self, frame: FrameType | None, variant: int) -> tuple[CodeType, int] | None:
        """Return where the user's code is, and follow the next passes if it is there anew."""
        try:  # `peek` would cost more than all the rest
            positions = self._recorder.positions_at(frame)
        except Exception as error:
            self._recorder.fail(error)
            return None
        key = (variant, *[(id(each.f_code), each.f_lineno) for each, _ in positions])
        if key not in self._known_calls and len(self._known_calls) < MOST_CALLS:
            self._known_calls.add(key)
            self._last_followed = 2 * self._passes + FOLLOWED_PASSES
        return (positions[-1][0].f_code, positions[-1][1]) if positions else None

    # Operators.

    def _note_operands(
        self, operator: Operator, args: Arguments, operands: list[Tensor], call: Call
    ) -> None:
        site = call.visit.site
        for index, operand in enumerate(operands):
            values = values_of(operand)
            storage = storage_of(values)
            for account in self._by_storage.get(id(storage), ()):
                if account.storage is None or account.storage() is not storage:
                    continue
                site.touches_gradients = True
                self._flow.touched.setdefault(site, set()).add(account.leaf.memory)
                is_target = operator.written and (index == 0 or isinstance(args[0], list))
                if is_target and _zeroes(operator, args) and values.numel() >= account.size:
                    self._close(account, _line_of(site))
                elif not (operator.is_view and _is_written_through(site)):
                    account.read(_line_of(site), call.time)

    # What is noticed only afterwards.

    def pause(self) -> None:
        if not self._open:
            return
        for account in self._open:
            self._notice_update(account)
            if account.dropped_at and not account.read_at and (line := self._dropping(account)):
                account.clear(line)
        if current_mode() is None:  # the check is over, and no callback may outlast it
            for account in self._open:
                account.shares.clear()
        self._index()

    def _catch_up(
        self, account: Account, tensor: Tensor, line: Line | None, *, is_stepped: bool = False
    ) -> None:
        """See whether the gradient was dropped or replaced, by `line` if nothing else shows."""
        if not account.shares:
            return
        if not is_stepped:
            self._notice_update(account)
            if version_of(tensor) != account.version and not account.was_seen_written:
                account.use(None, self._ledger.time)  # as by a compiled optimizer
        gradient = tensor.grad
        if gradient is None:
            account.clear(self._dropping(account) or line)
        elif account.storage and account.storage() is not storage_of(values_of(gradient)):
            if not (account.read_at and values_of(gradient).any()):  # else it is made of the old
                account.clear(self._dropping(account) or line)
            _watch(account, gradient)

    def _close(self, account: Account, line: Line) -> None:
        self._notice_update(account)
        account.clear(line)

    def _notice_update(self, account: Account) -> None:
        """An update by hand reads the gradient, and then writes to the leaf."""
        if account.read_at and account.shares:
            writes = (account.memory.writers or {}).items()
            if later := [(time, site) for site, time in writes if time >= account.read_at]:
                time, site = min(later, key=lambda write: write[0])
                account.use(_line_of(site), time)

    def _dropping(self, account: Account) -> Line | None:
        """Return the line on which the gradient died, if that is an assignment to a `.grad`."""
        for code, instruction in account.dropped_at:
            if document := self._stack.document(code):
                node = document.node_at(*self._span(code, instruction))
                if isinstance(node, ast.Attribute) and node.attr == "grad":
                    return self._line_at(code, instruction)
        return None

    def _account_of(self, tensor: Tensor) -> Account | None:
        found = self._names.find(tensor)
        if found is None:
            return None
        leaf, memory = found
        account = self._accounts.get(leaf)
        if account is None:
            account = self._accounts[leaf] = Account(leaf, memory)
        elif account.memory is not memory:
            self._notice_update(account)
            account.memory = memory
        return account

    def _index(self) -> None:
        """Forget the accounts without shares, and listen for operators on the others' gradients."""
        self._by_storage = {}
        for account in list(self._open):
            if not account.shares:
                account.storage = None
                del self._open[account]
            elif account.storage:
                self._by_storage.setdefault(id(account.storage()), []).append(account)
        self._recorder.on_operands = self._note_operands if self._by_storage else None

    def _line_at(self, code: CodeType, instruction: int) -> Line | None:
        document = self._stack.document(code)
        number = self._span(code, instruction)[0]
        if document is None or number is None:
            return None
        statement = document.statement_on(number)
        return Line(document, document.typed_line(statement.lineno if statement else number))

    def _span(self, code: CodeType, instruction: int) -> tuple[Any, ...]:
        if id(code) not in self._spans:  # the stack holds the code, so its id stays taken
            self._spans[id(code)] = list(code.co_positions())
        return self._spans[id(code)][instruction // 2]


def _watch(account: Account, gradient: Tensor) -> None:
    values = values_of(gradient)
    if (storage := storage_of(values)) is not None:
        account.watch(storage, values.numel())


def _line_of(site: Site) -> Line:
    return Line(site.document, site.line)


def _zeroes(operator: Operator, args: Arguments) -> bool:
    if operator.name not in _ZEROING_IF_GIVEN_ZERO:
        return operator.name in _ZEROING
    given = args[1]
    if isinstance(given, Tensor) and "mul" not in operator.name:
        with plain_dispatch():
            return not given.any()
    return isinstance(given, int | float) and given == 0


def _is_written_through(site: Site) -> bool:
    """Tell whether a view is made only to be written to, as in `p.grad.data.zero_()`."""
    match site.statement:
        case ast.Expr(ast.Call(ast.Attribute(target, name))) if name.endswith("_"):
            return any(part is site.node for part in ast.walk(target))
        case ast.Assign([ast.Subscript() as target]) | ast.AugAssign(target):
            return any(part is site.node for part in ast.walk(target))
    return False
