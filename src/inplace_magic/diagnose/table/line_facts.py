"""Lists the views, saves and writes of one line, in the user's names."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property

from inplace_magic.diagnose.grouping import grouped
from inplace_magic.diagnose.names import Names, operation_name
from inplace_magic.diagnose.operations import is_input, is_output, spelling
from inplace_magic.diagnose.places import LONGEST_NAME, line_words
from inplace_magic.diagnose.views import view_chain, view_name, viewed_node
from inplace_magic.model.timeline import (
    Detail,
    Library,
    Name,
    Save,
    Site,
    TensorInfo,
    View,
    Visit,
    Write,
)
from inplace_magic.report import Bump, Note, Saved, Viewed
from inplace_magic.source import expressions
from inplace_magic.source.document import Located
from inplace_magic.source.names import is_store
from inplace_magic.words import listed_code


class LineFacts:
    """LineFacts fills the three columns of a row from the visits that stand for its line.

    A trace holds far more than a reader wants: every view that PyTorch made on its way, and every
    write by which it filled a new tensor. This class keeps what the user could see or name.
    """

    def __init__(self, names: Names) -> None:
        self._names = names
        self._trace = names.trace
        views = (view for detail in self._trace.details() for view in detail.views)
        in_order = sorted(views, key=lambda view: view.time)
        self._views = grouped(in_order, key=lambda view: view.source.memory)

    @cached_property
    def _held(self) -> set[tuple[str, int]]:
        """Each name that was seen to lead to a viewed memory, with that memory."""
        variables = self._trace.scope.tensors
        held = {
            (name.code, tensor.memory) for name, tensor in variables if tensor.memory in self._views
        }
        for detail in self._trace.details():
            for node, tensor in detail.values.items():
                if tensor.memory in self._views:
                    held.add((ast.unparse(node), tensor.memory))
        return held

    def views(self, visits: list[Visit]) -> list[Viewed]:
        viewing = {visit.site.node for visit, detail in _details(visits) if _ends_in_view(detail)}
        found = (
            view
            for visit, detail in _details(visits)
            if not _is_part_of_more(visit.site, detail, viewing)
            for view in self._views_made(visit, detail)
        )
        return list(dict.fromkeys(found))

    def saves(self, visits: list[Visit]) -> list[Saved]:
        saves = (save for _, detail in _details(visits) for save in detail.saves)
        return [self._saved(save) for save in saves if save.keeper != "checkpoint"]

    def writes(self, visits: list[Visit]) -> list[Write]:
        """Return the writes, except those by which PyTorch fills a tensor that it is making."""
        found = [
            write
            for _, detail in _details(visits)
            for write in detail.writes
            if write.memory not in detail.born or _hits_a_save(write) or _is_deliberate(write)
        ]
        return sorted(found, key=lambda write: write.time)

    def bumps(self, writes: list[Write]) -> list[Bump]:
        by_memory = grouped(writes, key=lambda write: write.memory)
        return [self._bump(group) for group in by_memory.values()]

    def overwritten_holders(self, writes: list[Write], home: str) -> list[Note]:
        """Warn where a hook kept an activation that the rest of the same call then wrote to."""
        notes = []
        for write in writes:
            detail = write.visit.detail
            is_activation = write.library and detail and write.memory in detail.born
            if is_activation and (words := self._holder_words(write, home)):
                advice = "keep a `.clone()` to have the earlier values"
                notes.append(Note("write", f"{words}: {advice}"))
        return list(dict.fromkeys(notes))

    def _holder_words(self, write: Write, home: str) -> str | None:
        if write.scope and (holders := write.scope.aliases(write.memory)):
            return f"overwrites what {listed_code(name.path for name, _ in holders)} held"
        name = self._names.of_memory(write.memory, self._trace.scope)
        for view in self._views.get(write.memory, []):
            if name and view.time < write.time and view.visit is not write.visit:
                return f"overwrites `{name}` after {line_words(view.visit.site, home)} took it"
        return None

    def _views_made(self, visit: Visit, detail: Detail) -> Iterator[Viewed]:
        """Yield the views that an expression gave the user, not those that it made on its way."""
        site, node = visit.site, visit.site.node
        views = _views_of_older_memory(detail)
        if node is None or not views or detail.writes:
            return
        result = _returned_view(node, detail, views)
        if targets := list(_variables_in(view_name(site))):
            for code in map(site.document.brief, targets):
                if view := self._view_bound_to(code, site, views, result):
                    yield Viewed(code, self._owner(visit, detail, view))
        elif result and (owner := self._owner(visit, detail, result)):
            yield Viewed(site.document.brief(node), owner)

    def _view_bound_to(
        self, code: str, site: Site, views: dict[int, View], result: View | None
    ) -> View | None:
        for memory, view in views.items():
            if (code, memory) in self._held:
                return view
        # A loop's variables may come from `enumerate` or `zip`, so they need to have been seen.
        is_in_loop_header = isinstance(site.statement, ast.For) and site.node is not site.statement
        return None if is_in_loop_header else result

    def _owner(self, visit: Visit, detail: Detail, view: View) -> str | None:
        """Return the oldest tensor in the view's memory that had a name when the line ran."""
        source = view.source
        named: list[tuple[str, TensorInfo]] = [
            (visit.site.document.brief(node), tensor)
            for node, tensor in detail.values.items()
            if tensor.memory == source.memory
        ]
        named += detail.holders.get(source.memory, [])
        chain = view_chain(self._views[source.memory], source.identity, source.layout, view.time)
        ancestors = [*(earlier.source for earlier in reversed(chain)), source]
        oldest_first = [ancestors[0].base, *(tensor.identity for tensor in ancestors)]
        for identity in oldest_first:
            for name, tensor in named:
                if tensor.identity == identity:
                    return name
        return named[0][0] if named else None

    def _saved(self, save: Save) -> Saved:
        is_result = self._names.is_result(save)
        name = self._short_name(save, is_result)
        return Saved(
            operation_name(save.node),
            name,
            save.version,
            saver=_doer(save.visit.site, save.library) or operation_name(save.node),
            words=self._words_for(save, name, is_result),
            is_internal=not (is_result or self._names.saved_operands(save)),
            module=_module_name(save),
        )

    def _words_for(self, save: Save, name: str | None, is_result: bool) -> str | None:
        if name:
            return f"its output `{name}`" if is_result else f"`{name}`"
        if is_output(save, self._names):
            return "its output"
        if _is_copy_of_target(save):
            return "a copy of its input"
        if is_input(save, self._names) or self._names.saved_operands(save):
            return "its input"
        return "its index" if save.slot in ("index", "indices") else None

    def _short_name(self, save: Save, is_result: bool) -> str | None:
        """Return the saved tensor's name, unless it repeats the whole expression or a long call."""
        site = save.visit.site
        name = self._names.of_save(save, self._trace.scope)
        if is_result and site.node and name == site.document.brief(site.node):
            return None
        is_long_call = name and len(name) > LONGEST_NAME and "(" in name
        return None if is_long_call else name

    def _bump(self, writes: list[Write]) -> Bump:
        """Sum up one line's writes to one memory."""
        first = writes[0]
        name = self._names.of_write(first, first.scope or self._trace.scope)
        scope = self._trace.scope if first.route == "numpy" else first.scope
        aliases = scope.aliases(first.memory) if scope else []
        if name and name.endswith(".data"):  # which is a new tensor with a counter of its own
            name = name.removesuffix(".data")
            before = after = _version_of(name, aliases)
        else:
            before, after = _versions_around(writes)
        others = (alias.path for alias, _ in aliases if name not in (alias.path, alias.code))
        writer = _doer(first.visit.site, first.library) if first.library else None
        return Bump(name, before, after, tuple(dict.fromkeys(others)), writer or "")


def _versions_around(writes: list[Write]) -> tuple[int | None, int | None]:
    first, last = writes[0], writes[-1]
    if first.version < 0:
        return None, None
    if last.route in ("counted", "alias"):
        return first.version, last.version + last.bumps
    return first.version, first.version


def _version_of(name: str, aliases: list[tuple[Name, TensorInfo]]) -> int | None:
    """Return the version of the alias with this name, or else of the first one."""
    if not aliases:
        return None
    same = (tensor for alias, tensor in aliases if name in (alias.path, alias.code))
    version = next(same, aliases[0][1]).version
    return version if version >= 0 else None


def _is_copy_of_target(save: Save) -> bool:
    """An in-place operation such as `mul_` saves a copy of what it is about to overwrite."""
    detail = save.visit.detail
    if detail is None or save.slot not in ("self", "original_self"):
        return False
    return save.memory in detail.born and bool(detail.writes) and detail.direct


def _doer(site: Site, library: Library | None) -> str | None:
    """Return the layer that ran at a site, or else the user's operator or function."""
    layer = library.module if library else None
    return (layer.path or layer.kind) if layer else spelling(site)


def _module_name(save: Save) -> str | None:
    detail = save.visit.detail
    module = (save.library and save.library.module) or (detail and detail.owner)
    return (module.path or module.kind) if module else None


def _hits_a_save(write: Write) -> bool:
    """A recurrent layer saves one part of its gates and writes another, which is no news."""
    return write.hit is not None and not (write.route == "alias" and write.hit is write.visit.site)


def _is_deliberate(write: Write) -> bool:
    """Return whether the writer is a layer with `inplace=True`, or one from outside `torch.nn`."""
    layer = write.library.module if write.library else None
    return layer is not None and (layer.in_place or not layer.kind.startswith("nn."))


def _details(visits: list[Visit]) -> Iterator[tuple[Visit, Detail]]:
    return ((visit, visit.detail) for visit in visits if visit.detail)


def _ends_in_view(detail: Detail) -> bool:
    result = detail.result
    return bool(detail.views and result and result.memory not in detail.born and not detail.writes)


def _is_part_of_more(site: Site, detail: Detail, viewing: set[Located | None]) -> bool:
    """Return whether the site only leads to another, like `x[0]` in `x[0].T` or `x[0][1] = 2`."""
    node: ast.AST | None = site.node
    is_detached = bool(detail.views) and detail.views[-1].operation == "detach"
    while node is not None:
        if isinstance(node, ast.Subscript | ast.Attribute) and is_store(node):
            return True
        parent = site.document.parent(node)
        is_called = isinstance(parent, ast.Call) and parent.func is node
        if not (is_called or expressions.receiver(parent) is node):
            break
        if parent in viewing or is_detached:
            return True
        node = parent
    return False


def _variables_in(target: ast.expr | None) -> Iterator[ast.expr]:
    match target:
        case ast.Tuple(parts):
            for part in parts:
                yield from _variables_in(part)
        case ast.Attribute(attr="data"):
            return  # it names no tensor of its own
        case ast.Name() | ast.Attribute():
            yield target


def _views_of_older_memory(detail: Detail) -> dict[int, View]:
    """Return the last view of each memory that existed before the visit."""
    older = (view for view in detail.views if view.source.memory not in detail.born)
    return {view.source.memory: view for view in older}


def _returned_view(node: Located, detail: Detail, views: dict[int, View]) -> View | None:
    view = views.get(detail.result.memory) if detail.result else None
    return view if view and _evaluates_to_view(node, view) else None


def _evaluates_to_view(node: Located, view: View) -> bool:
    """Return whether `node` gives the view. `print(x)` and `x.tolist()` only use one inside."""
    if isinstance(node, ast.For | ast.Tuple):
        return view.operation == "unbind"
    if view.operation in ("detach", "resolve_conj", "resolve_neg"):
        is_data = isinstance(node, ast.Attribute) and node.attr == "data"
        return is_data or expressions.called_name(node) in ("detach", "numpy")
    if view.library is None:
        return viewed_node(node, view.visit.site.torch_names) is not None
    return view.library.is_torch and "__" not in view.library.call
