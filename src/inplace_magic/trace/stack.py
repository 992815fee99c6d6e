"""Follows the user's frames: which site is running, for whom, in which pass of which loop."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType

from inplace_magic.model.events import Detail, Site, Trace, Visit
from inplace_magic.source.document import Document, Loop
from inplace_magic.source.expressions import called_name, names_bound
from inplace_magic.source.registry import SOURCES, is_top_level
from inplace_magic.source.variables import local_variables
from inplace_magic.torch_compat.operators import Operator
from inplace_magic.torch_compat.versions import enters_compiled_code

DETAILED_VISITS = 6
DETAILED_OPERATIONS = 32
MANY_SITES = 128

FramePosition = tuple[FrameType, int]  # a frame, and the instruction it is at


@dataclass(slots=True)
class _Level:
    frame: int
    code: CodeType
    instruction: int
    visit: Visit
    loop_values: tuple[int, ...]
    called_from: tuple[int, int] | None


class Stack:
    def __init__(
        self, trace: Trace, root: FrameType | None, describe: Callable[[Site, FrameType], Detail]
    ) -> None:
        self._trace = trace
        self._root = id(root)
        self._describe = describe
        # Keyed by id, because code objects hash slowly and equal code may lie in two cells.
        self._documents: dict[int, Document | None] = {}
        self._read = functools.cache(SOURCES.document)  # once for a file, however many functions
        self._torch_names = functools.cache(SOURCES.torch_names)
        self._codes: list[CodeType] = []
        self._positions: dict[int, list[tuple[int | None, ...]]] = {}
        self._sites: dict[tuple[int, int, int], Site] = {}
        self._recursive: dict[tuple[Site | None, object, int], Site] = {}
        self._site_count = 0  # a site may have several keys
        self._enclosing: set[int] = set()  # code with a site that always runs, outside any loop
        self._levels: list[_Level] = []
        self._first_operation: Operator | None = None
        nowhere = Site(Document("<unknown>", ""), 0, None, None, (), "", None, 0, 0)
        self.nowhere = Visit(nowhere, None, 0, ())

    def document(self, code: CodeType) -> Document | None:
        if id(code) not in self._documents:
            self._codes.append(code)
            found = self._read(code.co_filename)
            may_be_edited = found and SOURCES.cells  # a kernel outlives edits to its files
            self._documents[id(code)] = SOURCES.document_of(code) if may_be_edited else found
            if enters_compiled_code(code):
                self._trace.unseen.add("compiled")
        return self._documents[id(code)]

    def user_steps(self, frame: FrameType | None) -> list[FramePosition]:
        """The user's frames at and above `frame`, outermost first."""
        steps = []
        documents, root = self._documents, self._root
        while frame is not None:
            code = frame.f_code
            document = documents.get(id(code), self)
            if document is self:
                document = self.document(code)
            if document is not None:
                steps.append((frame, frame.f_lasti))
                if id(frame) == root or is_top_level(code):
                    break
            frame = frame.f_back
        steps.reverse()
        return steps

    def advance(self, frame: FrameType, time: int, operation: Operator) -> Visit | None:
        """A shortcut for `visit`, when the same frame has only moved on within its loop."""
        if not self._levels:
            return None
        level = self._levels[-1]
        if level.frame != id(frame) or level.code is not frame.f_code:
            return None
        instruction, earlier = frame.f_lasti, level.visit
        site = earlier.site.successors.get(instruction)
        if site is None or site.count < DETAILED_VISITS:
            return None
        if site.caller and level.called_from != _called_from(frame):
            return None
        passes = earlier.passes
        if instruction < level.instruction:
            # A new call would have passed one of the function's sites outside the loop.
            if len(passes) != 1 or (site.caller and id(level.code) not in self._enclosing):
                return None
            passes, level.loop_values = (passes[0] + 1,), _loop_values(site.loops, frame)
        elif not site.function and _loop_values(site.loops, frame) != level.loop_values:
            return None
        site.count += 1
        level.instruction, self._first_operation = instruction, operation
        visit = level.visit = Visit(site, earlier.caller, time, passes)
        return visit

    def visit(
        self, steps: list[FramePosition], time: int, operation: Operator | None = None
    ) -> Visit:
        """The visit that is under way at `steps`, begun now if it is a new one."""
        if not steps:
            return self.nowhere
        levels = self._levels
        same = 0
        for level in levels:
            if same == len(steps):
                break
            frame, instruction = steps[same]
            if level.instruction != instruction or level.frame != id(frame):
                break
            if level.code is not frame.f_code:  # a new frame at the old one's address
                break
            same += 1

        # Back in the same frame, or in a new one: either way a loop may have come round.
        went_back = same < min(len(steps), len(levels)) and (
            steps[same][1] < levels[same].instruction or id(steps[same][0]) != levels[same].frame
        )
        if went_back or (same == len(steps) and operation is self._first_operation):
            # A loop with one call in its body comes round without any frame seeming to move.
            for depth in range(same):
                level = levels[depth]
                loops = level.visit.site.loops
                if loops and _loop_values(loops, steps[depth][0]) != level.loop_values:
                    same = depth
                    break
            else:
                if not went_back and _is_whole_expression(operation, levels[same - 1].visit.site):
                    same -= 1
        if same < len(steps):
            previous = levels[same] if same < len(levels) else None
            del levels[same:]
            for frame, instruction in steps[same:]:
                levels.append(self._enter(frame, instruction, previous, time))
                previous = None
            self._first_operation = operation
        else:
            del levels[same:]
        return levels[-1].visit

    def revisit(self, steps: list[FramePosition], time: int) -> Visit:
        """As `visit`, but with the variables read afresh: for the line that raised."""
        visit = self.visit(steps, time)
        for level, (frame, _) in zip(self._levels, steps, strict=False):
            if level.visit.detail is None:
                level.visit.detail = self._describe(level.visit.site, frame)
        return visit

    def site_at(
        self, code: CodeType, instruction: int, caller: Site | None, namespace: int
    ) -> Site:
        key = (id(caller), id(code), instruction)
        site = self._sites.get(key)
        if site is None:
            usual = _usual_instruction(code, instruction)
            caller = caller and self._folded(caller)
            usual_key = (id(caller), id(code), usual)
            site = self._sites.get(usual_key) or self._new_site(code, usual, caller, namespace)
            self._sites[key] = self._sites[usual_key] = site
        return site

    def _folded(self, caller: Site) -> Site:
        """One caller for each expression and depth of a recursion: a tree has too many paths."""
        outermost, above = caller, caller.caller
        while above is not None:
            if above.function == caller.function and above.document is caller.document:
                outermost = above
            above = above.caller
        if outermost is caller:
            return caller
        return self._recursive.setdefault((outermost.caller, caller.node, caller.level), caller)

    def _enter(
        self, frame: FrameType, instruction: int, previous: _Level | None, time: int
    ) -> _Level:
        caller = self._levels[-1].visit if self._levels else None
        caller_site = caller.site if caller else None
        site = self.site_at(frame.f_code, instruction, caller_site, id(frame.f_globals))
        site.count += 1
        if previous and previous.code is frame.f_code and previous.instruction != instruction:
            before = previous.visit.site
            if before.loops == site.loops and not _repeats_in_place(site, before):
                before.successors[instruction] = site

        passes: tuple[int, ...] = ()
        values: tuple[int, ...] = ()
        if site.loops:
            passes, values = _count_passes(site, frame, instruction, previous)
        visit = Visit(site, caller, time, passes)
        if site.count <= DETAILED_VISITS and _deserves_detail(site, self._site_count):
            visit.detail = self._describe(site, frame)
            site.visits.append(visit)
        return _Level(id(frame), frame.f_code, instruction, visit, values, _called_from(frame))

    def _new_site(
        self, code: CodeType, instruction: int, caller: Site | None, namespace: int
    ) -> Site:
        document = self.document(code)
        assert document is not None
        if id(code) not in self._positions:
            self._positions[id(code)] = list(code.co_positions())
        position = self._positions[id(code)][instruction // 2]
        line = position[0] or code.co_firstlineno
        node = document.node_at(*position)
        statement = document.statement_of(node) if node else document.statement_on(line)
        is_iterating = dis.opname[code.co_code[instruction]] in ("GET_ITER", "FOR_ITER")
        if is_iterating and isinstance(statement, ast.For) and node is statement.iter:
            node = statement  # as before Python 3.13, and apart from the expression's own site
        in_own_frame = not code.co_name.startswith("<") or is_top_level(code)
        site = Site(
            document,
            document.typed_line(statement.lineno if statement else line),
            node,
            statement,
            document.loops_around(statement) if statement and in_own_frame else (),
            "" if is_top_level(code) else code.co_qualname,
            caller,
            caller.level + 1 if caller else 0,
            namespace,
            self._torch_names(document),
        )
        is_simple = statement is not None and not hasattr(statement, "body")
        if statement and is_simple and isinstance(document.parent(statement), ast.FunctionDef):
            self._enclosing.add(id(code))
        self._trace.sites.append(site)
        self._site_count += 1
        return site


def _usual_instruction(code: CodeType, instruction: int) -> int:
    """Once Python has specialised a warm instruction, the frame may seem to be at a neighbour."""
    operations = code.co_code
    while instruction > 0 and dis.opname[operations[instruction]] == "CACHE":
        instruction -= 2
    if dis.opname[operations[instruction]] == "PRECALL":  # which calls builtins itself, in 3.11
        while dis.opname[operations[instruction]] != "CALL":
            instruction += 2
    return instruction


def _called_from(frame: FrameType) -> tuple[int, int] | None:
    caller = frame.f_back
    return None if caller is None else (id(caller), caller.f_lasti)


def _is_whole_expression(operation: Operator | None, site: Site) -> bool:
    """Whether meeting this operator again means that a loop has come round to `site`."""
    if operation is None or operation.is_view or not site.loops:
        return False
    is_arithmetic = isinstance(site.node, ast.BinOp | ast.AugAssign) and operation.is_pointwise
    return is_arithmetic or (bool(operation.written) and called_name(site.node) == operation.name)


def _deserves_detail(site: Site, sites: int) -> bool:
    """A line such as `model(x)` is looked at once, or until it has been seen to save something.

    So is each expression in the modules of a large model, once it has added to a graph.
    """
    if not site.visits:
        return True
    details = [visit.detail for visit in site.visits if visit.detail]
    if sites > MANY_SITES and any(detail.records and detail.owner for detail in details):
        return False
    is_light = sum(detail.operations for detail in details) < DETAILED_OPERATIONS
    return is_light or (len(details) < 3 and not any(detail.saves for detail in details))


def _count_passes(
    site: Site, frame: FrameType, instruction: int, previous: _Level | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    loops = site.loops
    if previous is None or previous.frame != id(frame):
        return (1,) * len(loops), _loop_values(loops, frame)
    earlier = previous.visit
    went_back = instruction <= previous.instruction
    is_cheap = not frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if earlier.site.loops == loops and not went_back and not is_cheap:
        return earlier.passes, previous.loop_values

    values = _loop_values(loops, frame)
    shared = 0
    for ours, theirs in zip(loops, earlier.site.loops, strict=False):
        if ours is not theirs:
            break
        shared += 1
    advanced = next((i for i in range(shared) if values[i] != previous.loop_values[i]), None)
    if advanced is None and went_back and shared and not _repeats_in_place(site, earlier.site):
        advanced = shared - 1
    kept = earlier.passes[:shared]
    if advanced is not None:
        kept = (*kept[:advanced], kept[advanced] + 1)
    return kept + (1,) * (len(loops) - len(kept)), values


@functools.lru_cache(maxsize=1024)
def _repeats_in_place(site: Site, earlier: Site) -> bool:
    """From Python 3.12 a comprehension jumps back within its statement, in the same frame."""
    if site.statement is not earlier.statement or site.node is None:
        return False
    kinds = (ast.ListComp, ast.SetComp, ast.DictComp)
    return any(isinstance(node, kinds) for node in site.document.ancestors(site.node))


def _loop_values(loops: tuple[Loop, ...], frame: FrameType) -> tuple[int, ...]:
    """The identity of each loop's variable; it changes when the loop comes round."""
    variables = local_variables(frame)
    return tuple([id(variables.get(_loop_variable(loop))) for loop in loops])


@functools.lru_cache(maxsize=1024)
def _loop_variable(loop: Loop) -> str:
    """A name that the loop assigns and its body does not, or the empty string."""
    if isinstance(loop, ast.While):
        return ""
    rebound = names_bound(*loop.body)
    names = (node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name))
    return next((name for name in names if name not in rebound), "")
