"""A report's rewrites, and the one cell that takes its user from there back to training."""

from __future__ import annotations

import ast
import itertools
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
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
from inplace_magic.source.variables import is_a, look_up


@dataclass
class Offer:
    report: Report
    diagnosis: Diagnosis | None = None
    hooks: list[LeftHook] = field(default_factory=list)
    is_rolled_back: bool = False

    def functions_run(self, source: str) -> set[str]:
        """The names of those in `source` that the checked cell called."""
        sites = self.diagnosis.names.trace.sites if self.diagnosis else []
        return {name for s in sites if s.document.name == source for name in s.function.split(".")}


class Recipe:
    """The checked cell with some changes, and all that has to run before it."""

    def __init__(self, offer: Offer, changes: Sequence[EditedSource], cells: ShellCells) -> None:
        self._offer = offer
        self._variables = cells.shell.user_ns
        everything = [*reversed(list(cells.history())), *filter(None, [cells.running])]
        self._originals = {cell.name: cell for cell in everything}
        for change in (each for each in changes if each.is_cell):
            self._originals[change.file] = cells.as_cell(change.file, change.before)
        edited = {c.file: cells.as_cell(c.file, c.after) for c in changes if c.is_cell}
        home = offer.report.file
        # An object may come from an earlier run of the same text.
        by_text = {c.before.rstrip(): c.after for c in changes if c.is_cell and c.file != home}
        for name, cell in self._originals.items():
            if name != home and (after := by_text.get(cell.text.rstrip())):
                edited.setdefault(name, cells.as_cell(name, after))
        before = self._originals.get(home) or cells.as_cell(home, "")
        self.cell = edited.get(home, before)
        self.is_changed = home in edited
        body = cell_text.body_of(before.text).strip()
        others = [
            edited.get(name, cell)
            for name, cell in self._originals.items()
            if name != home and (name in edited or cell_text.body_of(cell.text).strip() != body)
        ]
        self._since_check = set(itertools.dropwhile(lambda name: name != home, self._originals))
        failed = {name: line for name, line in cells.failed.items() if name not in edited}
        self._history = History(others, failed, self._variables)
        self.edited = [
            step for step in self._history.steps if step.cell.name in edited and self._is_new(step)
        ]

    def replay(
        self,
        *,
        is_applied: bool = False,
        remade: Sequence[str] = (),
        outdated: Collection[str] = (),
    ) -> Replay:
        """`is_applied`: the live functions have the edits. `outdated` classes were defined anew."""
        live = [step for step in self.edited if self._only_changes_what_ran(step)]
        functions = [step for step in live if not isinstance(step.statement, ast.ClassDef)]
        starts = [step for step in self.edited if step not in (live if is_applied else functions)]
        starts += filter(None, map(self._history.maker_of, [*self._spoiled(), *remade]))
        starts += self._history.subclasses(outdated)
        called_later = [] if is_applied else functions
        return Replay(self._history, self.cell, starts, called_later, self._since_check)

    def text(self, steps: list[PastStatement]) -> str:
        lines = self.cell.lines
        head = "".join(lines[: cell_text.head_of(lines).length])
        parts = list(self._preparation(steps))
        for cell, group in itertools.groupby(steps, lambda step: step.cell):
            own = list(group)
            is_edited = any(step in self.edited for step in own)
            parts.append(_labelled(cell, text_of(own), is_fixed=is_edited))
        body = cell_text.body_of(self.cell.text)
        if parts:
            body = _labelled(self.cell, textwrap.dedent(body).lstrip(), is_fixed=self.is_changed)
        return (head + "\n\n".join([*parts, body])).rstrip("\r\n")

    def saving_again(self, steps: list[PastStatement]) -> list[str]:
        return list(dict.fromkeys(map(ast.unparse, self._history.saving_calls(steps))))

    def models_built(self, steps: list[PastStatement]) -> list[str]:
        return self._history.models_built(steps)

    def needs_more_than_the_cell(self, steps: list[PastStatement]) -> bool:
        return bool(steps) or next(self._preparation(steps), None) is not None

    def _preparation(self, steps: list[PastStatement]) -> Iterator[str]:
        offer = self._offer
        remade = set().union(*(step.binds for step in steps))
        lines = [] if offer.is_rolled_back else [hook.removal for hook in offer.hooks]
        # A rollback brings back what a still earlier failure had accumulated.
        if offer.diagnosis and (
            not offer.is_rolled_back or leftovers.has_gradients(self._variables)
        ):
            lines[:0] = clearing_lines(offer.diagnosis, remade)
        for path, root in self._holders.items():
            if root not in remade and self._is_only_detached(path, root):
                lines += _detaching(path, self._variables)
        if lines:
            yield "\n".join(["# undo what the failed run left behind", *dict.fromkeys(lines)])

    @property
    def _holders(self) -> dict[str, str]:
        """Where the variables that the cell starts from lead to a graph, which is spent by now."""
        tree, errors = (
            self.cell.tree,
            [f for f in self._offer.report.findings if f.severity == "error"],
        )
        if not (tree.body and errors) or self._offer.is_rolled_back:
            return {}
        bound = whole_cell(self.cell).binds
        used = self._history.inputs(tree)
        inputs = [
            n for n in used if n not in bound or is_read(n, tree, tree.body[0], inclusive=True)
        ]
        return leftovers.graph_holders(inputs, self._variables)

    def _spoiled(self) -> list[str]:
        found = [
            root for path, root in self._holders.items() if not self._is_only_detached(path, root)
        ]
        # What the cell fills in step with those starts over too, such as a list of rewards.
        cells = {maker.cell for maker in map(self._history.maker_of, found) if maker}
        filled = self._history.changes(whole_cell(self.cell))
        lists = (name for name in filled if is_a(self._variables[name], list))
        return found + [n for n in lists if (m := self._history.maker_of(n)) and m.cell in cells]

    def _is_only_detached(self, path: str, root: str) -> bool:
        """Making it anew would cost an object's weights, or would train a model again."""
        maker = self._history.maker_of(root)
        return "." in path.removeprefix(root) or bool(maker and self._history.trains(maker))

    def _is_new(self, step: PastStatement) -> bool:
        before = statements(self._originals[step.cell.name])
        return ast.dump(step.statement) not in map(ast.dump, before)

    def _only_changes_what_ran(self, step: PastStatement) -> bool:
        """Whether the edit lies in functions that the checked cell will call again."""
        ran = self._offer.functions_run(step.cell.name)
        before = statements(self._originals[step.cell.name])
        return outline(step.statement, ran) in (outline(each, ran) for each in before)


def _labelled(cell: Document, code: str, *, is_fixed: bool) -> str:
    return f"# from {cell.name}{', fixed' * is_fixed}\n{code}"


def outline(statement: ast.AST, left_out: set[str]) -> str:
    """Its syntax, without the bodies of some functions."""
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
