"""A layer with `inplace=True` can make a new tensor instead, if nothing else reads its input."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Iterator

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
from inplace_magic.rewrite.privacy import Privacy
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.out_of_place.constructors import (
    attribute_without_inplace,
    class_around,
    in_place_layers,
    without_inplace,
)
from inplace_magic.rewrite.rules.out_of_place.rebinding import for_each_writing, seen_writings
from inplace_magic.source.names import is_load, names_bound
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
    if built := _in_model_that_is_gone(case):
        yield Candidate(
            built, "switch `inplace` off where the layer is built", Standing.SAME_VALUES
        )
        return
    at_fault = set(for_each_writing(case, lambda writing: _layer(case, writing)))
    kinds = {layer.bases[0] for layer in at_fault}
    standing, needed, allowed = _layers_to_switch(case, at_fault)
    candidate = functools.partial(
        Candidate,
        standing=standing,
        effect="" if standing is Standing.SAME_VALUES else "Its input keeps its values.",
        when="if nothing relies on the layer changing its input",
        is_last_resort=standing is Standing.CHOICE,
    )
    names = sorted(f"nn.{kind.__name__}" for kind in kinds)
    summary = f"switch `inplace` off on {listed_code(names)}"
    if built := without_inplace(case, needed, allowed):
        yield candidate(built, f"{summary} where the model is built")
        if standing is Standing.CHOICE:
            return
    alike = [layer for layer in in_place_layers(case) if layer.is_a(*kinds) or layer in needed]
    switched = [layer for layer in alike if layer in needed]
    if len(switched) > _MOST_LINES and allowed.issuperset(alike):
        yield candidate([_on_objects(case, alike, needed, may_loop=True)], summary)
    else:
        yield candidate([_on_objects(case, switched, needed, may_loop=False)], summary)


def _in_model_that_is_gone(case: Case) -> list[Edit]:
    """In `Net()(x).sum().backward()`, no object is left to say where else the layer is used."""
    writing, *others = seen_writings(case)
    site, module = writing.visit.site, writing.library.module if writing.library else None
    match site.node:
        case ast.Call(ast.Attribute(ast.Name("self")) as layer, [given]) if module and not others:
            frame, privacy = case.frame(site), Privacy(case)
            reads = filter(is_load, ast.walk(class_around(layer, frame)))
            is_only_use = sum(ast.unparse(node) == ast.unparse(layer) for node in reads) == 1
            is_gone = frame.resolve(layer) == values.UNKNOWN
            if is_gone and is_only_use and privacy.is_given_away(given, site.node, frame):
                is_held = privacy.other_holders(writing, site, given)
                return [] if is_held else attribute_without_inplace(layer, frame)
    return []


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


def _layers_to_switch(
    case: Case, at_fault: set[Instance]
) -> tuple[Standing, set[Instance], set[Instance]]:
    """Return the rewrite's standing, the layers that it must switch, and all that it may switch."""
    privacy = Privacy(case)
    safe = set(filter(privacy.has_private_input, in_place_layers(case)))
    was_input_held = any(
        privacy.other_holders(each, each.visit.site, *getattr(each.visit.site.node, "args", ()))
        for each in case.writings
    )
    if at_fault <= safe and not was_input_held:
        return Standing.SAME_VALUES, at_fault, safe
    # A leaf cannot have been meant to change, but the input in another place may have been.
    is_leaf = isinstance(case.fault, BadWrite) and case.bad_write.is_leaf
    if is_leaf and all(list(privacy.private_inputs(each)).count(False) <= 1 for each in at_fault):
        return Standing.READING, at_fault, safe | at_fault
    writers = at_fault | set(_other_writers(case))
    return Standing.CHOICE, writers, safe | writers


def _other_writers(case: Case) -> Iterator[Instance]:
    """In `sum(op(x) for op in ops)`, a finding names one of the layers that write to `x`."""
    memories = {writing.memory for writing in case.writings}
    recorded = (write for detail in case.trace.details() for write in detail.writes)
    for write in (write for write in recorded if write.memory in memories):
        with contextlib.suppress(Declined):
            yield _layer(case, Writing(write.visit, write.memory, write.library, write.scope))


def _on_objects(
    case: Case, layers: list[Instance], at_fault: set[Instance], *, may_loop: bool
) -> Edit:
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
            lines = _switching_loop(case, site, layers, names[0].root) if may_loop else []
            rest = (name for name in names if not lines or name.root != names[0].root)
            lines += [f"{name.code}.inplace = False" for name in rest]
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


def _switching_loop(case: Case, site: Site, layers: list[Instance], root: str) -> list[str]:
    """Return a loop that switches all such layers of the model `root`, if that is a model."""
    frame = case.frame(site)
    if not values.is_a(frame.current(ast.Name(root)), nn.Module):
        return []
    each, indent = case.program.unused_name("module", frame), edits.indent_step(site.document)
    classes = ", ".join(sorted({repr(layer.class_name) for layer in layers}))
    return [
        f"for {each} in {root}.modules():",
        f"{indent}if type({each}).__name__ in [{classes}]:",
        f"{indent}{indent}{each}.inplace = False",
    ]
