"""An attribute that one method computes and another uses may be meant to follow the parameters."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.model.objects import Instance, UserFunction
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import without_retain_graph
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.attributes import (
    Setting,
    attributes_holding,
    methods_of,
    settings_of,
)
from inplace_magic.rewrite.rules.carried_graph.detaching import nodes_in
from inplace_magic.source.names import is_load, parameters_of, statements_of
from inplace_magic.words import listed_code


@rule("compute the attribute in the method that uses it")
def compute_at_use(case: Case) -> Iterator[Candidate]:
    """Compute an attribute anew in each method that uses it.

    Before:
        class Scaled:
            def __init__(self):
                self.scale = w.exp()
            def loss(self):
                return (self.scale * w).sum()
        scaled = Scaled()
        for i in range(3):
            scaled.loss().backward()
            w_opt.step()

    After:
        class Scaled:
            def __init__(self):
                self.scale = w.exp()
            def loss(self):
                self.scale = w.exp()
                return (self.scale * w).sum()
        scaled = Scaled()
        for i in range(3):
            scaled.loss().backward()
            w_opt.step()
    """
    old = old_graph(case)
    found: list[Edit] = []
    for entry in old.entries:
        held = attributes_holding(case, entry)
        if not held:
            raise Declined("the result is not an attribute of one of your own objects")
        for owner, name in held:
            found += _computing_in_users(case, owner, name)
    yield Candidate(
        (*found, *without_retain_graph(case)),
        f"compute {listed_code(old.names) or 'it'} each time it is used",
        Standing.CHOICE,
        "Each iteration uses the parameters as they are then.",
        f"if {old.learners} should keep learning",
    )


def _computing_in_users(case: Case, owner: Instance, name: str) -> list[Edit]:
    settings = _settings_in_order(owner, name, ())
    found = []
    for method in methods_of(owner):
        user = _first_statement_reading(method, name)
        is_setter = any(method is setting.method for setting in settings)
        if user and not is_setter and case.program.evidence.has_run(user, method.document):
            found.append(_insertion(settings, method, user))
    if not found:
        raise Declined(f"no other method of `{owner.class_name}` was seen to use `{name}`")
    return found


def _settings_in_order(owner: Instance, name: str, waiting: tuple[str, ...]) -> list[Setting]:
    """Return the line that computes the attribute, after those that compute what it reads."""
    computing = [
        s for s in settings_of(owner, name) if not isinstance(s.statement.value, ast.Constant)
    ]
    if len(computing) != 1 or name in waiting:
        raise Declined(f"no single line of `{owner.class_name}` was found that computes `{name}`")
    (setting,) = computing
    if not setting.needs_only_its_object:
        raise Declined("this line uses variables that only its method has", at=setting.statement)
    read = _attributes_read(setting.statement, setting.this)
    inputs = (each for each in read if each in owner.attributes and _is_result(owner, each))
    earlier = (s for each in inputs for s in _settings_in_order(owner, each, (*waiting, name)))
    return list(dict.fromkeys([*earlier, setting]))


def _is_result(owner: Instance, name: str) -> bool:
    member = owner.attributes[name]
    return not isinstance(member, Instance) and bool(nodes_in(member))


def _attributes_read(node: ast.AST, this: str) -> list[str]:
    read = (each for each in ast.walk(node) if isinstance(each, ast.Attribute) and is_load(each))
    return [each.attr for each in read if ast.unparse(each.value) == this]


def _first_statement_reading(method: UserFunction, name: str) -> ast.stmt | None:
    this = parameters_of(method.node)[0]
    statements = statements_of(method.node)
    return next((each for each in statements if name in _attributes_read(each, this)), None)


def _insertion(settings: list[Setting], method: UserFunction, user: ast.stmt) -> Edit:
    this, document = parameters_of(method.node)[0], method.document
    if any(each.this != this or each.method.namespace != method.namespace for each in settings):
        raise Declined("this line cannot be copied into the method as it is", settings[0].statement)
    indent = edits.indentation(document, user)
    lines = (edits.reindent(each.method.document, [each.statement], indent) for each in settings)
    return edits.insert_lines_before(document, user, "".join(lines))
