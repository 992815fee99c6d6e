"""A layer with `inplace=True` can make a new tensor instead, if nothing else reads its input."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Iterator, Sequence

from torch import nn

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.frames import Frame
from inplace_magic.model.events import BadWrite
from inplace_magic.model.objects import Instance
from inplace_magic.model.timeline import Name, Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, Writing, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.out_of_place.rebinding import (
    holders_of,
    seen_writings,
    was_held_only_by,
)
from inplace_magic.source import expressions
from inplace_magic.source.document import Document
from inplace_magic.source.names import names_bound, names_read, own_nodes
from inplace_magic.words import listed_code

_MOST_LINES = 3  # More layers than this are not switched off one by one.


@rule("switch `inplace=True` off")
def switch_off_inplace(case: Case) -> Iterator[Candidate]:
    """Switch `inplace` off where the layer is built, or else on the layer itself.

    Before:
        net = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.ReLU(inplace=True))
        net(x).sum().backward()

    After:
        net = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.ReLU())
        net(x).sum().backward()
    """
    at_fault = {_layer(case, writing) for writing in seen_writings(case)}
    kinds = {layer.bases[0] for layer in at_fault}
    alike = _in_place_layers(case, kinds)
    standing, at_fault, switched = _layers_to_switch(case, at_fault, alike)
    candidate = functools.partial(
        Candidate,
        standing=standing,
        effect="" if standing is Standing.SAME_VALUES else "Its input keeps its values.",
        when="if nothing relies on the layer changing its input",
        is_last_resort=standing is Standing.CHOICE,
    )
    names = sorted(f"nn.{kind.__name__}" for kind in kinds)
    summary = f"switch `inplace` off on {listed_code(names)}"
    switches_all = set(switched) == set(alike)
    if switches_all and (built := _in_constructors(case, kinds)):
        yield candidate(built, f"{summary} where the model is built")
        if standing is Standing.CHOICE:
            return
    if len(switched) > _MOST_LINES and not switches_all:
        switched = list(at_fault)
    yield candidate([_on_objects(case, switched, at_fault)], summary)


def _layer(case: Case, writing: Writing) -> Instance:
    """Return the in-place layer that made a write."""
    site = writing.visit.site
    module = writing.library.module if writing.library else None
    if module is None or not module.in_place:
        raise Declined(
            "this line was not seen to write through a layer with `inplace=True`", at=site
        )
    if module.name is None or "[…]" in module.name.path:
        raise Declined(f"no name was found for the `{module.kind}` that writes here", at=site)
    for frame in case.program.frames:
        layer = _named_object(module.name, frame)
        if isinstance(layer, Instance) and torch_facts.is_in_place_layer(layer):
            return layer
    raise Declined(f"the layer `{module.name.code}` was not found again after the write", at=site)


def _named_object(name: Name, frame: Frame) -> values.Value | None:
    return frame.current(ast.parse(name.code, mode="eval").body)


def _instances(case: Case) -> Iterator[Instance]:
    return (value for value in case.program.surroundings.everything if isinstance(value, Instance))


def _in_place_layers(case: Case, kinds: set[type]) -> list[Instance]:
    layers = (instance for instance in _instances(case) if instance.is_a(*kinds))
    return [layer for layer in layers if torch_facts.is_in_place_layer(layer)]


def _layers_to_switch(
    case: Case, at_fault: set[Instance], alike: list[Instance]
) -> tuple[Standing, set[Instance], list[Instance]]:
    """Return the rewrite's standing, the layers that it must switch, and all that it may switch."""
    safe = [layer for layer in alike if _has_private_input(case, layer)]
    if at_fault <= set(safe) and not _was_input_held(case):
        return Standing.SAME_VALUES, at_fault, safe
    if _has_only_leaves_to_spare(case, at_fault):
        return Standing.READING, at_fault, list(dict.fromkeys([*safe, *at_fault]))
    writers = at_fault | set(_other_writers(case))
    return Standing.CHOICE, writers, [layer for layer in alike if layer in writers]


def _other_writers(case: Case) -> Iterator[Instance]:
    """In `sum(op(x) for op in ops)`, a finding names one of the layers that write to `x`."""
    memories = {writing.memory for writing in case.writings}
    recorded = (write for detail in case.trace.details() for write in detail.writes)
    for write in (write for write in recorded if write.memory in memories):
        with contextlib.suppress(Declined):
            yield _layer(case, Writing(write.visit, write.memory, write.library, write.scope))


def _was_input_held(case: Case) -> bool:
    for writing in case.writings:
        site = writing.visit.site
        given = names_read(*getattr(site.node, "args", ()))
        if not was_held_only_by(writing, site, holders_of(case, site, given)):
            return True
    return False


def _has_only_leaves_to_spare(case: Case, layers: set[Instance]) -> bool:
    """A leaf cannot have been meant to change, but the input in another place may have been."""
    is_leaf = isinstance(case.fault, BadWrite) and case.bad_write.is_leaf
    return is_leaf and all(list(_private_inputs(case, layer)).count(False) <= 1 for layer in layers)


def _has_private_input(case: Case, layer: Instance) -> bool:
    uses = list(_private_inputs(case, layer))
    calls = case.aliasing(case.program.entries[0]).calls
    return bool(uses) and all(uses) and not calls.by_module(layer).keeps


def _private_inputs(case: Case, layer: Instance) -> Iterator[bool]:
    """Yield, for each place that calls the layer, whether nothing else can read its input."""
    for parent in case.program.modules_around.get(layer, ()):
        if parent.is_a(nn.Sequential):
            children = list(parent.items.values())
            for index, child in enumerate(children):
                if child is layer:
                    yield _is_private_after(case, children[:index], parent)
        elif parent.user_class is None and not parent.is_a(nn.ModuleList, nn.ModuleDict):
            yield False  # Installed code calls it.
    yield from _private_inputs_of_calls(case, layer)


def _is_private_after(case: Case, earlier: Sequence[values.Value], sequential: Instance) -> bool:
    """Tell whether the first children of an `nn.Sequential` pass on a tensor that no one holds."""
    calls = case.aliasing(case.program.entries[0]).calls
    for child in reversed(earlier):
        treatment = calls.by_module(child)
        if calls.shares_result(child) or (treatment.returns and treatment.keeps):
            return False
        if not treatment.returns:
            return True
    return _has_private_input(case, sequential)


def _private_inputs_of_calls(case: Case, layer: Instance) -> list[bool]:
    private: dict[ast.Call, bool] = {}  # A function has a frame for each of its callers.
    for frame in case.program.frames:
        for call in (node for node in own_nodes(*frame.statements) if isinstance(node, ast.Call)):
            if private.get(call, True) and layer in frame.resolve(call.func):
                is_discarded = expressions.is_discarded(frame.document.statement_of(call), call)
                is_used = bool(call.args) and not is_discarded
                private[call] = is_used and case.aliasing(frame).is_private(call.args[0])
    return list(private.values())


def _in_constructors(case: Case, kinds: set[type]) -> list[Edit]:
    """Return the edits that build such layers without `inplace`, or none if that is unsafe.

    A single source has to build them all, or else this could be editing another model.
    """
    found = []
    for call, document in _constructor_calls(case, kinds):
        flag = expressions.keyword(call, "inplace")
        if (flag or call.args) and _may_not_have_run(call, document):
            return []  # No object shows how a layer is used that only other settings build.
        if edit := _without_inplace(call, document):
            found.append(edit)
        elif flag and not isinstance(flag.value, ast.Constant):
            return []
    return found if len({edit.document for edit in found}) == 1 else []


def _constructor_calls(case: Case, kinds: set[type]) -> Iterator[tuple[ast.Call, Document]]:
    """Yield the calls that build such layers, except in classes that have no object to judge."""
    built = {instance.class_name for instance in _instances(case) if not instance.is_class}
    for frame in case.program.top_levels(case.diagnosis.documents()):
        document = frame.document
        for call in ast.walk(document.tree):
            if isinstance(call, ast.Call) and frame.refers_to(call.func, *kinds):
                around = document.ancestors(call)
                if {node.name for node in around if isinstance(node, ast.ClassDef)} <= built:
                    yield call, document


def _without_inplace(call: ast.Call, document: Document) -> Edit | None:
    flag = expressions.keyword(call, "inplace")
    if flag and expressions.is_true(flag):
        return edits.remove_argument(document, call, flag)
    if call.args and getattr(call.args[-1], "value", None) is True:
        return edits.replace(document, call.args[-1], "False")
    return None


def _may_not_have_run(call: ast.Call, document: Document) -> bool:
    """Tell whether a layer is built under a condition.

    A layer in an `nn.Sequential` or a list does not count, as the one before it gives its input.
    """
    around = list(document.ancestors(call))
    is_listed = isinstance(around[0], ast.Call | ast.List | ast.Tuple)
    return not is_listed and any(isinstance(node, ast.If | ast.IfExp) for node in around)


def _on_objects(case: Case, layers: list[Instance], at_fault: set[Instance]) -> Edit:
    """Set `inplace = False` on the layers, in the outermost frame that can name those at fault."""
    writer = case.writings[0].visit
    for level in reversed(list(writer.chain())):
        site = level.site
        statement = site.loops[0] if site.loops else statement_of(site)
        visible = _visible_modules(case, site)
        if not at_fault <= visible.keys():
            continue
        names = [visible[layer] for layer in layers if layer in visible]
        if names_bound(statement).isdisjoint(name.root for name in names):
            lines = _switching_lines(case, site, layers, names)
            return edits.insert_before(site.document, statement, *lines)
    raise Declined(
        "no place was found before this line where the layer already has a name", at=writer.site
    )


def _visible_modules(case: Case, site: Site) -> dict[object, Name]:
    """Return the best name that `site` has for each module."""
    names = (name for name, _ in case.scope.module_names if name.visible_from(site))
    best: dict[object, Name] = {}
    for name in sorted(names, key=lambda name: name.rank):
        if "[…]" not in name.path:
            best.setdefault(_named_object(name, case.frame(site)), name)
    return best


def _switching_lines(
    case: Case, site: Site, layers: list[Instance], names: list[Name]
) -> list[str]:
    """Return a line for each layer, or a loop over the model if that would be too many."""
    frame, root = case.frame(site), names[0].root
    model = frame.current(ast.Name(root))
    loop = []
    if len(names) > _MOST_LINES and model and values.is_a(model, nn.Module):
        each, indent = case.program.unused_name("module", frame), edits.indent_step(site.document)
        classes = ", ".join(sorted({repr(layer.class_name) for layer in layers}))
        loop = [
            f"for {each} in {root}.modules():",
            f"{indent}if type({each}).__name__ in [{classes}]:",
            f"{indent}{indent}{each}.inplace = False",
        ]
        names = [name for name in names if name.root != root]
    return [*loop, *(f"{name.code}.inplace = False" for name in names)]
