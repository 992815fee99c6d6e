"""Counts the passes of the user's loops, from where a frame was at two operators in a row.

Nothing tells the tracer of a jump. There are three signs that a loop has come round:

- Its variable holds another object.
- Its head runs: the fetch from a DataLoader or a generator, or the test of a `while`.
- The frame has gone back. That is put down to the innermost loop or comprehension around both
  places, since it is enough to explain the jump.
"""

from __future__ import annotations

import ast
import dis
import functools
from types import CodeType, FrameType

from inplace_magic.model.timeline import Site, Visit
from inplace_magic.source.document import Document, Located, Loop
from inplace_magic.source.names import is_store
from inplace_magic.source.variables import local_variables

LoopValues = tuple[int, ...]  # the identity of what each loop's variable holds

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)  # without a frame, from Python 3.12


def is_loop_head(
    code: CodeType, instruction: int, node: Located | None, statement: ast.stmt | None
) -> bool:
    """Tell whether an instruction of a loop's first line runs for each pass, and not just once."""
    if isinstance(statement, ast.For):
        is_fetch = node is statement and dis.opname[code.co_code[instruction]] == "FOR_ITER"
        return is_fetch or any(part is node for part in ast.walk(statement.target))
    return isinstance(statement, ast.While)


def loop_values(loops: tuple[Loop, ...], frame: FrameType) -> LoopValues:
    # From Python 3.13, a cell's locals are only a comprehension's own for as long as that runs.
    local, outer = local_variables(frame), frame.f_globals
    return tuple([id(local[n] if n in local else outer.get(n)) for n in _variables(loops)])


def went_back(earlier: Site, left: int, site: Site, reached: int) -> bool:
    """Tell whether a frame that `left` one instruction and `reached` another has jumped back.

    Separate statements are compared by line, since Python moves `except` blocks to the code's end.
    """
    first, second = earlier.statement, site.statement
    if first and second and (first.end_lineno or 0) < second.lineno:
        return False
    if first and second and (second.end_lineno or 0) < first.lineno:
        return True
    return reached <= left


def is_plain_step(earlier: Site, site: Site) -> bool:
    """Tell whether two sites lie in the bodies of the same loops, and in no one comprehension."""
    if earlier.loops != site.loops or earlier.is_loop_head or site.is_loop_head:
        return False
    return not _share_comprehension(earlier, site)


def next_passes(
    earlier: Visit, old: LoopValues, site: Site, new: LoopValues, *, is_back: bool
) -> tuple[int, ...]:
    """Count on in the outermost loop that has come round, and start the loops inside it anew."""
    before = earlier.site
    shared = sum(a is b for a, b in zip(site.loops, before.loops, strict=False))
    # A head has begun its pass already, and the variable changes only afterwards.
    settled = min(shared, len(before.loops) - before.is_loop_head)
    changed = next((depth for depth in range(settled) if old[depth] != new[depth]), None)
    passes = earlier.passes[: shared if changed is None else changed + 1]
    if changed is not None or (shared and _has_come_round(before, site, shared, is_back)):
        passes = (*passes[:-1], passes[-1] + 1)
    return passes + (1,) * (len(site.loops) - len(passes))


def _has_come_round(earlier: Site, site: Site, shared: int, is_back: bool) -> bool:
    """Tell whether the innermost of the `shared` loops began a pass between the two sites."""
    reaches_head = site.is_loop_head and len(site.loops) == shared
    if earlier.is_loop_head and len(earlier.loops) == shared:
        return reaches_head and is_back
    return reaches_head or (is_back and not _share_comprehension(earlier, site))


def _share_comprehension(earlier: Site, site: Site) -> bool:
    if site.statement is not earlier.statement:
        return False
    around = _outermost_comprehension(site.document, site.node)
    return around is not None and around is _outermost_comprehension(site.document, earlier.node)


@functools.lru_cache(maxsize=1024)
def _outermost_comprehension(document: Document, node: Located | None) -> ast.AST | None:
    outwards = [node, *document.ancestors(node)] if node else []
    return next((each for each in reversed(outwards) if isinstance(each, _COMPREHENSIONS)), None)


@functools.lru_cache(maxsize=1024)
def _variables(loops: tuple[Loop, ...]) -> tuple[str, ...]:
    return tuple(map(_variable, loops))


def _variable(loop: Loop) -> str:
    """Return a name that the loop assigns and nothing in its body does, or the empty string."""
    if isinstance(loop, ast.While):
        return ""
    stored = set().union(*map(_names_stored, loop.body))
    return next((name for name in _names_stored(loop.target) if name not in stored), "")


def _names_stored(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and is_store(node)]
