"""Writes the one cell that takes a user from an error to its report, or from a fix to training."""

from __future__ import annotations

import ast
import itertools
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence

from torch import Tensor, nn

from inplace_magic.notebook import cell_text, leftovers
from inplace_magic.notebook.cells import ShellCells
from inplace_magic.notebook.fix.change import Change, switching_lines
from inplace_magic.notebook.fix.history import History, PastStatement, text_of, whole_cell
from inplace_magic.notebook.fix.offer import Offer
from inplace_magic.notebook.fix.replay import Replay
from inplace_magic.report import EditedSource
from inplace_magic.rewrite.half_accumulated import clearing_lines
from inplace_magic.source.document import Document
from inplace_magic.source.live_objects import is_a
from inplace_magic.source.variables import look_up
from inplace_magic.words import listed

_UNDOING = "# undo what the failed run left behind"


class InsertedCell:
    """The inserted cell is the failed cell, with its edits, after all that has to run before it.

    First come the edited definitions, which are handed to the live objects. Then come lines that
    undo what the failed run left behind, and the statements of `replay`. Those make anew what
    holds a spent graph, and what an edit cannot reach otherwise. For an offer that needs a check,
    they are the statements that lead to the fault.
    """

    def __init__(self, offer: Offer, cells: ShellCells, sources: Sequence[EditedSource] = ()):
        self._offer = offer
        self._variables = cells.shell.user_ns
        home = offer.report.file
        self.changes = [Change(each, offer, cells) for each in sources if each.file != home]
        past = list(cells.history())[::-1]
        failed = offer.cell or _cell_named(home, past)
        edited = (cells.as_cell(home, each.after) for each in sources if each.file == home)
        self.cell = next(edited, failed)
        self.is_edited = self.cell is not failed
        self._whole = whole_cell(self.cell)

        runs = _runs_of([failed.text, *offer.inserted], past)
        self._has_succeeded = any(n.name != home and n.name not in cells.failed for n in runs)
        others = (self._with_edits(cell) for cell in past if cell not in runs)
        self._history = History(others, cells.failed, self._variables)
        self._inputs = self._history.inputs(self.cell.tree) & self._variables.keys()

        self.replay = Replay(self._history, self.cell)
        self.replay.rebuild(self._spent_statements())
        for name in self._spoiled():
            self.replay.remake(name)
        if offer.needs_check:
            self.replay.add_causes()

    @property
    def earlier_cells(self) -> str:
        """Name the cells from which it takes statements."""
        return listed(list(dict.fromkeys(past.cell.name for past in self._shown())), 8)

    @property
    def needs_preparing(self) -> bool:
        return bool(self.earlier_cells or self.switches() or self._preparation())

    def computed_once(self) -> dict[str, str]:
        """Map each spent graph that it can neither make anew nor detach to its variable."""
        left = (path for path in self._left_graphs() if not self._may_detach(path))
        return {path: self._spent_graphs()[path] for path in left}

    def rebuild(self, names: Collection[str], classes: Collection[str]) -> None:
        """Add what builds the variables anew, from the present versions of these classes."""
        history = self._history
        subclasses = [
            past
            for past in history.steps
            if isinstance(past.statement, ast.ClassDef)
            and history.maker_of(past.statement.name) is past
            for base in history.uses(past.statement).intersection(classes)
            if history.maker_of(base, past) is not history.maker_of(base)
        ]
        self.replay.rebuild([*subclasses, *filter(None, map(history.maker_of, names))])

    def switches(self) -> list[str]:
        """Return the lines that do to the live layers what the edits do to new ones."""
        kinds = set().union(*(change.switched_off for change in self.changes))
        kept = sorted(self._inputs - self.replay.remade)
        return switching_lines(kinds, {name: self._variables[name] for name in kept})

    def text(self, *, is_live: bool = False) -> str:
        """Write the cell. With `is_live`, the edited definitions are in force already."""
        parts = [] if is_live else list(self._definitions())
        if switches := self.switches():
            parts.append("\n".join(["# the fix, for the layers that exist already", *switches]))
        if preparation := self._preparation():
            parts.append("\n".join([_UNDOING, *preparation]))
        parts += self._replayed()
        head, body = cell_text.head_text(self.cell.text), cell_text.body_of(self.cell.text)
        if parts:
            body = _labelled(self.cell, textwrap.dedent(body).lstrip(), is_fixed=self.is_edited)
        if self._offer.needs_check:
            head = cell_text.fully_checked(head)
        return (head + "\n\n".join([*parts, body])).rstrip("\r\n")

    def notes(self) -> Iterator[str]:
        """Say what the cell does besides the fix, and what it leaves to the user."""
        yield from self.replay.side_effects()
        for past, effect in self.replay.left_out.items():
            place = f"{past.cell.name}, line {past.cell.typed_line(past.statement.lineno)}"
            if self._offer.needs_check:
                yield (
                    f"{place} {effect}, so it is commented out. The error may need it: to run it "
                    "once more, remove its `#`."
                )
            else:
                edit = ", with the edit," if self._is_edit(past) else ""
                yield (
                    f"{place} {effect}, so it is not repeated. If you need what it did, run "
                    f"{past.cell.name} again{edit} before the last part of this cell."
                )

    def _with_edits(self, cell: Document) -> Document:
        """An object may come from another run of the same text, so that run gets the edit too."""
        for change in self.changes:
            if change.source.is_cell and change.source.before.rstrip() == cell.text.rstrip():
                return Document(cell.name, change.after.text, change.after.compiled, is_cell=True)
        return cell

    def _is_edit(self, past: PastStatement) -> bool:
        changes = (change for change in self.changes if change.after.text == past.cell.text)
        return any(change.is_spent(past.statement) for change in changes)

    def _spent_statements(self) -> list[PastStatement]:
        """Return the statements that are edited, or have called what is, and do not run again."""
        history = self._history
        functions = set().union(*(change.spent_functions() for change in self.changes))
        callers = history.lineage(self.cell) if functions else set()
        edited = {change.source.file for change in self.changes}
        return [
            past
            for past in history.steps
            if (past.cell.name in edited and self._is_edit(past) and not past.defines)
            or (past in callers and history.consequences(past).functions & functions)
        ]

    def _definitions(self) -> Iterator[str]:
        for change in self.changes:
            if change.source.is_cell and change.definitions:
                code = text_of([PastStatement(change.after, each) for each in change.definitions])
                names = " ".join(each.name for each in change.definitions)
                update = f"%autograd_fix --update {names}  # for the objects that exist already"
                yield _labelled(change.after, f"{code}\n{update}", is_fixed=True)

    def _shown(self) -> list[PastStatement]:
        shown = {*self.replay.steps, *(self.replay.left_out if self._offer.needs_check else ())}
        return [past for past in self._history.steps if past in shown]

    def _replayed(self) -> Iterator[str]:
        for cell, group in itertools.groupby(self._shown(), lambda past: past.cell):
            own, pieces = list(group), []
            for is_left_out, run in itertools.groupby(own, self.replay.left_out.__contains__):
                pieces.append(textwrap.indent(text_of(list(run)), "# " if is_left_out else ""))
            yield _labelled(cell, "\n".join(pieces), is_fixed=any(map(self._is_edit, own)))

    def _preparation(self) -> list[str]:
        """Return the lines that undo what the failed run left behind."""
        remade = self.replay.remade
        lines = [*self._clearing_gradients(remade), *self._clearing_for_replay(remade)]
        if not self._offer.is_rolled_back:
            lines += [hook.removal for hook in self._offer.hooks]
        for path in self._left_graphs():
            if self._may_detach(path):
                lines += _detaching(path, self._variables)
        done = self.cell.text.partition(_UNDOING)[2].partition("\n\n")[0].splitlines()
        return [line for line in dict.fromkeys(lines) if line not in done]

    def _left_graphs(self) -> list[str]:
        return [
            path for path, root in self._spent_graphs().items() if root not in self.replay.remade
        ]

    def _may_detach(self, path: str) -> bool:
        """Detach only state, or what the edit is about. Else something would stop learning."""
        name = re.sub(r"\[.*?\]", "", path).rpartition(".")[2]
        is_state = self._history.consequences(self._whole).renews(name)
        return is_state or any(change.mentions(name) for change in self.changes)

    def _clearing_gradients(self, remade: set[str]) -> list[str]:
        offer = self._offer
        if offer.diagnosis is None or offer.report.is_light:
            return []
        # A rollback brings back what a still earlier failure had accumulated.
        if offer.is_rolled_back and not leftovers.has_gradients(self._variables):
            return []
        return clearing_lines(offer.diagnosis, remade)

    def _clearing_for_replay(self, remade: set[str]) -> Iterator[str]:
        """Clear the gradients that a repeated backward would count twice."""
        history, steps = self._history, self.replay.steps
        if any(history.consequences(past).runs_backward for past in steps):
            used = set().union(*(history.inputs(past.statement) for past in steps))
            for name in sorted(filter(history.weights, used - remade)):
                if is_a(self._variables[name], nn.Module):
                    yield f"{name}.zero_grad()"
                elif is_a(self._variables[name], Tensor):
                    yield f"{name}.grad = None"

    def _spent_graphs(self) -> dict[str, str]:
        """Map each path from the cell's inputs to a graph, spent by now, to its variable."""
        offer = self._offer
        is_spent = (offer.needs_check or offer.report.has_error) and not offer.is_rolled_back
        return leftovers.graph_holders(sorted(self._inputs), self._variables) if is_spent else {}

    def _spoiled(self) -> list[str]:
        """Return the variables to make anew. Other holders of a spent graph are only detached."""
        roots = dict.fromkeys(self._spent_graphs().values())
        spoiled = [name for name in roots if self._can_be_remade(name)]
        cells = {maker.cell for maker in map(self._history.maker_of, spoiled) if maker}
        # A list that the cell fills alongside them, such as one of rewards, must stay as long.
        return spoiled + [
            name
            for name in sorted(self._history.adds_to(self._whole) & self._inputs)
            if is_a(self._variables[name], list)
            and self._can_be_remade(name)
            and self._history.life_of(name)[0].cell in cells
        ]

    def _can_be_remade(self, name: str) -> bool:
        """Tell whether that is possible with no loss of weights, state or results."""
        history = self._history
        life = history.life_of(name)
        if not life or history.is_trainable(name):
            return False
        if any(history.consequences(past).lasting_effect for past in life):
            return False
        is_start = not self._has_succeeded and not is_a(self._variables[name], dict)
        return is_start or any(map(history.computes, life))


def _labelled(cell: Document, code: str, *, is_fixed: bool) -> str:
    label = f"{cell.name}, fixed" if is_fixed else cell.name
    return f"# from {label}\n{code}"


def _detaching(path: str, variables: dict[str, object]) -> list[str]:
    whole = re.sub(r"\[[^]]*\]$", "", path)
    held = None if "[…]" in path else look_up(ast.parse(whole, mode="eval").body, variables, {})
    if isinstance(held, Tensor | dict):
        return [f"{path} = {path}.detach()"]
    if type(held) in (tuple, list) and all(isinstance(part, Tensor) for part in held):  # type: ignore[union-attr]
        return [f"{whole} = {type(held).__name__}(part.detach() for part in {whole})"]
    return []


def _cell_named(name: str, past: list[Document]) -> Document:
    return next((cell for cell in past if cell.name == name), Document(name, ""))


def _runs_of(texts: list[str], past: list[Document]) -> list[Document]:
    """Return the past cells that have the same code as one of the texts."""
    return [cell for cell in past if any(cell_text.has_same_code(cell.text, t) for t in texts)]
