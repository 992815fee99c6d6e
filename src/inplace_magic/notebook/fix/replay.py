"""Which statements of other cells have to run again before a cell can.

What an edit replaces is built anew, with all that holds on to it. Everything else keeps its present
value. Where the two cannot both be had, a warning says so.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from inplace_magic.notebook.fix.history import DEFINITIONS, History, PastStatement, whole_cell
from inplace_magic.source.document import Document
from inplace_magic.source.expressions import has_part
from inplace_magic.source.live_objects import is_a
from inplace_magic.source.names import loop_variables, own_nodes
from inplace_magic.words import listed_code

_ASSIGNING = (ast.Assign, ast.AnnAssign, ast.AugAssign)
_MAKING_NAMES = (*DEFINITIONS, ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom)
_SCALARS = (int, float, str, bool, type(None))
_SETTINGS = (*_SCALARS, tuple, list, dict, set)


@dataclass
class _Renewed:
    """These are the names whose values the replay makes anew, at one point of the history."""

    objects: set[str] = field(default_factory=set)  # whatever uses one holds on to the old one
    functions: set[str] = field(default_factory=set)  # only passing one on holds the old one
    data: set[str] = field(default_factory=set)  # it is only set back, and then prepared again


class Replay:
    """A replay is the list of past statements to run before `cell`, with warnings about it.

    It begins with `starts`, and adds what holds on to the objects that they replace, as far as
    that is still needed. The functions in `called_later` run again too, but they are looked up at
    each call, so calling them holds nothing. `since_check` names the cells that ran after `cell`.
    """

    def __init__(
        self,
        history: History,
        cell: Document,
        starts: Collection[PastStatement],
        called_later: Collection[PastStatement] = (),
        since_check: Collection[str] = (),
    ) -> None:
        self._history = history
        self._variables = history.variables
        self._cell = cell
        self._called_later = called_later
        self._since_check = since_check
        self._starts = {*starts, *called_later}
        self._rebound = whole_cell(cell).binds
        self._discarded = self._rebound - history.inputs(cell.tree)
        self.warnings: list[str] = []
        kept = self._settled(for_later_cells=True)
        if any(self._overwritten(kept)):  # too high a price for what `cell` does not need
            kept = self._settled(for_later_cells=False)
        self.steps = _without_repeats(self._with_old_inputs(kept))
        self.warnings = list(dict.fromkeys([*self._doubts(), *self.warnings]))

    def _settled(self, *, for_later_cells: bool) -> list[PastStatement]:
        """Choose the statements, again and again until none needs another or has to go."""
        self._required = set(self._starts)
        self._resets: set[PastStatement] = set()  # required only to give data its old value
        self._left_out: dict[PastStatement, str] = {}  # with the reason
        while True:
            dependents = self._dependents()
            kept = self._needed(dependents, for_later_cells)
            if not any(self._leaves_out(p, dependents) or self._grounds(p, kept) for p in kept):
                return kept

    def _dependents(self) -> list[PastStatement]:
        """Return the required statements, and all later ones that build on what they make."""
        renewed = _Renewed()
        considered = (past for past in self._history.steps if past not in self._left_out)
        return [past for past in considered if self._follow(past, renewed)]

    def _follow(self, past: PastStatement, renewed: _Renewed) -> bool:
        """Tell whether the statement is a dependent, and note in `renewed` what it makes."""
        history = self._history
        inputs = history.inputs(past.statement)
        holds = inputs & renewed.objects or _mentioned(past.statement) & renewed.functions
        if past in self._resets and not holds:
            renewed.data |= past.binds
            return True
        if past in self._required or (holds and not history.only_shows(past.statement)):
            made = renewed.functions if past in self._called_later else renewed.objects
            made.update(past.binds)
            renewed.objects |= history.changes(past)
            return True
        if any(self._sets_or_alters(past, name) for name in inputs & renewed.data):
            return True
        self._supersede(past, renewed)
        return False

    def _supersede(self, past: PastStatement, renewed: _Renewed) -> None:
        """Note that later statements got these names from one that does not run again."""
        # A newer class gives way to the edited one, so its instances are built anew too.
        if not (self._is_late(past) and isinstance(past.statement, DEFINITIONS)):
            for names in (renewed.objects, renewed.functions, renewed.data):
                names.difference_update(past.binds)

    def _sets_or_alters(self, past: PastStatement, name: str) -> bool:
        return name in past.binds or self._history.may_alter(past, name)

    def _needed(
        self, dependents: list[PastStatement], for_later_cells: bool
    ) -> list[PastStatement]:
        """Keep the dependents that the cell needs, going back from it through the history."""
        history, candidates = self._history, set(dependents)
        needed = history.uses(self._cell.tree)
        kept = []
        for past in reversed(history.steps):
            makes_names = isinstance(past.statement, _MAKING_NAMES)
            is_kept = past in self._required or (
                past in candidates
                and (self._touched(past) & needed or (for_later_cells and self._lasts(past)))
            )
            if makes_names and (is_kept or past not in candidates):
                needed -= past.binds
            if is_kept:
                kept.append(past)
                needed |= history.uses(past.statement)
        return kept[::-1]

    def _touched(self, past: PastStatement) -> set[str]:
        """Return the variables whose values may owe something to the statement."""
        history = self._history
        used = set() if isinstance(past.statement, _MAKING_NAMES) else history.uses(past.statement)
        if not self._is_late(past):
            return past.binds | history.changes(past) | used
        # Since the error, the user has mostly been looking into it. Only what they rebuilt counts.
        made = _made(past)
        if history.trains(past):
            return set(filter(history.is_trainable, made))
        makers = {name: history.maker_of(name, past) for name in used}
        rebuilt = {name for name, maker in makers.items() if maker and self._is_late(maker)}
        return (made - self._rebound) | history.changes(past) | rebuilt

    def _lasts(self, past: PastStatement) -> bool:
        """Tell whether it made an object that later cells may use, and that must be new too."""
        if not isinstance(past.statement, _MAKING_NAMES):
            return False
        names = (name for name in past.binds if self._history.maker_of(name) is past)
        if self._is_late(past):
            return any(map(self._history.is_trainable, names))
        return any(not is_a(self._variables.get(name), (Tensor, *_SCALARS)) for name in names)

    def _leaves_out(self, past: PastStatement, dependents: list[PastStatement]) -> bool:
        """Leave it out if it trains another model and builds none, and tell whether that is so."""
        history = self._history
        if past in self._required or any(map(history.is_trainable, _made(past))):
            return False
        if others := history.trained_by(past, self._spared(dependents)):
            self._left_out[past] = f"it would train {listed_code(others)} again"
        return bool(others)

    def _spared(self, chosen: Collection[PastStatement]) -> Iterator[str]:
        """Yield the variables that the statements do not make anew. Loop variables are left out."""
        for name in set().union(*(past.binds for past in self._history.steps)):
            maker = self._history.maker_of(name)
            if maker and maker not in chosen and not _is_loop_variable(maker, name):
                yield name

    def _grounds(self, past: PastStatement, kept: list[PastStatement]) -> bool:
        """See to it that an object to which the statement adds is as it was the first time.

        Either its maker becomes required or the statement is left out. Tell whether one happened.
        """
        for name, maker in self._built_on_but_not_remade(past, kept):
            holds_old = self._holds_graph_or_weights(name)
            is_safe = _is_plain(maker) or name not in self._variables
            if maker not in self._left_out and (holds_old or is_safe):
                self._required.add(maker)
                if not holds_old:
                    self._resets.add(maker)
                return True
            if past not in self._required:
                self._left_out[past] = f"it would change `{name}` a second time"
                return True
        return False

    def _built_on_but_not_remade(
        self, past: PastStatement, kept: list[PastStatement]
    ) -> Iterator[tuple[str, PastStatement]]:
        remade = set().union(*(each.binds for each in kept[: kept.index(past)])) - past.binds
        for name in sorted(self._history.builds_on(past) - remade):
            maker = self._history.maker_of(name, past)
            if maker and maker not in kept:
                yield name, maker

    def _holds_graph_or_weights(self, name: str) -> bool:
        value: Any = self._variables.get(name)
        return self._history.is_trainable(name) or (is_a(value, Tensor) and value.requires_grad)

    def _with_old_inputs(self, kept: list[PastStatement]) -> list[PastStatement]:
        """Add the makers of each value that a statement used, if its name has since lost it."""
        history = self._history
        found, waiting = set(kept), list(kept)
        while waiting:
            past = waiting.pop()
            for name in sorted(history.inputs(past.statement)):
                then = history.maker_of(name, past)
                if then is None or then in found or not self._has_lost(name, then):
                    continue
                if makers := self._way_back(name, then, past):
                    waiting += set(makers) - found
                    found.update(makers)
                elif name in self._variables:
                    self.warnings.append(
                        f"`{name}` has been assigned again since {past.cell.name} used it. "
                        "This takes it as it is now."
                    )
                else:
                    self.warnings.append(
                        f"`{name}`, which {past.cell.name} used, no longer exists. Make it first."
                    )
        return [past for past in history.steps if past in found]

    def _has_lost(self, name: str, then: PastStatement) -> bool:
        """Tell whether `name` no longer has the value that `then` gave it."""
        if name not in self._variables:
            return True
        now = self._history.maker_of(name) or then
        if isinstance(then.statement, (*DEFINITIONS, ast.Import, ast.ImportFrom)):
            return False  # newer code is wanted
        return name in self._rebound or not _is_same(then, now)

    def _way_back(self, name: str, then: PastStatement, user: PastStatement) -> list[PastStatement]:
        """Return the statements that give `name` its old value for `user`, then its present one.

        The list is empty if running them would not be safe.
        """
        history = self._history
        life = self._life(name, then)
        until_used = self._before(user, life)
        if name not in self._variables:
            is_safe = all(self._only_makes(past, name) for past in until_used)
            return until_used if is_safe else []
        if name in self._discarded or _is_loop_variable(history.maker_of(name) or then, name):
            life = until_used  # its present value is of no use to anyone
        elif not is_a(self._variables[name], _SETTINGS):
            return []
        return life if self._can_start_from(name, then, user) and self._only_set(life, name) else []

    def _life(self, name: str, start: PastStatement) -> list[PastStatement]:
        """Return the statements from `start` on that set the variable or may alter its object."""
        later = self._history.steps[self._history.steps.index(start) :]
        if is_a(self._variables.get(name, ()), _SCALARS):
            return [past for past in later if name in past.binds]
        return [past for past in later if self._sets_or_alters(past, name)]

    def _before(self, end: PastStatement, chosen: list[PastStatement]) -> list[PastStatement]:
        position = self._history.steps.index
        return [past for past in chosen if position(past) < position(end)]

    def _can_start_from(self, name: str, then: PastStatement, user: PastStatement) -> bool:
        """A statement such as `lr = lr / 2` needs a way back to the value before it too."""
        if name not in self._history.inputs(then.statement):
            return True
        earlier = self._history.maker_of(name, then)
        return bool(earlier and self._way_back(name, earlier, user))

    def _only_set(self, chosen: list[PastStatement], name: str) -> bool:
        return all(_is_plain(past) and self._only_makes(past, name) for past in chosen)

    def _only_makes(self, past: PastStatement, name: str) -> bool:
        """Tell whether running it again leaves all variables but `name` as they are."""
        history = self._history
        later = history.steps[history.steps.index(past) + 1 :]
        if history.trains(past) or history.changes(past) - {name}:
            return False
        others = (other for other in _made(past) - {name} if other in self._variables)
        return not any(
            history.is_trainable(other) or self._sets_or_alters(each, other)
            for other in others
            for each in later
        )

    def _overwritten(self, chosen: list[PastStatement]) -> Iterator[tuple[str, PastStatement]]:
        """Yield the names that they set back from a newer value, each with that value's maker."""
        last = {name: past for past in chosen for name in past.binds}
        for name, past in sorted(last.items()):
            now = self._history.maker_of(name) or past
            is_lost = name in self._variables and name not in self._discarded
            if is_lost and not _is_same(past, now) and not _is_loop_variable(now, name):
                yield name, now

    def _doubts(self) -> Iterator[str]:
        for past, reason in self._left_out.items():
            line = past.cell.typed_line(past.statement.lineno)
            yield f"The statement at {past.cell.name}, line {line} is left out: {reason}."
        for name, now in self._overwritten(self.steps):
            yield f"This replaces the newer `{name}` of {now.cell.name}."
        spared = list(self._spared(self.steps))
        for past in self.steps:
            if others := self._history.trained_by(past, spared):
                yield f"The part from {past.cell.name} may train {listed_code(others)} again."

    def _is_late(self, past: PastStatement) -> bool:
        return past.cell.name in self._since_check


def _is_loop_variable(past: PastStatement, name: str) -> bool:
    return name in loop_variables(past.statement)


def _made(past: PastStatement) -> set[str]:
    """Return the names that the statement binds, apart from the variables of its loops."""
    return past.binds - loop_variables(past.statement)


def _is_plain(past: PastStatement) -> bool:
    """Tell whether the statement is an assignment with no call in it."""
    return isinstance(past.statement, _ASSIGNING) and not has_part(past.statement, ast.Call)


def _is_same(first: PastStatement, second: PastStatement) -> bool:
    return ast.dump(first.statement) == ast.dump(second.statement)


def _without_repeats(chosen: list[PastStatement]) -> list[PastStatement]:
    """A cell that was run twice defines its classes and functions once."""
    latest: dict[str, PastStatement] = {}
    found = []
    for past in chosen:
        earlier = (
            latest.get(past.statement.name) if isinstance(past.statement, DEFINITIONS) else None
        )
        if earlier is None or not _is_same(earlier, past):
            found.append(past)
            latest |= dict.fromkeys(past.binds, past)
    return found


def _mentioned(statement: ast.stmt) -> set[str]:
    """Return the names that the statement mentions other than to call them."""
    nodes = list(own_nodes(statement))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}
