"""Which variables some code can get at."""

from __future__ import annotations

import ast
import dis
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

from inplace_magic.source import code_objects, expressions
from inplace_magic.source.names import names_bound, names_deleted, names_read, names_surely_bound

_ANY_VARIABLE = frozenset({"globals", "eval", "exec"})
_ANY_IN_A_CELL = frozenset({"locals", "user_ns", "run_cell", "__main__"})
_GLOBAL_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_GLOBAL_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL")


@dataclass
class Mentions:
    """Mentions are the ways in which some code may lead to the user's objects."""

    reads: set[str] = field(default_factory=set)  # global variables
    writes: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)  # every name, attribute and string
    imports: set[str] = field(default_factory=set)
    reads_any: bool = False  # it may look variables up by a computed name


def in_function(code: CodeType) -> Mentions:
    found = Mentions()
    for each in code_objects.nested(code):
        found.words.update(each.co_names, (c for c in each.co_consts if type(c) is str))
        for instruction in dis.get_instructions(each):
            if instruction.opname in _GLOBAL_READS:
                found.reads.add(instruction.argval)
            elif instruction.opname in _GLOBAL_WRITES:
                found.writes.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                found.imports.add(instruction.argval)
    found.reads_any = not _ANY_VARIABLE.isdisjoint(found.reads)
    return found


def in_cell(tree: ast.Module) -> Iterator[tuple[Mentions, frozenset[str]]]:
    """Yield what each statement mentions, with the names that the cell has surely bound by then."""
    return _in_block(tree.body, frozenset())


def _in_block(
    block: list[ast.stmt], bound: frozenset[str]
) -> Iterator[tuple[Mentions, frozenset[str]]]:
    for statement in block:
        if isinstance(statement, ast.For):
            yield _in_nodes(statement.target, statement.iter, *statement.orelse), bound
            yield from _in_block(statement.body, bound | names_surely_bound(statement.target))
        elif isinstance(statement, ast.With):
            yield _in_nodes(*statement.items), bound
            named = (names_surely_bound(item.optional_vars) for item in statement.items)
            yield from _in_block(statement.body, bound.union(*named))
        else:
            yield _in_nodes(statement), bound
            bound |= names_surely_bound(statement)


def _in_nodes(*trees: ast.AST) -> Mentions:
    found = Mentions(reads=names_read(*trees), writes=names_bound(*trees) | names_deleted(*trees))
    texts: set[str] = set()
    for node in expressions.walk(*trees):
        match node:
            case ast.Attribute(attr=name):
                found.words.add(name)
            case ast.Constant(value=str(text)):
                texts.add(text)
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                found.imports.add(name)
                found.words.update(name.split("."))
    if "get_ipython" in found.reads:  # a magic gets its code as a string
        found.reads.update(re.findall(r"\w+", " ".join(texts)))
    found.words |= texts | found.reads
    runs_a_file = {"run_line_magic", "run"} <= found.words
    is_dynamic = found.reads & _ANY_VARIABLE or found.words & _ANY_IN_A_CELL
    found.reads_any = bool(runs_a_file or is_dynamic)
    return found
