"""Findings for writes that PyTorch refuses outright."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from inplace_magic.diagnose.findings.origins import expansion
from inplace_magic.diagnose.names import Names, library_phrase
from inplace_magic.diagnose.places import (
    caller_marks,
    iteration_words,
    line_words,
    mark,
    mark_in,
    operation_places,
    quoted,
)
from inplace_magic.diagnose.views import view_chain, view_marks
from inplace_magic.model.events import BadWrite, View
from inplace_magic.report import Finding
from inplace_magic.source import expressions
from inplace_magic.source.document import Document


def target_chain(bad_write: BadWrite) -> list[View]:
    target = bad_write.target
    return (
        view_chain(bad_write.views, target.identity, target.layout, float("inf")) if target else []
    )


def restricting_view(bad_write: BadWrite) -> View | None:
    """The view in the target's ancestry that autograd cannot rebase."""
    return next(
        (
            view
            for view in target_chain(bad_write)
            if view.by_function or is_splitting(view) or not view.grad_enabled
        ),
        None,
    )


def is_splitting(view: View) -> bool:
    return view.operation.startswith(("split", "unbind", "chunk"))


def overlaps_source(bad_write: BadWrite) -> bool:
    return "some elements of the input tensor" in bad_write.message


def refusal_finding(
    bad_write: BadWrite, names: Names, home: str, documents: Iterable[Document]
) -> Finding:
    earlier = bad_write.earlier_write
    visit = earlier.visit if earlier else bad_write.visit
    library = earlier.library if earlier else bad_write.library
    site = visit.site
    node = site.write_target
    name = _target_name(bad_write, node, names)
    finding = Finding(bad_write.kind, "error", "", operation_places([(site, library)]))
    writer = line_words(site, home) if site.line else "installed code"

    label = (
        f"{library_phrase(library)} writes in place" if library and not node else "written in place"
    )
    finding.marks = [mark(site, "write", label + iteration_words(visit, None), node)]
    finding.marks += caller_marks(visit)
    match bad_write.kind:
        case "leaf-write":
            _explain_leaf(finding, bad_write, writer, name)
        case "view-write":
            _explain_view(finding, bad_write, writer, name, home)
        case "overlap-write":
            _explain_overlap(finding, bad_write, writer, name, documents)
        case "out-argument":
            finding.message = f"{writer} uses `out=` while a tensor in the call requires grad"
            finding.notes = ["PyTorch records no gradient for a call with `out=`, so it refuses."]
        case _:
            finding.message = f"{writer} writes to {name}, which was made under `inference_mode`"
            finding.notes = ["Such a tensor has no version counter, so outside it is read-only."]
            if bad_write.origin and bad_write.origin.site.line:
                finding.marks.append(
                    mark(bad_write.origin.site, "cause", "made under `inference_mode`")
                )
    finding.marks = [each for each in finding.marks if each.line]
    return finding


def _target_name(bad_write: BadWrite, node: ast.expr | None, names: Names) -> str:
    values = bad_write.visit.detail.values if bad_write.visit.detail else {}
    nodes = expressions.chain(node) if node else expressions.operands(bad_write.visit.site.node)
    target = bad_write.target
    if target is None:
        return "a tensor"
    typed = next((n for n in nodes if n in values and values[n].memory == target.memory), None)
    if typed:
        return quoted(bad_write.visit.site.document.brief(typed))
    exact = [n for n, t in bad_write.scope.aliases(target.memory) if t.identity == target.identity]
    if exact and not target.is_parameter:
        return quoted(exact[0].path)
    return quoted(names.of_memory(target.memory, bad_write.scope))


def _explain_leaf(finding: Finding, bad_write: BadWrite, writer: str, name: str) -> None:
    is_view = (
        bad_write.target is not None and bad_write.is_leaf and not bad_write.target.is_plain_leaf
    )
    what = "a view of a leaf" if is_view else "a leaf"
    finding.message = f"{writer} writes in place to {name}, {what} that requires grad"
    finding.notes = [
        "A leaf is where gradients end up: a parameter, or a tensor marked `requires_grad`. "
        "Autograd cannot both record a change to it and keep it as a starting point."
    ]
    finding.marks += view_marks(target_chain(bad_write))
    if bad_write.made_leaf:
        visit, hook = bad_write.made_leaf
        is_ours = hook is None or visit.site.function.rpartition(".")[2] == hook
        by = "`requires_grad_` here" if is_ours else f"the hook `{hook}`, run inside this call,"
        finding.marks.append(mark(visit.site, "cause", f"{by} makes it a leaf"))
    elif bad_write.origin and expressions.keyword(bad_write.origin.site.node, "requires_grad"):
        finding.marks.append(mark(bad_write.origin.site, "cause", "made as a leaf"))


def _explain_view(finding: Finding, bad_write: BadWrite, writer: str, name: str, home: str) -> None:
    message, view = bad_write.message, restricting_view(bad_write)
    if "BackwardHookFunction" in message:
        origin = "came from a module with a full backward hook"
        why = "The hook wraps the module's tensors in views, and a write would bypass it."
    elif "custom Function" in message:
        origin = "a custom Function returned as a view"
        why = "Recording the write would replace the Function's own backward, so PyTorch refuses."
    elif "multiple views" in message:
        origin = "is one of several views made at once"
        why = (
            "`chunk`, `split`, `unbind` and iterating over a tensor make views that share one "
            "graph node, and autograd cannot rewrite that node for one of them."
        )
    else:
        mode = "inference_mode" if "inference mode" in message else "no_grad"
        origin = f"is a view made under `{mode}`"
        why = "The view has no link to the graph, so autograd cannot record a write through it."
    finding.message = f"{writer} writes in place to {name}, which {origin}"
    finding.notes = [why]
    if "its base or another view" in message:
        user = bad_write.visit.site
        finding.marks.append(mark(user, "backward", f"uses {name} after the write"))
        finding.message = f"{writer} writes to the memory of {name}, which {origin}"
        if bad_write.earlier_write is None:
            finding.writes, finding.marks = [], finding.marks[-1:]
            finding.message = (
                f"{line_words(user, home)} uses {name} after a write that was not seen"
            )
    if view:
        site = view.visit.site
        maker = library_phrase(view.library) if view.library and view.library.module else None
        node = site.node.iter if isinstance(site.node, ast.For) else None
        label = f"{maker} returns the view" if maker else "makes the view"
        finding.marks.append(mark(site, "cause", label, node))


def _explain_overlap(
    finding: Finding, bad_write: BadWrite, writer: str, name: str, documents: Iterable[Document]
) -> None:
    if overlaps_source(bad_write):
        finding.message = f"{writer} writes to {name} from a part of the same memory"
        finding.notes = ["Source and target overlap, so values would be overwritten before use."]
        return
    finding.message = f"{writer} writes to {name}, whose elements share memory with each other"
    found = expansion(bad_write, documents)
    maker = expressions.called_name(found[1]) if found else None
    cause = f"`{maker}` repeats elements" if maker else "Its elements were repeated"
    finding.notes = [f"{cause} without copying, so they cannot get different values."]
    if found:
        document, node = found
        label = "the repeats made here are all the same memory"
        finding.marks.append(
            mark_in(document, node, document.typed_line(node.lineno), "cause", label)
        )
