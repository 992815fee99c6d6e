"""Switches `inplace=True` off on a layer whose input nothing else reads."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from inplace_magic.diagnose.places import listed_code
from inplace_magic.events import Name, Refusal
from inplace_magic.objects import (
    Instance,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.analysis import torch_facts, values
from inplace_magic.rewrite.analysis.bindings import own_nodes
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, Writing, statement_of
from inplace_magic.rewrite.edits import Declined, Edit
from inplace_magic.rewrite.rebinding import was_held_only_by
from inplace_magic.source import expressions

_MOST_LINES = 3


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
    elif isinstance(case.cause, Refusal) and case.refusal.is_leaf:
        standing, safe = (
            Standing.READING,
            [*safe, *at_fault],
        )  # a leaf cannot have been meant to change
    else:
        standing, safe = Standing.CHOICE, list(at_fault)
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


def _was_input_held(case: Case) -> bool:
    for writing in case.writings:
        site = writing.visit.site
        given = expressions.names_read(*getattr(site.node, "args", ()))
        sharing = case.sharing(case.frame(site))
        holders = set().union(*(sharing.holders(name, statement_of(site)) or () for name in given))
        if not was_held_only_by(writing, site, holders):
            return True
    return False


def _has_private_input(case: Case, layer: Instance) -> bool:
    """In every place where the layer is called, by the user's code or by an `nn.Sequential`."""
    uses = 0
    sharing = case.sharing(case.program.entries[0])
    for parent in case.program.surroundings.everything:
        if not (
            isinstance(parent, Instance)
            and parent.is_a(nn.Module)
            and layer in parent.attributes.values()
        ):
            continue
        if parent.is_a(nn.Sequential):
            children = list(parent.items.values())
            for index in (index for index, child in enumerate(children) if child is layer):
                uses += 1
                for child in reversed(children[:index]):
                    own = sharing.calls.by_module(child)
                    if sharing.calls.shares_result(child) or (own.returns and own.keeps):
                        return False
                    if not own.returns:
                        break
                else:
                    if not _has_private_input(case, parent):
                        return False
        elif parent.user_class is None and not parent.is_a(nn.ModuleList, nn.ModuleDict):
            return False  # installed code calls it
    for frame in case.program.frames:
        for call in (node for node in own_nodes(*frame.statements) if isinstance(node, ast.Call)):
            if layer in frame.resolve(call.func):
                uses += 1
                is_discarded = expressions.is_discarded(frame.document.statement_of(call), call)
                if (
                    is_discarded
                    or not call.args
                    or not case.sharing(frame).is_private(call.args[0])
                ):
                    return False
    return uses > 0 and not sharing.calls.by_module(layer).keeps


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
            if flag and expressions.is_true(flag):
                found.append(edits.remove_argument(document, call, flag))
            elif call.args and getattr(call.args[-1], "value", None) is True:
                found.append(edits.replace(document, call.args[-1], "False"))
            elif flag and not isinstance(flag.value, ast.Constant):
                return []
    return found if len({edit.document for edit in found}) == 1 else []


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
