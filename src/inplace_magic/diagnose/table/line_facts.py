"""The views, saves and writes of one line, in the user's names."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property

from inplace_magic.diagnose.names import Names, operation_name
from inplace_magic.diagnose.places import LONGEST_NAME, line_words, listed_code
from inplace_magic.diagnose.views import view_chain, view_name, viewed_node
from inplace_magic.model.events import Detail, Save, Site, TensorInfo, View, Visit, Write
from inplace_magic.report import Bump, Note, Saved, Viewed
from inplace_magic.source import expressions
from inplace_magic.source.document import Located


class LineFacts:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._views: dict[int, list[View]] = {}
        for detail in names.trace.details():
            for view in detail.views:
                self._views.setdefault(view.source.memory, []).append(view)
        for views in self._views.values():
            views.sort(key=lambda view: view.time)

    @cached_property
    def _held(self) -> set[tuple[str, int]]:
        """Each name that was seen to lead to a viewed memory."""
        trace, viewed = self._names.trace, self._views
        held = {(n.code, t.memory) for n, t in trace.scope.tensors if t.memory in viewed}
        values = (pair for detail in trace.details() for pair in detail.values.items())
        return held | {(ast.unparse(node), t.memory) for node, t in values if t.memory in viewed}

    def views(self, visits: list[Visit]) -> list[Viewed]:
        viewing = {visit.site.node for visit, detail in _details(visits) if _ends_in_view(detail)}
        found = (
            view
            for visit, detail in _details(visits)
            if not _is_part_of_more(visit.site, detail, viewing)
            for view in self._made(visit, detail)
        )
        return list(dict.fromkeys(found))

    def saves(self, visits: list[Visit]) -> list[Saved]:
        saves = (save for _, detail in _details(visits) for save in detail.saves)
        return [self._saved(save) for save in saves if save.keeper != "checkpoint"]

    def writes(self, visits: list[Visit]) -> list[Write]:
        """Without those by which PyTorch fills a tensor that it is still making."""
        found = [
            write
            for _, detail in _details(visits)
            for write in detail.writes
            if write.memory not in detail.born or write.hit or self._is_wanted(write)
        ]
        return sorted(found, key=lambda write: write.time)

    def bumps(self, writes: list[Write]) -> list[Bump]:
        by_memory: dict[int, list[Write]] = {}
        for write in writes:
            by_memory.setdefault(write.memory, []).append(write)
        return [self._bump(group) for group in by_memory.values()]

    def overwritten_holders(self, writes: list[Write], home: str) -> list[Note]:
        """A hook may keep an activation that the rest of the same call then writes to."""
        notes = []
        for write in writes:
            detail = write.visit.detail
            if not (write.library and detail and write.memory in detail.born):
                continue
            views = self._views.get(write.memory, [])
            keepers = [v.visit for v in views if v.time < write.time and v.visit is not write.visit]
            holders = (
                [name.path for name, _ in write.scope.aliases(write.memory)] if write.scope else []
            )
            name = self._names.of_memory(write.memory, self._names.trace.scope)
            if holders:
                words = f"overwrites what {listed_code(holders)} held"
            elif keepers and name:
                words = f"overwrites `{name}` after {line_words(keepers[0].site, home)} took it"
            else:
                continue
            notes.append(Note("write", f"{words}: keep a `.clone()` to have the earlier values"))
        return list(dict.fromkeys(notes))

    def _made(self, visit: Visit, detail: Detail) -> Iterator[Viewed]:
        """The views that an expression gave the user, not those that it made on its way."""
        site, node = visit.site, visit.site.node
        views = {v.source.memory: v for v in detail.views if v.source.memory not in detail.born}
        if node is None or not views or detail.writes:
            return
        result = views.get(detail.result.memory) if detail.result else None
        if result and not _evaluates_to_view(node, result):
            result = None
        targets = _bound_names(site)
        for target in targets:
            code = site.document.brief(target)
            held = (view for memory, view in views.items() if (code, memory) in self._held)
            # A loop's variables may come from `enumerate` or `zip`, so they need to be seen.
            is_whole = not isinstance(site.statement, ast.For) or node is site.statement
            if view := next(held, result if is_whole else None):
                yield Viewed(code, self._owner(visit, detail, view))
        if result and not targets and (owner := self._owner(visit, detail, result)):
            yield Viewed(site.document.brief(node), owner)

    def _owner(self, visit: Visit, detail: Detail, view: View) -> str | None:
        """The oldest tensor in that memory which had a name when the line ran."""
        source = view.source
        named: list[tuple[str, TensorInfo]] = [
            (visit.site.document.brief(node), tensor)
            for node, tensor in detail.values.items()
            if tensor.memory == source.memory
        ]
        named += detail.holders.get(source.memory, [])
        chain = view_chain(self._views[source.memory], source.identity, source.layout, view.time)
        line = [*(earlier.source for earlier in reversed(chain)), source]
        ages = [line[0].base, *(tensor.identity for tensor in line)]
        ranked = sorted(named, key=lambda it: [*ages, it[1].identity].index(it[1].identity))
        return ranked[0][0] if ranked else None

    def _saved(self, save: Save) -> Saved:
        names, site, detail = self._names, save.visit.site, save.visit.detail
        is_result = names.is_result(save)
        name = names.of_save(save, names.trace.scope)
        is_whole_line = is_result and site.node and name == site.document.brief(site.node)
        if is_whole_line or (name and len(name) > LONGEST_NAME and "(" in name):
            name = None
        module = (save.library and save.library.module) or (detail and detail.owner)
        return Saved(
            operation_name(save.node),
            name,
            save.version,
            is_result,
            is_internal=not (is_result or names.saved_operands(save)),
            module=(module.path or module.kind) if module else None,
        )

    def _is_wanted(self, write: Write) -> bool:
        """Of a write to a tensor that the same line made."""
        library = write.library
        if library is None or library.module is None:
            return False
        return library.module.in_place or not library.module.kind.startswith("nn.")

    def _bump(self, writes: list[Write]) -> Bump:
        first, last = writes[0], writes[-1]
        name = self._names.of_write(first, first.scope or self._names.trace.scope)
        scope = self._names.trace.scope if first.route == "numpy" else first.scope
        aliases = scope.aliases(first.memory) if scope else []
        before: int | None = first.version if first.version >= 0 else None
        after = last.version + last.bumps if last.route in ("counted", "alias") else before
        if name and name.endswith(".data"):  # which is a new tensor with a counter of its own
            name = name.removesuffix(".data")
            same = (tensor for known, tensor in aliases if name in (known.path, known.code))
            tensor = next(same, aliases[0][1] if aliases else None)
            before = after = tensor.version if tensor and tensor.version >= 0 else None
        others = dict.fromkeys(n.path for n, _ in aliases if name not in (n.path, n.code))
        return Bump(name, before, None if before is None else after, tuple(others))


def _details(visits: list[Visit]) -> Iterator[tuple[Visit, Detail]]:
    return ((visit, visit.detail) for visit in visits if visit.detail)


def _ends_in_view(detail: Detail) -> bool:
    result = detail.result
    return bool(detail.views and result and result.memory not in detail.born and not detail.writes)


def _is_part_of_more(site: Site, detail: Detail, viewing: set[Located | None]) -> bool:
    """`x[0]` in `x[0].T`, where the view to list is the whole, or in `x[0][1] = 2`."""
    node: ast.AST | None = site.node
    is_detached = bool(detail.views) and detail.views[-1].operation == "detach"
    while node is not None:
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            return True
        parent = site.document.parent(node)
        is_called = isinstance(parent, ast.Call) and parent.func is node
        if not (is_called or expressions.receiver(parent) is node):
            break
        if parent in viewing or is_detached:
            return True
        node = parent
    return False


def _bound_names(site: Site) -> list[ast.expr]:
    target = view_name(site)
    names = _flattened(target)
    return [n for n in names if isinstance(n, ast.Name | ast.Attribute) and _is_variable(n)]


def _flattened(target: ast.expr | None) -> list[ast.expr | None]:
    if isinstance(target, ast.Tuple):
        return [name for part in target.elts for name in _flattened(part)]
    return [target]


def _is_variable(node: ast.Name | ast.Attribute) -> bool:
    return isinstance(node, ast.Name) or node.attr != "data"


def _evaluates_to_view(node: Located, view: View) -> bool:
    """`print(x)`, `x.tolist()` and a plot make views on their way, but return none."""
    if isinstance(node, ast.For | ast.Tuple):
        return view.operation == "unbind"
    if view.operation in ("detach", "resolve_conj", "resolve_neg"):
        is_data = isinstance(node, ast.Attribute) and node.attr == "data"
        return is_data or expressions.called_name(node) in ("detach", "numpy")
    if view.library is None:
        return viewed_node(node, view.visit.site.torch_names) is not None
    return view.library.is_torch and "__" not in view.library.call
