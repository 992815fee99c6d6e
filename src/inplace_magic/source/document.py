"""One cell or file: its text as typed, its syntax tree, and the way from one to the other."""

from __future__ import annotations

import ast
import itertools
import re
import warnings
from collections.abc import Iterator
from functools import cached_property
from types import CodeType

from inplace_magic.source import line_diff

Loop = ast.For | ast.AsyncFor | ast.While
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Located = ast.expr | ast.stmt

BYTE_ORDER_MARK = "\ufeff"
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


def split_lines(text: str) -> list[str]:
    """Split where Python's tokenizer does; `str.splitlines` also splits at form feeds."""
    return _LINE.findall(text)


class Document:
    """A document is one version of one of the user's cells or files.

    `text` is what the user typed, and `compiled` is what Python saw. They differ where IPython has
    rewritten a magic or removed a prompt. The syntax tree, and so the position of every node,
    comes from `compiled`, while reports and edits speak of `text`. The document translates
    between the two, and gives no position on a line that IPython rewrote. It also finds the node
    behind an instruction, and the statement, loops and function around a node.
    """

    def __init__(
        self, name: str, text: str, compiled: str | None = None, *, is_cell: bool = False
    ) -> None:
        self.name = name
        self.text = text
        self.compiled = text.removeprefix(BYTE_ORDER_MARK) if compiled is None else compiled
        self.is_cell = is_cell
        self.lines = split_lines(text)
        self.newline = next((end for end in ("\r\n", "\n", "\r") if end in text), "\n")
        self._compiled_lines = [line.rstrip("\r\n") for line in split_lines(self.compiled)]
        self._briefs: dict[Located, str] = {}

    @cached_property
    def tree(self) -> ast.Module:
        try:
            with warnings.catch_warnings(action="ignore"):  # the real compile has warned already
                return ast.parse(self.compiled)
        except (SyntaxError, ValueError):
            return ast.Module([], [])

    @cached_property
    def functions(self) -> list[Function]:
        return [node for node in ast.walk(self.tree) if isinstance(node, Function)]

    @cached_property
    def torch_imports(self) -> frozenset[str]:
        """Return the names that its imports from PyTorch bind. A star may bring the usual ones."""
        names: set[str] = set()
        for node in ast.walk(self.tree):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if alias.name == "*":
                    names |= {"torch", "nn", "F"}
                elif (getattr(node, "module", None) or alias.name).partition(".")[0] == "torch":
                    names.add((alias.asname or alias.name).partition(".")[0])
        return frozenset(names)

    @cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    @cached_property
    def _nodes_by_end(self) -> dict[tuple[int | None, int | None], list[Located]]:
        found: dict[tuple[int | None, int | None], list[Located]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, Located):
                found.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
        return found

    @cached_property
    def _statements_by_line(self) -> dict[int, ast.stmt]:
        return {
            line: node  # The walk comes to an inner statement later.
            for node in ast.walk(self.tree)
            if isinstance(node, ast.stmt)
            for line in range(node.lineno, (node.end_lineno or 0) + 1)
        }

    @cached_property
    def _typed_line_numbers(self) -> dict[int, int]:
        count = len(self._compiled_lines)
        if self.compiled == self.text:
            return {number: number for number in range(1, count + 1)}
        opcodes = line_diff.opcodes(
            [line.strip() for line in self._compiled_lines],
            [_without_prompt(line).strip() for line in self.lines],
        )
        numbers = {}
        for tag, start, end, typed_start, typed_end in opcodes:
            if tag in ("equal", "replace"):
                for offset in range(1, end - start + 1):
                    numbers[start + offset] = min(typed_start + offset, typed_end)
        return numbers

    @cached_property
    def _line_starts(self) -> list[int]:
        return list(itertools.accumulate(map(len, self.lines), initial=0))

    def typed_line(self, compiled_line: int) -> int:
        """Return the editor's number for a line that Python numbers `compiled_line`."""
        return self._typed_line_numbers.get(compiled_line, compiled_line)

    def first_line_of(self, code: CodeType) -> int:
        """Return the line of `compiled` on which a running function of this document begins."""
        return code.co_firstlineno

    def line_text(self, line: int) -> str:
        return self.lines[line - 1].rstrip("\r\n") if 0 < line <= len(self.lines) else ""

    def line_start(self, line: int) -> int:
        return self._line_starts[min(line - 1, len(self.lines))]

    def position(self, compiled_line: int, byte_column: int) -> tuple[int, int] | None:
        """Return the typed line and character column, or None on a line that IPython rewrote."""
        if not 0 < compiled_line <= len(self._compiled_lines):
            return None
        compiled = self._compiled_lines[compiled_line - 1]
        line = self.typed_line(compiled_line)
        typed = self.line_text(line).rstrip()
        if not typed.endswith(compiled.strip()):
            return None
        column = len(compiled.encode()[:byte_column].decode(errors="ignore"))
        return line, column + len(typed) - len(compiled.rstrip())

    def corners(
        self, node: Located | ast.keyword
    ) -> tuple[tuple[int, int], tuple[int, int]] | None:
        """Return the typed line and column at which `node` starts, and at which it ends."""
        start = self.position(node.lineno, node.col_offset)
        end = self.position(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return (start, end) if start and end else None

    def span(self, node: Located | ast.keyword) -> tuple[int, int] | None:
        """Return the character offsets of `node` in `text`."""
        corners = self.corners(node)
        if corners is None:
            return None
        (line, column), (end_line, end_column) = corners
        return self.line_start(line) + column, self.line_start(end_line) + end_column

    def segment(self, node: Located) -> str:
        span = self.span(node)
        return self.text[span[0] : span[1]] if span else ast.unparse(node)

    def brief(self, node: Located) -> str:
        """Return the text of `node` on one line, for use in a sentence."""
        if node not in self._briefs:
            text = self.segment(node)
            self._briefs[node] = ast.unparse(node).partition("\n")[0] if "\n" in text else text
        return self._briefs[node]

    def node_at(
        self, line: int | None, end_line: int | None, column: int | None, end_column: int | None
    ) -> Located | None:
        """Return the node that an instruction with this position was compiled from, or None."""
        ending_here = self._nodes_by_end.get((end_line, end_column), [])
        exact = [node for node in ending_here if (node.lineno, node.col_offset) == (line, column)]
        if exact:
            return exact[-1]
        # In a method chain over several lines, CPython starts the position at the method's name.
        for node in ending_here:
            attribute = node.func if isinstance(node, ast.Call) else node
            if isinstance(attribute, ast.Attribute) and attribute.end_lineno == line:
                return node
        return None

    def statement_on(self, compiled_line: int) -> ast.stmt | None:
        """Return the innermost statement that covers the line."""
        return self._statements_by_line.get(compiled_line)

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while (parent := self._parents.get(node)) is not None:
            yield parent
            node = parent

    def statement_of(self, node: ast.AST) -> ast.stmt:
        while not isinstance(node, ast.stmt):
            node = self._parents[node]
        return node

    def scope_of(self, node: ast.AST) -> ast.AST:
        return next((n for n in self.ancestors(node) if isinstance(n, Function)), self.tree)

    def loops_around(self, node: ast.AST) -> tuple[Loop, ...]:
        """Return the loops of the same function that repeat `node`, outermost first."""
        loops = []
        child = node
        for parent in self.ancestors(node):
            if isinstance(parent, Function):
                break
            if isinstance(parent, Loop) and child in parent.body:
                loops.append(parent)
            child = parent
        return tuple(reversed(loops))

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        """Return the list of sibling statements that holds `statement`."""
        parent = self._parents[statement]
        blocks = (getattr(parent, field, None) for field in ("body", "orelse", "finalbody"))
        return next(block for block in blocks if isinstance(block, list) and statement in block)


def _without_prompt(line: str) -> str:
    return re.sub(r"^\s*(>>>|\.\.\.|In \[\d+\]:)( |$)", "", line)
