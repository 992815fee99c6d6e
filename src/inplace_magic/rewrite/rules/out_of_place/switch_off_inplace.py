"""Switches `inplace=True` off on a layer whose input nothing else reads."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator

from torch import nn

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.bindings import own_nodes
from inplace_magic.diagnose.places import listed_code
from inplace_magic.model.events import BadWrite, Name
from inplace_magic.model.objects import (
    Instance,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, Writing, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.out_of_place.rebinding import was_held_only_by
from inplace_magic.source import expressions
from inplace_magic.source.document import Document

_MOST_LINES = 3


@rule("switch `inplace=True` off")
def switch_off_inplace(case: Case) -> Iterator[Candidate]:
    at_fault = {_layer(case, writing) for writing in case.writings}
    if not at_fault:
        raise Declined
    kinds = {layer.bases[0] for layer in at_fault}
    everything = case.program.surroundings.everything
    alike = [
        v
        for v in everything
        if isinstance(v, Instance) and v.is_a(*kinds) and torch_facts.is_in_place_layer(v)
    ]
    safe = [layer for layer in alike if _has_private_input(case, layer)]
    summary = (
        f"switch `inplace` off on {listed_code(sorted(f'nn.{kind.__name__}' for kind in kinds))}"
    )
    when, effect = (
        "if nothing relies on the layer changing its input",
        "Its input keeps its values.",
    )
    if at_fault <= set(safe) and not _was_input_held(case):
        standing, effect = Standing.SAME_VALUES, ""
    elif _has_only_leaves_to_spare(case, at_fault):
        standing, safe = Standing.READING, [*safe, *at_fault]
    else:
        at_fault |= set(_other_writers(case))
        standing, safe = Standing.CHOICE, [layer for layer in alike if layer in at_fault]
    is_open = standing is Standing.CHOICE
    if set(safe) == set(alike) and (built := _in_constructors(case, kinds)):
        yield Candidate(
            built,
            f"{summary} where the model is built",
            standing,
            effect,
            when,
            is_last_resort=is_open,
        )
    if not (is_open and set(safe) == set(alike) and built):
        layers = (
            list(dict.fromkeys(safe))
            if len(set(safe)) <= _MOST_LINES or set(safe) == set(alike)
            else list(at_fault)
        )
        yield Candidate(
            [_on_objects(case, layers, at_fault)],
            summary,
            standing,
            effect,
            when,
            is_last_resort=is_open,
        )


def _layer(case: Case, writing: Writing) -> Instance:
    module = writing.library.module if writing.library else None
    if module is None or not module.in_place or module.name is None or "[…]" in module.name.path:
        raise Declined
    path = ast.parse(module.name.code, mode="eval").body
    found = (frame.current(path) for frame in case.program.frames)
    layer = next(
        (v for v in found if isinstance(v, Instance) and torch_facts.is_in_place_layer(v)), None
    )
    if layer is None:
        raise Declined
    return layer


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
        given = expressions.names_read(*getattr(site.node, "args", ()))
        aliasing = case.aliasing(case.frame(site))
        holders = set().union(*(aliasing.holders(name, statement_of(site)) or () for name in given))
        if not was_held_only_by(writing, site, holders):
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
    """For each place where the layer is called, by the user's code or by an `nn.Sequential`."""
    aliasing = case.aliasing(case.program.entries[0])
    for parent in case.program.modules_around.get(layer, ()):
        if parent.is_a(nn.Sequential):
            children = list(parent.items.values())
            for index in (index for index, child in enumerate(children) if child is layer):
                for child in reversed(children[:index]):
                    own = aliasing.calls.by_module(child)
                    is_shared = aliasing.calls.shares_result(child) or (own.returns and own.keeps)
                    if is_shared or not own.returns:
                        yield not is_shared
                        break
                else:
                    yield _has_private_input(case, parent)
        elif parent.user_class is None and not parent.is_a(nn.ModuleList, nn.ModuleDict):
            yield False  # installed code calls it
    private: dict[ast.Call, bool] = {}  # a function has a frame for each of its callers
    for frame in case.program.frames:
        for call in (node for node in own_nodes(*frame.statements) if isinstance(node, ast.Call)):
            if private.get(call, True) and layer in frame.resolve(call.func):
                is_discarded = expressions.is_discarded(frame.document.statement_of(call), call)
                is_used = bool(call.args) and not is_discarded
                private[call] = is_used and case.aliasing(frame).is_private(call.args[0])
    yield from private.values()


def _in_constructors(case: Case, kinds: set[type]) -> list[Edit]:
    """Only when a single source builds such layers, or this could be editing another model."""
    found = []
    instances = (v for v in case.program.surroundings.everything if isinstance(v, Instance))
    classes = {instance.class_name for instance in instances if not instance.is_class}
    for frame in case.program.top_levels(case.diagnosis.documents()):
        document = frame.document
        for call in ast.walk(document.tree):
            if not (isinstance(call, ast.Call) and frame.refers_to(call.func, *kinds)):
                continue
            if any(
                isinstance(n, ast.ClassDef) and n.name not in classes
                for n in document.ancestors(call)
            ):
                continue  # no object shows how this class uses its layer
            flag = expressions.keyword(call, "inplace")
            if (flag or call.args) and _may_not_have_run(call, document):
                return []  # nor for a layer that only other settings build
            if flag and expressions.is_true(flag):
                found.append(edits.remove_argument(document, call, flag))
            elif call.args and getattr(call.args[-1], "value", None) is True:
                found.append(edits.replace(document, call.args[-1], "False"))
            elif flag and not isinstance(flag.value, ast.Constant):
                return []
    return found if len({edit.document for edit in found}) == 1 else []


def _may_not_have_run(call: ast.Call, document: Document) -> bool:
    """One that is stored in an `nn.Sequential` or a list has its input from the layer before it."""
    around = list(document.ancestors(call))
    is_listed = isinstance(around[0], ast.Call | ast.List | ast.Tuple)
    return not is_listed and any(isinstance(node, ast.If | ast.IfExp) for node in around)


def _on_objects(case: Case, layers: list[Instance], at_fault: set[Instance]) -> Edit:
    for level in reversed(list(case.writings[0].visit.chain())):
        site = level.site
        frame, statement = case.frame(site), site.loops[0] if site.loops else statement_of(site)
        named = sorted(
            (n for n, _ in case.scope.module_names if n.visible_from(site)), key=lambda n: n.rank
        )
        paths: dict[object, Name] = {}
        for name in (name for name in named if "[…]" not in name.path):
            paths.setdefault(frame.current(ast.parse(name.code, mode="eval").body), name)
        if not at_fault <= paths.keys():
            continue
        known = [paths[layer] for layer in layers if layer in paths]
        if {name.root for name in known} & expressions.names_bound(statement):
            continue
        lines = [f"{name.code}.inplace = False" for name in known]
        root = frame.current(ast.Name(known[0].root))
        if len(lines) > _MOST_LINES and root and values.is_a(root, nn.Module):
            each, step = case.program.unused_name("module", frame), edits.indent_step(site.document)
            classes = ", ".join(sorted({repr(layer.class_name) for layer in layers}))
            lines = [
                f"for {each} in {known[0].root}.modules():",
                f"{step}if type({each}).__name__ in [{classes}]:",
                f"{step * 2}{each}.inplace = False",
                *(
                    line
                    for line, name in zip(lines, known, strict=True)
                    if name.root != known[0].root
                ),
            ]
        return edits.insert_before(site.document, statement, *lines)
    raise Declined
