"""Which statements of other cells have to run again before a cell can.

What an edit replaces is built anew, with all that holds on to it. Everything else keeps its present
value. Where the two cannot both be had, a warning says so.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

from inplace_magic.diagnose.places import listed_code
from inplace_magic.notebook.fix.history import DEFINITIONS, History, PastStatement, whole_cell
from inplace_magic.source.document import Document
from inplace_magic.source.expressions import names_bound
from inplace_magic.source.names import free_names, own_nodes
from inplace_magic.source.variables import is_a

_ASSIGNING = (ast.Assign, ast.AnnAssign, ast.AugAssign)
_MAKING_NAMES = (*DEFINITIONS, ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom)
_SCALARS = (int, float, str, bool, type(None))
_SETTINGS = (*_SCALARS, tuple, list, dict, set)


class Replay:
    def __init__(
        self,
        history: History,
        cell: Document,
        starts: Collection[PastStatement],
        called_later: Collection[PastStatement] = (),
        since_check: Collection[str] = (),
    ) -> None:
        """`starts`, and what holds on to the objects that they replace.

        The functions in `called_later` are looked up at each call, so calling them holds nothing.
        `since_check` names the cells that ran after `cell`.
        """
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
        """Each round may find that a step needs an older one, or that it must be left out."""
        self._required = set(self._starts)
        self._resets: set[PastStatement] = (
            set()
        )  # required only to bring back data that is not replaced
        self._left_out: dict[PastStatement, str] = {}
        while True:
            dependents = self._dependents()
            kept = self._needed(dependents, for_later_cells)
            if not any(self._leaves_out(s, dependents) or self._grounds(s, kept) for s in kept):
                return kept

    def _dependents(self) -> list[PastStatement]:
        history = self._history
        replaced: set[str] = set()
        functions: set[str] = set()
        reset: set[str] = set()
        found = []
        for step in (each for each in history.steps if each not in self._left_out):
            inputs = history.inputs(step.statement)
            holds = inputs & replaced or _mentioned(step.statement) & functions
            prepares = any(n in step.binds or history.may_alter(step, n) for n in inputs & reset)
            if step in self._resets and not holds:
                found.append(step)
                reset |= step.binds
            elif step in self._required or (holds and not history.only_shows(step.statement)):
                found.append(step)
                (functions if step in self._called_later else replaced).update(step.binds)
                replaced |= history.changes(step)
            elif prepares:
                found.append(step)
            # A newer class gives way to the edited one, so its instances are built anew too.
            elif not (self._is_late(step) and isinstance(step.statement, DEFINITIONS)):
                replaced -= step.binds
                functions -= step.binds
                reset -= step.binds
        return found

    def _needed(
        self, dependents: list[PastStatement], for_later_cells: bool
    ) -> list[PastStatement]:
        history, tree, candidates = self._history, self._cell.tree, set(dependents)
        needed, kept = history.uses(tree) | free_names(tree), []
        for step in reversed(history.steps):
            makes_names = isinstance(step.statement, _MAKING_NAMES)
            is_kept = step in self._required or (
                step in candidates
                and (self._touched(step) & needed or (for_later_cells and self._lasts(step)))
            )
            if makes_names and (is_kept or step not in candidates):
                needed -= step.binds
            if is_kept:
                kept.append(step)
                needed |= history.uses(step.statement)
        return kept[::-1]

    def _touched(self, step: PastStatement) -> set[str]:
        history = self._history
        used = set() if isinstance(step.statement, _MAKING_NAMES) else history.uses(step.statement)
        if not self._is_late(step):
            return step.binds | history.changes(step) | used
        # Since the error, the user has mostly been looking into it. Only what they rebuilt counts.
        made = {name for name in step.binds if not _is_loop_variable(step, name)}
        if history.trains(step):
            return set(filter(history.is_trainable, made))
        rebuilt = {n for n in used if (m := history.maker_of(n, step)) and self._is_late(m)}
        return (made - self._rebound) | history.changes(step) | rebuilt

    def _lasts(self, step: PastStatement) -> bool:
        """An object that later cells may use must not go on holding the old ones."""
        if not isinstance(step.statement, _MAKING_NAMES):
            return False
        names = (name for name in step.binds if self._history.maker_of(name) is step)
        if self._is_late(step):
            return any(map(self._history.is_trainable, names))
        return any(not is_a(self._variables.get(name), (Tensor, *_SCALARS)) for name in names)

    def _leaves_out(self, step: PastStatement, dependents: list[PastStatement]) -> bool:
        """One that trains another model, unless it also builds a model that has to be new."""
        history = self._history
        builds = (n for n in step.binds if not _is_loop_variable(step, n))
        if step in self._required or any(map(history.is_trainable, builds)):
            return False
        if others := history.trained_by(step, self._spared(dependents)):
            self._left_out[step] = f"it would train {listed_code(others)} again"
        return bool(others)

    def _spared(self, steps: Collection[PastStatement]) -> Iterator[str]:
        """The variables that those steps do not make, but for a loop's."""
        for name in set().union(*(step.binds for step in self._history.steps)):
            maker = self._history.maker_of(name)
            if maker and maker not in steps and not _is_loop_variable(maker, name):
                yield name

    def _grounds(self, step: PastStatement, kept: list[PastStatement]) -> bool:
        """A step that adds to an object needs that as it was. True if this changes the plan."""
        history = self._history
        remade = set().union(*(each.binds for each in kept[: kept.index(step)]))
        for name in sorted(history.builds_on(step)):
            maker = history.maker_of(name, step)
            if maker is None or maker in kept or (name in remade and name not in step.binds):
                continue
            value: Any = self._variables.get(name)
            holds_old = history.is_trainable(name) or (is_a(value, Tensor) and value.requires_grad)
            is_safe = _is_plain(maker) or name not in self._variables
            if maker not in self._left_out and (holds_old or is_safe):
                self._required.add(maker)
                self._resets |= set() if holds_old else {maker}
                return True
            if step not in self._required:
                self._left_out[step] = f"it would change `{name}` a second time"
                return True
        return False

    def _with_old_inputs(self, kept: list[PastStatement]) -> list[PastStatement]:
        """Adds what made a value that a step used, if its name has since lost that value."""
        history = self._history
        found, waiting = set(kept), list(kept)
        while waiting:
            step = waiting.pop()
            for name in sorted(history.inputs(step.statement)):
                then = history.maker_of(name, step)
                if then is None or then in found or not self._has_lost(name, then):
                    continue
                if makers := self._way_back(name, then, step):
                    waiting += set(makers) - found
                    found.update(makers)
                elif name in self._variables:
                    self.warnings.append(
                        f"`{name}` has been assigned again since {step.cell.name} used it. "
                        "This takes it as it is now."
                    )
                else:
                    self.warnings.append(
                        f"`{name}`, which {step.cell.name} used, no longer exists. Make it first."
                    )
        return [step for step in history.steps if step in found]

    def _has_lost(self, name: str, then: PastStatement) -> bool:
        if name not in self._variables:
            return True
        now = self._history.maker_of(name) or then
        if isinstance(then.statement, (*DEFINITIONS, ast.Import, ast.ImportFrom)):
            return False  # newer code is wanted
        return name in self._rebound or not _is_same(then, now)

    def _way_back(self, name: str, then: PastStatement, user: PastStatement) -> list[PastStatement]:
        """Steps that give `name` its old value for `user`, and then its present one; or none."""
        history = self._history
        is_scalar = is_a(self._variables.get(name, ()), _SCALARS)
        life = [
            step
            for step in history.steps[history.steps.index(then) :]
            if name in step.binds or (not is_scalar and history.may_alter(step, name))
        ]
        until_used = [s for s in life if history.steps.index(s) < history.steps.index(user)]
        if name not in self._variables:
            is_safe = all(self._only_makes(step, name) for step in until_used)
            return until_used if is_safe else []
        now = history.maker_of(name) or then
        if name in self._discarded or _is_loop_variable(now, name):
            life = until_used  # its present value is of no use to anyone
        elif not is_a(self._variables[name], _SETTINGS):
            return []
        is_whole = name not in history.inputs(then.statement) or (
            (earlier := history.maker_of(name, then)) and self._way_back(name, earlier, user)
        )
        is_safe = all(_is_plain(step) and self._only_makes(step, name) for step in life)
        return life if is_whole and is_safe else []

    def _only_makes(self, step: PastStatement, name: str) -> bool:
        """Whether running it again leaves the other variables as they are."""
        history = self._history
        later = history.steps[history.steps.index(step) + 1 :]
        others = (n for n in step.binds - {name} if not _is_loop_variable(step, n))
        return not (history.trains(step) or history.changes(step) - {name}) and not any(
            history.is_trainable(other) or other in each.binds or history.may_alter(each, other)
            for other in others
            if other in self._variables
            for each in later
        )

    def _overwritten(self, steps: list[PastStatement]) -> Iterator[tuple[str, PastStatement]]:
        """The names that they set back from a newer value, each with what made that one."""
        last = {name: step for step in steps for name in step.binds}
        for name, step in sorted(last.items()):
            now = self._history.maker_of(name) or step
            is_lost = name in self._variables and name not in self._discarded
            if is_lost and not _is_same(step, now) and not _is_loop_variable(now, name):
                yield name, now

    def _doubts(self) -> Iterator[str]:
        for step, reason in self._left_out.items():
            line = step.cell.typed_line(step.statement.lineno)
            yield f"The statement at {step.cell.name}, line {line} is left out: {reason}."
        for name, now in self._overwritten(self.steps):
            yield f"This replaces the newer `{name}` of {now.cell.name}."
        spared = list(self._spared(self.steps))
        for step in self.steps:
            if others := self._history.trained_by(step, spared):
                yield f"The part from {step.cell.name} may train {listed_code(others)} again."

    def _is_late(self, step: PastStatement) -> bool:
        return step.cell.name in self._since_check


def _is_loop_variable(step: PastStatement, name: str) -> bool:
    loops = (node for node in own_nodes(step.statement) if isinstance(node, ast.For))
    return any(name in names_bound(loop.target) for loop in loops)


def _is_plain(step: PastStatement) -> bool:
    """An assignment with no call in it."""
    nodes = ast.walk(step.statement)
    return isinstance(step.statement, _ASSIGNING) and not any(
        isinstance(n, ast.Call) for n in nodes
    )


def _is_same(first: PastStatement, second: PastStatement) -> bool:
    return ast.dump(first.statement) == ast.dump(second.statement)


def _without_repeats(steps: list[PastStatement]) -> list[PastStatement]:
    """A cell that was run twice defines its classes and functions once."""
    latest: dict[str, PastStatement] = {}
    found = []
    for step in steps:
        earlier = (
            latest.get(step.statement.name) if isinstance(step.statement, DEFINITIONS) else None
        )
        if earlier is None or not _is_same(earlier, step):
            found.append(step)
            latest |= dict.fromkeys(step.binds, step)
    return found


def _mentioned(statement: ast.stmt) -> set[str]:
    """The names that it reads otherwise than to call them."""
    nodes = list(own_nodes(statement))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}
