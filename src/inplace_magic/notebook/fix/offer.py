"""Writes the one cell that takes a user from a report's rewrite back to training."""

from __future__ import annotations

import ast
import itertools
import re
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from inplace_magic.analysis.liveness import is_read
from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.notebook import cell_text, leftovers
from inplace_magic.notebook.cells import ShellCells
from inplace_magic.notebook.fix.history import (
    History,
    PastStatement,
    statements,
    text_of,
    whole_cell,
)
from inplace_magic.notebook.fix.replay import Replay
from inplace_magic.notebook.leftovers import LeftHook
from inplace_magic.report import EditedSource, Report
from inplace_magic.rewrite.half_accumulated import clearing_lines
from inplace_magic.source.document import Document
from inplace_magic.source.live_objects import is_a
from inplace_magic.source.variables import look_up


@dataclass
class Offer:
    """An offer is what `%autograd_fix` keeps of a check: its report, and what the run left."""

    report: Report
    diagnosis: Diagnosis | None = None
    hooks: list[LeftHook] = field(default_factory=list)
    is_rolled_back: bool = False

    def functions_run(self, source: str) -> set[str]:
        """Return the names of the functions in `source` that the checked cell called."""
        sites = self.diagnosis.names.trace.sites if self.diagnosis else []
        functions = (site.function for site in sites if site.document.name == source)
        return {name for function in functions for name in function.split(".")}


class InsertedCell:
    """The inserted cell is the checked cell with a rewrite, after all that has to run before it.

    It starts with lines that undo what the failed run left behind. Then come the statements of
    earlier cells that must run again, because they were edited or made something that is spoiled.
    `replay` picks those statements, and `text` writes the cell.
    """

    def __init__(self, offer: Offer, sources: Sequence[EditedSource], cells: ShellCells) -> None:
        self._offer = offer
        self._variables = cells.shell.user_ns
        home = offer.report.file
        cell_sources = [source for source in sources if source.is_cell]
        self._originals = _original_cells(cell_sources, cells)
        edited = _edited_cells(cell_sources, self._originals, home, cells)
        checked = self._originals.get(home) or cells.as_cell(home, "")
        self.cell = edited.get(home, checked)
        self.is_edited = home in edited
        self._since_check = set(itertools.dropwhile(lambda name: name != home, self._originals))
        failed = {name: line for name, line in cells.failed.items() if name not in edited}
        self._history = History(self._other_cells(checked, edited), failed, self._variables)
        self.edited_statements = [
            past for past in self._history.steps if past.cell.name in edited and self._is_new(past)
        ]

    def _other_cells(self, checked: Document, edited: dict[str, Document]) -> list[Document]:
        """Return the cells with their edits, without the checked one and its earlier runs."""
        body = cell_text.body_of(checked.text).strip()
        return [
            edited.get(name, cell)
            for name, cell in self._originals.items()
            if name != self._offer.report.file
            and (name in edited or cell_text.body_of(cell.text).strip() != body)
        ]

    def replay(
        self,
        *,
        is_applied: bool = False,
        remade: Sequence[str] = (),
        outdated: Collection[str] = (),
    ) -> Replay:
        """Pick the earlier statements that have to run again.

        `is_applied` says that the live functions have the edits already. The variables in `remade`
        must get new objects, and the classes in `outdated` have been defined anew.
        """
        live = [past for past in self.edited_statements if self._only_edits_what_ran(past)]
        functions = [past for past in live if not isinstance(past.statement, ast.ClassDef)]
        needs_no_rerun = live if is_applied else functions
        starts = [past for past in self.edited_statements if past not in needs_no_rerun]
        starts += filter(None, map(self._history.maker_of, [*self._spoiled(), *remade]))
        starts += self._history.subclasses(outdated)
        called_later = [] if is_applied else functions
        return Replay(self._history, self.cell, starts, called_later, self._since_check)

    def text(self, replayed: list[PastStatement]) -> str:
        lines = self.cell.lines
        head = "".join(lines[: cell_text.head_of(lines).length])
        parts = []
        if preparation := self._preparation(replayed):
            parts.append("\n".join(["# undo what the failed run left behind", *preparation]))
        for cell, group in itertools.groupby(replayed, lambda past: past.cell):
            own = list(group)
            is_edited = any(past in self.edited_statements for past in own)
            parts.append(_labelled(cell, text_of(own), is_fixed=is_edited))
        body = cell_text.body_of(self.cell.text)
        if parts:
            body = _labelled(self.cell, textwrap.dedent(body).lstrip(), is_fixed=self.is_edited)
        return (head + "\n\n".join([*parts, body])).rstrip("\r\n")

    def saving_again(self, replayed: list[PastStatement]) -> list[str]:
        return list(dict.fromkeys(map(ast.unparse, self._history.saving_calls(replayed))))

    def models_built(self, replayed: list[PastStatement]) -> list[str]:
        return self._history.models_built(replayed)

    def needs_more_than_the_cell(self, replayed: list[PastStatement]) -> bool:
        return bool(replayed or self._preparation(replayed))

    def _preparation(self, replayed: list[PastStatement]) -> list[str]:
        """Return the lines that undo what the failed run left behind."""
        remade = set().union(*(past.binds for past in replayed))
        lines = self._clearing_gradients(remade)
        if not self._offer.is_rolled_back:
            lines += [hook.removal for hook in self._offer.hooks]
        for path, root in self._spent_graphs().items():
            if root not in remade and self._is_only_detached(path, root):
                lines += _detaching(path, self._variables)
        return list(dict.fromkeys(lines))

    def _clearing_gradients(self, remade: set[str]) -> list[str]:
        offer = self._offer
        if offer.diagnosis is None:
            return []
        # A rollback brings back what a still earlier failure had accumulated.
        if offer.is_rolled_back and not leftovers.has_gradients(self._variables):
            return []
        return clearing_lines(offer.diagnosis, remade)

    def _spent_graphs(self) -> dict[str, str]:
        """Map each path from the cell's inputs to a graph, spent by now, to its variable."""
        tree = self.cell.tree
        if not tree.body or not self._offer.report.has_error or self._offer.is_rolled_back:
            return {}
        bound = whole_cell(self.cell).binds
        inputs = [
            name
            for name in self._history.inputs(tree)
            if name not in bound or is_read(name, tree, tree.body[0], inclusive=True)
        ]
        return leftovers.graph_holders(inputs, self._variables)

    def _spoiled(self) -> list[str]:
        """Return the variables that have to be made anew, because they hold a spent graph."""
        graphs = self._spent_graphs()
        spoiled = [root for path, root in graphs.items() if not self._is_only_detached(path, root)]
        return spoiled + self._lists_made_with(spoiled)

    def _lists_made_with(self, names: list[str]) -> list[str]:
        """Return the lists that the cell fills alongside `names`, such as one of rewards."""
        cells = {maker.cell for maker in map(self._history.maker_of, names) if maker}
        return [
            name
            for name in self._history.changes(whole_cell(self.cell))
            if is_a(self._variables[name], list)
            and (maker := self._history.maker_of(name))
            and maker.cell in cells
        ]

    def _is_only_detached(self, path: str, root: str) -> bool:
        """Tell whether making it anew would cost an object's weights, or train a model again."""
        maker = self._history.maker_of(root)
        return "." in path.removeprefix(root) or bool(maker and self._history.trains(maker))

    def _is_new(self, past: PastStatement) -> bool:
        before = statements(self._originals[past.cell.name])
        return ast.dump(past.statement) not in map(ast.dump, before)

    def _only_edits_what_ran(self, past: PastStatement) -> bool:
        """Tell whether the edit lies in functions that the checked cell will call again."""
        ran = self._offer.functions_run(past.cell.name)
        before = statements(self._originals[past.cell.name])
        return outline(past.statement, ran) in (outline(each, ran) for each in before)


def _original_cells(sources: list[EditedSource], cells: ShellCells) -> dict[str, Document]:
    """Return all cells by their names, the oldest first."""
    originals = {cell.name: cell for cell in reversed(list(cells.history()))}
    if cells.running:
        originals[cells.running.name] = cells.running
    for source in sources:
        originals[source.file] = cells.as_cell(source.file, source.before)
    return originals


def _edited_cells(
    sources: list[EditedSource], originals: dict[str, Document], home: str, cells: ShellCells
) -> dict[str, Document]:
    edited = {source.file: cells.as_cell(source.file, source.after) for source in sources}
    # An object may come from an earlier run of the same text, so that run gets the edit too.
    by_text = {source.before.rstrip(): source.after for source in sources if source.file != home}
    for name, cell in originals.items():
        if name != home and (after := by_text.get(cell.text.rstrip())):
            edited.setdefault(name, cells.as_cell(name, after))
    return edited


def _labelled(cell: Document, code: str, *, is_fixed: bool) -> str:
    label = f"{cell.name}, fixed" if is_fixed else cell.name
    return f"# from {label}\n{code}"


def outline(statement: ast.AST, left_out: set[str]) -> str:
    """Return the statement's syntax, without the bodies of the functions in `left_out`."""
    copy = ast.parse(ast.unparse(statement))
    for node in ast.walk(copy):
        if isinstance(node, ast.FunctionDef) and node.name in left_out:
            node.body = []
    return ast.dump(copy)


def _detaching(path: str, variables: dict[str, object]) -> list[str]:
    whole = re.sub(r"\[[^]]*\]$", "", path)
    held = None if "[…]" in path else look_up(ast.parse(whole, mode="eval").body, variables, {})
    if isinstance(held, Tensor | dict):
        return [f"{path} = {path}.detach()"]
    if type(held) in (tuple, list) and all(isinstance(part, Tensor) for part in held):  # type: ignore[union-attr]
        return [f"{whole} = {type(held).__name__}(part.detach() for part in {whole})"]
    return []
