"""Follows the user's frames: which site is running, for whom, in which pass of which loop."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType

from inplace_magic.model.events import Trace
from inplace_magic.model.timeline import Detail, Site, Visit
from inplace_magic.source.document import Document, Located, Loop
from inplace_magic.source.expressions import called_name
from inplace_magic.source.registry import SOURCES, is_top_level
from inplace_magic.torch_compat.compiled import without_compiled
from inplace_magic.torch_compat.operators import Operator
from inplace_magic.torch_compat.versions import enters_compiled_code
from inplace_magic.trace.landmarks import SPACING, Landmark, can_be_marked, landmark_on
from inplace_magic.trace.landmarks import FramePosition as FramePosition
from inplace_magic.trace.passes import (
    LoopValues,
    is_loop_head,
    is_plain_step,
    loop_values,
    next_passes,
    went_back,
)

DETAILED_VISITS = 6
DETAILED_OPERATIONS = 32
MANY_SITES = 128


@dataclass(slots=True)
class _Level:
    """A level is one of the user's frames, as it was at the latest operator."""

    frame: int  # its id, since the frame itself would keep its variables alive
    code: CodeType
    instruction: int
    visit: Visit
    loop_values: LoopValues
    called_from: tuple[int, int] | None


class Stack:
    """The stack tells which visit of which site an operator belongs to.

    It hears of no return or jump, and of no call but a hook's. It keeps a level for each of the
    user's frames, and compares those with the live frames at each operator. A frame that has moved
    begins a new visit, and `passes.py` tells which loop has come round.
    Sites are made when they are first met, and only their first few visits get a `Detail`.

    `advance` or `visit` runs for every operator, so their usual paths call as little as they can.
    """

    def __init__(
        self, trace: Trace, root: FrameType | None, describe: Callable[[Site, FrameType], Detail]
    ) -> None:
        self._trace = trace
        self._root = id(root)
        self._describe = describe
        # Keyed by id, because code objects hash slowly and equal code may lie in two cells.
        self._documents: dict[int, Document | None] = {}
        self._installed: set[int] = set()  # the code without a document, as most frames have
        self._read = functools.cache(SOURCES.document)  # once for a file, however many functions
        self._torch_names = functools.cache(SOURCES.torch_names)
        self._codes: list[CodeType] = []  # holding them keeps their ids taken
        self._spans: dict[int, list[tuple[int | None, ...]]] = {}
        self._sites: dict[tuple[int, int, int], Site] = {}
        self._recursive: dict[tuple[Site | None, object, int], Site] = {}
        self._outermost: dict[Site, Site] = {}  # for each caller, the first call in its function
        self._site_count = 0  # a site may have several keys
        self._enclosing: set[int] = set()  # code with a site that always runs, outside any loop
        self._levels: list[_Level] = []
        self._first_operation: Operator | None = None  # of the innermost visit
        nowhere = Site(Document("<unknown>", ""), 0, None, None, (), "", None, 0, 0)
        self.nowhere = Visit(nowhere, None, 0, ())

    def document(self, code: CodeType) -> Document | None:
        """Return the text that `code` comes from, or None if it is not the user's."""
        if id(code) not in self._documents:
            self._codes.append(code)
            found = self._read(code.co_filename)
            may_be_edited = found and SOURCES.cells  # a kernel outlives edits to its files
            self._documents[id(code)] = SOURCES.document_of(code) if may_be_edited else found
            if self._documents[id(code)] is None:
                self._installed.add(id(code))
            if enters_compiled_code(code):
                self._trace.unseen.add("compiled")
        return self._documents[id(code)]

    def user_positions(self, frame: FrameType | None) -> list[FramePosition]:
        """Return the positions of the user's frames at and above `frame`, outermost first."""
        positions = []
        installed, known = self._installed, self._documents
        while frame is not None:
            key = id(frame.f_code)
            if key not in installed and (key in known or self.document(frame.f_code)):
                positions.append((frame, frame.f_lasti))
                if id(frame) == self._root or is_top_level(frame.f_code):
                    break
                if frame.f_trace and (landmark := landmark_on(frame, self)):
                    positions += reversed(landmark.callers)
                    break
            frame = frame.f_back
        positions.reverse()
        return without_compiled(positions) if "compiled" in self._trace.unseen else positions

    def advance(self, frame: FrameType, time: int, operation: Operator) -> Visit | None:
        """Return the visit, if the same frame is still at its site or has moved on in its loop.

        This is a shortcut for `visit`, which reads all the frames. None means that it cannot tell.
        """
        if not self._levels:
            return None
        level = self._levels[-1]
        if level.frame != id(frame) or level.code is not frame.f_code:
            return None
        instruction, earlier = frame.f_lasti, level.visit
        if earlier.caller and level.called_from != _called_from(frame):
            return None  # a new call may have got the old frame's address
        site = earlier.site.successors.get(instruction)
        if site is None or site.count < DETAILED_VISITS:
            goes_on = instruction == level.instruction and operation is not self._first_operation
            is_late = earlier.site.count > DETAILED_VISITS and earlier.detail is None
            return earlier if goes_on and is_late else None
        passes = earlier.passes
        if instruction < level.instruction:
            # A new call would have passed one of the function's sites outside the loop.
            if len(passes) != 1 or (site.caller and id(level.code) not in self._enclosing):
                return None
            passes, level.loop_values = (passes[0] + 1,), loop_values(site.loops, frame)
        elif not site.function and loop_values(site.loops, frame) != level.loop_values:
            return None  # a loop has come round with no operator on the way
        site.count += 1
        level.instruction, self._first_operation = instruction, operation
        visit = level.visit = Visit(site, earlier.caller, time, passes)
        return visit

    def visit(
        self, positions: list[FramePosition], time: int, operation: Operator | None = None
    ) -> Visit:
        """Return the visit that is under way at `positions`, and begin it if it is a new one."""
        if not positions:
            return self.nowhere
        levels = self._levels
        same = still = self._count_still(positions) if len(positions) > SPACING else 0
        for level, (frame, instruction) in zip(levels[same:], positions[same:], strict=False):
            # The code is compared too, since a new frame may lie at the old one's address.
            is_same_frame = level.frame == id(frame) and level.code is frame.f_code
            if not is_same_frame or level.instruction != instruction:
                break
            same += 1
        if same < len(positions) or operation is self._first_operation:
            same = self._count_continuing(positions, still, same, operation)

        previous = levels[same] if same < len(levels) else None
        del levels[same:]
        for depth, (frame, instruction) in enumerate(positions[same:], same):
            if depth and depth % SPACING == 0 and can_be_marked(frame):
                frame.f_trace = Landmark(self, positions[:depth], levels[-1])
            levels.append(self._enter(frame, instruction, previous, time))
            previous, self._first_operation = None, operation
        return levels[-1].visit

    def _count_still(self, positions: list[FramePosition]) -> int:
        """Count the outer levels that cannot have moved, since they lie above a landmark."""
        deepest = min(len(positions) - 1, len(self._levels))
        for depth in range(deepest - deepest % SPACING, 0, -SPACING):
            landmark = landmark_on(positions[depth][0], self)
            if landmark and landmark.level is self._levels[depth - 1]:
                return depth
        return 0

    def _count_continuing(
        self, positions: list[FramePosition], still: int, same: int, operation: Operator | None
    ) -> int:
        """Count the levels whose visit goes on, among the first `same`, which seem not to move.

        A loop with one call in its body comes round without its frame seeming to move. The signs
        are that an inner frame is new or went back, or that the visit's first operator recurs.
        """
        levels = self._levels
        has_moved = same < len(positions)
        if has_moved:
            if same == len(levels):
                return same
            frame, instruction = positions[same]
            if id(frame) == levels[same].frame and instruction >= levels[same].instruction:
                return same
        for depth in range(still, same):
            level = levels[depth]
            loops = level.visit.site.loops
            if loops and loop_values(loops, positions[depth][0]) != level.loop_values:
                return depth
        if not has_moved and _is_whole_expression(operation, levels[same - 1].visit.site):
            return same - 1
        return same

    def note_call(self, frame: FrameType) -> None:
        """Forget a frame that has returned, if this new one has got its address."""
        for level in self._levels:
            if level.frame == id(frame):
                level.frame = 0

    def revisit(self, positions: list[FramePosition], time: int) -> Visit:
        """Act as `visit`, but give every level a detail. The line that raised needs them."""
        visit = self.visit(positions, time)
        for level, (frame, _) in zip(self._levels, positions, strict=False):
            if level.visit.detail is None:
                level.visit.detail = self._describe(level.visit.site, frame)
        return visit

    def site_at(
        self, code: CodeType, instruction: int, caller: Site | None, namespace: int
    ) -> Site:
        """Return the site of an instruction under `caller`, and make it if it is new."""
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
        """Return one caller for each expression and depth of a recursion, whatever the path."""
        above = caller.caller
        while above and (above.function, above.document) != (caller.function, caller.document):
            above = above.caller
        outermost = self._outermost[caller] = self._outermost.get(above, above) if above else caller
        if outermost is caller:
            return caller
        return self._recursive.setdefault((outermost.caller, caller.node, caller.level), caller)

    def _enter(
        self, frame: FrameType, instruction: int, previous: _Level | None, time: int
    ) -> _Level:
        """Begin a visit in `frame`. `previous` is the level that stood at its depth until now."""
        code = frame.f_code
        caller = caller_site = None
        if self._levels:
            caller = self._levels[-1].visit
            caller_site = caller.site
        known = self._sites.get((id(caller_site), id(code), instruction))
        site = known or self.site_at(code, instruction, caller_site, id(frame.f_globals))
        site.count += 1
        if previous and previous.code is code and previous.instruction != instruction:
            _note_successor(previous, site, instruction)

        passes: tuple[int, ...] = ()
        values: LoopValues = ()
        if site.loops:
            passes, values = _count_passes(site, frame, instruction, previous)
        visit = Visit(site, caller, time, passes)
        if site.count <= DETAILED_VISITS:
            self._add_detail(visit, frame)
        return _Level(id(frame), code, instruction, visit, values, _called_from(frame))

    def _add_detail(self, visit: Visit, frame: FrameType) -> None:
        site = visit.site
        if not site.visits or _deserves_more_detail(site, self._site_count):
            visit.detail = self._describe(site, frame)
            site.visits.append(visit)

    def _new_site(
        self, code: CodeType, instruction: int, caller: Site | None, namespace: int
    ) -> Site:
        document = self.document(code)
        assert document is not None
        line, node, statement = self._locate(document, code, instruction)
        in_own_frame = not code.co_name.startswith("<") or is_top_level(code)
        loops = document.loops_around(statement) if statement and in_own_frame else ()
        is_head = in_own_frame and is_loop_head(code, instruction, node, statement)
        if is_head and isinstance(statement, Loop):
            loops += (statement,)
        site = Site(
            document,
            document.typed_line(line),
            node,
            statement,
            loops,
            "" if is_top_level(code) else code.co_qualname,
            caller,
            caller.level + 1 if caller else 0,
            namespace,
            self._torch_names(document),
            is_head,
        )
        if statement and _always_runs(statement, document):
            self._enclosing.add(id(code))
        self._trace.sites.append(site)
        self._site_count += 1
        return site

    def _locate(
        self, document: Document, code: CodeType, instruction: int
    ) -> tuple[int, Located | None, ast.stmt | None]:
        """Return the line, the syntax node and the statement that an instruction comes from."""
        if id(code) not in self._spans:
            self._spans[id(code)] = list(code.co_positions())
        span = self._spans[id(code)][instruction // 2]
        line = span[0] or code.co_firstlineno
        node = document.node_at(*span)
        statement = document.statement_of(node) if node else document.statement_on(line)
        is_iterating = dis.opname[code.co_code[instruction]] in ("GET_ITER", "FOR_ITER")
        if is_iterating and isinstance(statement, ast.For) and node is statement.iter:
            node = statement  # as before Python 3.13, and apart from the expression's own site
        return (statement.lineno if statement else line), node, statement


def _note_successor(previous: _Level, site: Site, instruction: int) -> None:
    """Let `advance` take this step, if the order of the instructions says all about its passes."""
    before, left = previous.visit.site, previous.instruction
    if instruction in before.successors or not is_plain_step(before, site):
        return
    if went_back(before, left, site, instruction) == (instruction < left):
        before.successors[instruction] = site


def _always_runs(statement: ast.stmt, document: Document) -> bool:
    """Tell whether a statement is a simple one that stands directly in a function's body."""
    is_simple = not hasattr(statement, "body")
    return is_simple and isinstance(document.parent(statement), ast.FunctionDef)


def _usual_instruction(code: CodeType, instruction: int) -> int:
    """Return the instruction that is meant. A frame in specialised code may report a neighbour."""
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
    """Tell whether meeting this operator again means that a loop has come round to `site`."""
    if operation is None or operation.is_view or not site.loops:
        return False
    is_arithmetic = isinstance(site.node, ast.BinOp | ast.AugAssign) and operation.is_pointwise
    return is_arithmetic or (bool(operation.written) and called_name(site.node) == operation.name)


def _deserves_more_detail(site: Site, sites: int) -> bool:
    """Tell whether a site that has a detailed visit already should get another.

    A line such as `model(x)` is looked at once, or until it has been seen to save something. So
    is each expression in the modules of a large model, once it has added to a graph.
    """
    details = [visit.detail for visit in site.visits if visit.detail]
    if sites > MANY_SITES and any(map(_is_recording_module, details)):
        return False
    is_light = sum(detail.operations for detail in details) < DETAILED_OPERATIONS
    return is_light or (len(details) < 3 and not any(detail.saves for detail in details))


def _is_recording_module(detail: Detail) -> bool:
    return detail.records and detail.owner is not None


def _count_passes(
    site: Site, frame: FrameType, instruction: int, previous: _Level | None
) -> tuple[tuple[int, ...], LoopValues]:
    """Return the pass that each of the site's loops is in, and the values of their variables."""
    if previous is None or previous.frame != id(frame):
        return (1,) * len(site.loops), loop_values(site.loops, frame)
    earlier, old = previous.visit, previous.loop_values
    is_back = went_back(earlier.site, previous.instruction, site, instruction)
    is_slow_to_read = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_slow_to_read and not is_back and is_plain_step(earlier.site, site):
        return earlier.passes, old
    new = loop_values(site.loops, frame)
    return next_passes(earlier, old, site, new, is_back=is_back), new
