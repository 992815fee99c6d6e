"""Findings about writes that break one of PyTorch's restrictions.

Most restrictions bring their own sentences, and `restriction_finding` fills them in. The common
ones depend on what was written, such as a leaf or a view, and `target_finding` words those.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable

from inplace_magic.diagnose.findings.layers import in_place_layer_marks
from inplace_magic.diagnose.findings.wrappers import WRAPPERS_VIEWS, wrapper_notes
from inplace_magic.diagnose.names import Names, layer_phrase, library_phrase
from inplace_magic.diagnose.places import (
    caller_marks,
    iteration_words,
    line_of,
    line_words,
    mark,
    mark_in,
    operation_places,
    places,
)
from inplace_magic.diagnose.targets import (
    expansion,
    overlaps_source,
    restricting_view,
    target_chain,
)
from inplace_magic.diagnose.views import view_marks
from inplace_magic.model.events import BadWrite
from inplace_magic.model.timeline import Site, TensorInfo, View
from inplace_magic.model.torch_errors import SAVES
from inplace_magic.report import Finding, Mark
from inplace_magic.source import expressions
from inplace_magic.source.document import Document
from inplace_magic.words import quoted

_WHAT_A_VIEW_IS = "A view shares the memory of another tensor, so a write to it changes both."


def restriction_finding(bad_write: BadWrite, names: Names, home: str) -> Finding:
    """Word the finding with the restriction's own sentences."""
    restriction, site = bad_write.restriction, bad_write.visit.site
    is_silent = not restriction.phrases
    writer = line_words(site, home) if site.line else "code that the check did not see"
    message = f"{writer} {restriction.deed.format(name=_typed_name(bad_write, names))}"
    if is_silent:
        message = f"wrong gradient: {message}"
    finding = Finding(restriction.kind, "error", message)
    finding.notes = [restriction.cause, restriction.advice]
    if site.line:
        finding.writes = operation_places([(site, bad_write.library)])
        finding.marks = [_write_mark(bad_write), *caller_marks(bad_write.visit)]
        finding.marks += in_place_layer_marks(bad_write.library, names.trace)
    if origin := bad_write.origin:
        finding.marks.append(mark(origin.site, "cause", restriction.origin))
        if restriction.origin == SAVES:
            finding.saves = places([origin.site])
    if bad_write.noticed and line_of(bad_write.noticed.site) != line_of(site):
        label = "computes the wrong gradient" if is_silent else "raises the error"
        _mark_where_noticed(finding, bad_write.noticed.site, label)
    return _without_unseen_marks(finding)


def _typed_name(bad_write: BadWrite, names: Names) -> str:
    """Name the target as the line spells it, or else by a variable in its memory."""
    site = bad_write.visit.site
    if node := site.write_target:
        is_data = getattr(node, "attr", None) == "data"
        whole = expressions.receiver(node) if is_data or node is site.node else None
        return f"`{site.document.brief(whole or node)}`"
    if bad_write.memory and (name := names.of_memory(bad_write.memory, bad_write.scope)):
        return f"`{name}`"
    inside = library_phrase(bad_write.library)
    return f"a tensor inside {inside}" if inside else "a tensor"


def _write_mark(bad_write: BadWrite) -> Mark:
    visit = bad_write.visit
    node = visit.site.write_target
    if node:
        label = "written in place"
    elif bad_write.library:
        label = f"here, inside {library_phrase(bad_write.library)}"
    else:
        label = "here"
    return mark(visit.site, "write", label + iteration_words(visit, None), node)


def _mark_where_noticed(finding: Finding, site: Site, label: str) -> None:
    """Add the mark, in place of any that says only that the same line calls a function."""
    noticed = mark(site, "backward", label)
    replaced = ("call", noticed.file, noticed.line)
    kept = [each for each in finding.marks if (each.role, each.file, each.line) != replaced]
    finding.marks = [*kept, noticed]


def _without_unseen_marks(finding: Finding) -> Finding:
    finding.marks = [each for each in finding.marks if each.line]
    return finding


def target_finding(
    bad_write: BadWrite, names: Names, home: str, documents: Iterable[Document]
) -> Finding:
    """Word the finding from what is known about the tensor that was written."""
    write = bad_write.earlier_write or bad_write
    site, library = write.visit.site, write.library
    node = site.write_target
    label = "written in place"
    if library and not node:
        label = f"{library_phrase(library)} writes in place"
    finding = Finding(bad_write.kind, "error", "", operation_places([(site, library)]))
    finding.marks = [mark(site, "write", label + iteration_words(write.visit, None), node)]
    finding.marks += caller_marks(write.visit)
    finding.marks += in_place_layer_marks(library, names.trace)

    writer = line_words(site, home) if site.line else "installed code"
    name = quoted(_target_name(bad_write, node, names))
    match bad_write.kind:
        case "leaf-write":
            _explain_leaf(finding, bad_write, writer, name)
        case "view-write":
            _explain_view(finding, bad_write, writer, name, home)
        case "overlap-write":
            _explain_overlap(finding, bad_write, writer, name, documents)
        case "out-argument":
            finding.message = f"{writer} uses `out=` while a tensor in the call requires grad"
            finding.notes = ["PyTorch cannot compute a gradient through `out=`, so it refuses."]
        case _:
            _explain_inference(finding, bad_write, writer, name)
    finding.notes += wrapper_notes([library])
    return _without_unseen_marks(finding)


def _target_name(bad_write: BadWrite, node: ast.expr | None, names: Names) -> str | None:
    """Name the target by a part of the line, by its own variable, or by one in its memory."""
    target = bad_write.target
    if target is None:
        return None
    if typed := _typed_target(bad_write, target, node):
        return bad_write.visit.site.document.brief(typed)
    if not target.is_parameter:
        for name, tensor in bad_write.scope.aliases(target.memory):
            if tensor.identity == target.identity:
                return name.path
    return names.of_memory(target.memory, bad_write.scope)


def _typed_target(
    bad_write: BadWrite, target: TensorInfo, node: ast.expr | None
) -> ast.expr | None:
    visit = bad_write.visit
    values = visit.detail.values if visit.detail else {}
    parts = expressions.chain(node) if node else expressions.operands(visit.site.node)
    for part in parts:
        if part in values and values[part].memory == target.memory:
            return part
    return None


def _explain_leaf(finding: Finding, bad_write: BadWrite, writer: str, name: str) -> None:
    target, origin = bad_write.target, bad_write.origin
    is_view = target is not None and bad_write.is_leaf and not target.is_plain_leaf
    what = "a view of a leaf" if is_view else "a leaf"
    finding.message = f"{writer} writes in place to {name}, {what} that requires grad"
    finding.notes = [
        "A leaf is a tensor that collects a gradient in `.grad`: a parameter, or one marked "
        "`requires_grad`. PyTorch lets you change it only inside `torch.no_grad()`."
    ]
    if is_view:
        finding.notes.append(_WHAT_A_VIEW_IS)
    finding.marks += view_marks(target_chain(bad_write))
    if bad_write.made_leaf:
        visit, hook = bad_write.made_leaf
        is_here = hook is None or visit.site.function.rpartition(".")[2] == hook
        maker = "`requires_grad_` here" if is_here else f"the hook `{hook}`, run inside this call,"
        finding.marks.append(mark(visit.site, "cause", f"{maker} makes it a leaf"))
    elif origin and expressions.keyword(origin.site.node, "requires_grad"):
        finding.marks.append(mark(origin.site, "cause", "made as a leaf"))


def _explain_view(finding: Finding, bad_write: BadWrite, writer: str, name: str, home: str) -> None:
    origin, *finding.notes = _sort_of_view(bad_write.message)
    if "its base or another view" in bad_write.message:
        # PyTorch let the write pass, and raised when the view was next used.
        user = bad_write.visit.site
        use = f"uses {name} after"
        if bad_write.earlier_write:
            finding.message = f"{writer} writes to the memory of {name}, which {origin}"
        else:
            finding.message = f"{line_words(user, home)} {use} a write that was not seen"
            finding.writes, finding.marks = [], []
        finding.marks.append(mark(user, "backward", f"{use} the write"))
    else:
        finding.message = f"{writer} writes in place to {name}, which {origin}"
    if view := restricting_view(bad_write):
        finding.marks.append(_view_maker_mark(view))


def _sort_of_view(error: str) -> tuple[str, ...]:
    """Read from PyTorch's error where the view came from, and say why that forbids a write."""
    for function, words in WRAPPERS_VIEWS.items():
        if function in error:
            return words
    if "BackwardHookFunction" in error:
        return (
            "came from a module with a full backward hook",
            "The hook waits for the gradient of this very tensor, and a write would bypass it.",
        )
    if "custom Function" in error:
        return (
            "a custom Function returned without copying it",
            "After a write, the Function's own `backward` would be skipped, so PyTorch refuses.",
        )
    if "multiple views" in error:
        return (
            "is one of several views made at once",
            "`chunk`, `split`, `unbind` and a loop over a tensor give views: parts that share its "
            "memory. PyTorch computes their gradients together, so none may be changed in place.",
        )
    mode = "inference_mode" if "inference mode" in error else "no_grad"
    return (
        f"is a view made under `{mode}`",
        _WHAT_A_VIEW_IS,
        "This one was made while gradients were off, so PyTorch could not follow the change.",
    )


def _view_maker_mark(view: View) -> Mark:
    site, layer = view.visit.site, layer_phrase(view.library)
    node = site.node.iter if isinstance(site.node, ast.For) else None
    return mark(site, "cause", f"{layer} returns the view" if layer else "makes the view", node)


def _explain_overlap(
    finding: Finding, bad_write: BadWrite, writer: str, name: str, documents: Iterable[Document]
) -> None:
    if overlaps_source(bad_write):
        finding.message = f"{writer} writes to {name} from a part of the same memory"
        finding.notes = ["Source and target overlap, so values would be overwritten before use."]
        return
    finding.message = f"{writer} writes to {name}, whose elements share memory with each other"
    repetition = "Its elements were repeated"
    if found := expansion(bad_write, documents):
        document, node = found
        if maker := expressions.called_name(node):
            repetition = f"`{maker}` repeats elements"
        line = document.typed_line(node.lineno)
        label = "the repeats made here are all the same memory"
        finding.marks.append(mark_in(document, node, line, "cause", label))
    finding.notes = [f"{repetition} without copying, so they cannot get different values."]


def _explain_inference(finding: Finding, bad_write: BadWrite, writer: str, name: str) -> None:
    finding.message = f"{writer} writes to {name}, which was made under `inference_mode`"
    finding.notes = ["Outside `inference_mode`, such a tensor can only be read."]
    if bad_write.origin and bad_write.origin.site.line:
        finding.marks.append(mark(bad_write.origin.site, "cause", "made under `inference_mode`"))
