"""Switches `inplace=True` off on a module: where it is built, or on the live object."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from inplace_magic.events import Library, ModuleInfo, Scope, Trace, Visit
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import calls_of
from inplace_magic.rewrite.edits import Candidate, Edit
from inplace_magic.rewrite.liveness import is_needed
from inplace_magic.source import expressions
from inplace_magic.source.document import Document


def switch_off(
    writers: list[tuple[Visit, Library | None]],
    scope: Scope,
    trace: Trace,
    documents: Iterable[Document],
) -> Iterator[Candidate]:
    modules = [library.module if library else None for _, library in writers]
    if not modules or not all(module and module.in_place for module in modules):
        return
    kinds = {module.kind for module in modules if module}
    if any(expressions.is_discarded(v.site.statement, v.site.node) for v, _ in writers):
        return
    is_sure = not _is_relied_on(trace, kinds)
    summary = f"switch `inplace` off on `{'`, `'.join(sorted(kinds))}`"

    documents = list(documents)
    built = [_constructors(kind, documents) for kind in kinds]
    if all(built):
        found = [edit for group in built for edit in group]
        yield Candidate(tuple(found), f"{summary} where the model is built", is_sure=is_sure)

    outermost = list(writers[0][0].chain())[-1].site
    ranked = sorted(scope.module_names, key=lambda named: named[0].rank, reverse=True)
    paths = {module: name.code for name, module in ranked if name.visible_from(outermost)}
    everywhere = [module for module in paths if module.in_place and module.kind in kinds]
    if outermost.statement is None or not all(module in paths for module in modules):
        return
    statement = outermost.loops[0] if outermost.loops else outermost.statement
    if all(module in modules for module in everywhere):
        lines = [f"{paths[module]}.inplace = False" for module in dict.fromkeys(everywhere)]
    else:  # the others of its kind would fail next
        lines = _loop_over_modules(modules[0], paths, outermost.document)
    roots = {
        line.removeprefix("for module in ").partition(".")[0].partition("[")[0] for line in lines
    }
    if roots & expressions.names_bound(statement):
        return
    document = outermost.document
    edits.line_range(document, statement)  # raises if the statement shares its line
    line_break = document.newline + edits.indentation(document, statement)
    edit = edits.insert_before(document, statement, line_break.join(lines))
    yield Candidate((edit,), summary, is_sure=is_sure)


def _loop_over_modules(
    module: ModuleInfo | None, paths: dict[ModuleInfo, str], document: Document
) -> list[str]:
    assert module is not None
    path = paths[module]
    root = min(
        (other for other in paths.values() if re.match(rf"{re.escape(other)}([.[]|$)", path)),
        key=len,
    )
    step = edits.indent_step(document)
    return [
        f"for module in {root}.modules():",
        f'{step}if type(module).__name__ == "{module.kind.removeprefix("nn.")}":',
        f"{step * 2}module.inplace = False",
    ]


def _is_relied_on(trace: Trace, kinds: set[str]) -> bool:
    """Whether some code was seen to read a module's input after the module had changed it."""
    for write in (write for detail in trace.details() for write in detail.writes):
        module = write.library.module if write.library else None
        if module and module.in_place and module.kind in kinds and write.scope and is_needed(write):
            return True
    return False


def _constructors(kind: str, documents: list[Document]) -> list[Edit]:
    """Only when a single source builds such modules, or we could be editing another model."""
    found = []
    for document in documents:
        for call in calls_of(document.tree.body, kind.rpartition(".")[2]):
            flag = expressions.keyword(call, "inplace")
            if flag and expressions.is_true(flag):
                found.append(edits.remove_argument(document, call, flag))
            elif call.args and getattr(call.args[-1], "value", None) is True:
                found.append(edits.replace(document, call.args[-1], "False"))
            elif flag:
                return []
    return found if len({edit.document for edit in found}) == 1 else []
