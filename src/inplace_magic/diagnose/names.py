"""Calls each tensor what the user calls it."""

from __future__ import annotations

import ast
import functools
import re

from inplace_magic.model.events import (
    Library,
    Name,
    Save,
    Scope,
    Site,
    TensorInfo,
    Trace,
    Visit,
    Write,
)
from inplace_magic.source import expressions

# An operator's name as the user would know it.
_FAMILIAR = {
    "addmm": "linear",
    "mm": "matmul",
    "mv": "matmul",
    "bmm": "matmul",
    "convolution": "conv",
    "nll_loss": "the loss",
    "nll_loss2d": "the loss",
    "index": "indexing",
    "index_put": "indexed assignment",
    "index_put_": "indexed assignment",
}


class Names:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._sites: dict[tuple[Site | None, ast.AST | None], list[Site]] = {}
        for site in trace.sites:
            self._sites.setdefault((site.caller, site.node), []).append(site)
        self._operands: dict[Visit, dict[ast.expr, TensorInfo | None]] = {}
        self._by_memory: dict[Scope, dict[int, str]] = {}

    def example(self, save: Save) -> Save | None:
        """The same save in a visit that was recorded in detail."""
        if save.visit.detail:
            return save
        key = (save.ordinal, save.node, save.slot)
        details = (visit.detail for visit in reversed(save.visit.site.visits) if visit.detail)
        return next(
            (s for d in details for s in d.saves if (s.ordinal, s.node, s.slot) == key), None
        )

    def value(self, visit: Visit, node: ast.expr) -> TensorInfo | None:
        """The tensor that a part of `visit`'s expression evaluated to."""
        if visit.detail and node in visit.detail.values:
            return visit.detail.values[node]
        sites = self._sites.get((visit.site.caller, node))
        if not sites:  # a call that dispatches nothing, such as `.float()`, returns its receiver
            owner = expressions.receiver(node) if isinstance(node, ast.Call) else None
            return self.value(visit, owner) if owner else None
        earlier = [
            other
            for site in sites
            for other in site.visits
            if other.time <= visit.time
            and other.caller is visit.caller
            and other.passes == visit.passes
        ]
        detail = max(earlier, key=lambda other: other.time).detail if earlier else None
        return detail.result if detail else None

    def saved_operands(self, save: Save) -> list[ast.expr]:
        """The operands in the user's expression that `save` kept."""
        example = self.example(save)
        detail = example.visit.detail if example else None
        if example is None or detail is None or example.memory in detail.born:
            return []
        visit = example.visit
        values = self._operand_values(visit)
        same = {n: v for n, v in values.items() if v and v.memory == example.memory}
        exact = [node for node, value in same.items() if value.identity == example.identity]
        alike = [node for node, value in same.items() if value.layout == example.layout]
        if same:
            return exact or alike or list(same)
        unknown = [n for n, v in values.items() if v is None and self._runs_code(visit.site, n)]
        is_given = len(unknown) == 1 and (detail.direct or self._is_input_of_layer(example))
        return unknown if is_given else []

    def _operand_values(self, visit: Visit) -> dict[ast.expr, TensorInfo | None]:
        if visit not in self._operands:
            operands = expressions.operands(visit.site.node)
            self._operands[visit] = {node: self.value(visit, node) for node in operands}
        return self._operands[visit]

    def _runs_code(self, site: Site, node: ast.expr) -> bool:
        is_property = isinstance(node, ast.Attribute) and (site.caller, node) in self._sites
        return is_property or isinstance(node, ast.Call | ast.IfExp | ast.NamedExpr)

    def _is_input_of_layer(self, save: Save) -> bool:
        """One of PyTorch's layers has nothing older than its call but its input and its state."""
        layer = save.library.module if save.library and save.library.is_torch else None
        if layer is None or layer.path is None:
            return False
        owners = self._paths.get(save.memory, ())
        return not any(path.startswith(f"{layer.path}.") for path in owners)

    @functools.cached_property
    def _paths(self) -> dict[int, list[str]]:
        scopes = (self.trace.scope, *(failure.scope for failure in self.trace.failures))
        found: dict[int, list[str]] = {}
        for name, tensor in (pair for scope in scopes for pair in scope.tensors):
            found.setdefault(tensor.memory, []).append(name.path)
        return found

    def is_result(self, save: Save) -> bool:
        """Whether `save` kept the tensor that the user's expression produced."""
        example = self.example(save)
        detail = example.visit.detail if example else None
        if example is None or detail is None or detail.result is None:
            return False
        made_here = example.memory in detail.born or example.slot.startswith("result")
        return made_here and detail.result.memory == example.memory

    def of_save(self, save: Save, scope: Scope) -> str | None:
        site = save.visit.site
        if self.is_result(save) and site.node:
            written = site.write_target
            node = expressions.assigned_name(site.statement, site.node) or written or site.node
            return site.document.brief(site.node if isinstance(node, ast.Tuple) else node)
        if operands := self.saved_operands(save):
            return site.document.brief(operands[0])
        return self.of_memory(save.memory, scope)

    def of_write(self, write: Write, scope: Scope) -> str | None:
        site = write.visit.site
        node = self.written_node(write)
        # `clip_grad_norm_(model.parameters())` does not write to its argument.
        is_call = write.library and isinstance(node, ast.Call | ast.List | ast.GeneratorExp)
        if node and not (is_call and self.value(write.visit, node) is None):
            while isinstance(node, ast.Subscript) and not self._is_container_item(
                write.visit, node
            ):
                node = node.value
            return site.document.brief(node)
        return self.of_memory(write.memory, scope)

    def written_node(self, write: Write) -> ast.expr | None:
        site = write.visit.site
        if write.route == "numpy":
            statement = site.statement
            if isinstance(statement, ast.Assign) and isinstance(
                statement.targets[0], ast.Subscript
            ):
                return statement.targets[0]
            call = statement.value if isinstance(statement, ast.Expr) else statement
            return expressions.write_target(call, site.torch_names)
        if target := site.write_target:
            return target
        values = self._operand_values(write.visit).items()
        return next(
            (node for node, value in values if value and value.memory == write.memory), None
        )

    def of_memory(self, memory: int, scope: Scope) -> str | None:
        if scope not in self._by_memory:
            best: dict[int, tuple[Name, TensorInfo]] = {}
            for named in scope.tensors:
                known = best.setdefault(named[1].memory, named)
                if known is not named and _rank(*named) < _rank(*known):
                    best[named[1].memory] = named
            self._by_memory[scope] = {memory: name.path for memory, (name, _) in best.items()}
        name = self._by_memory[scope].get(memory)
        is_last = scope is self.trace.scope
        return name if name or is_last else self.of_memory(memory, self.trace.scope)

    @staticmethod
    def _is_container_item(visit: Visit, node: ast.Subscript) -> bool:
        return visit.detail is not None and node in visit.detail.values


def _rank(name: Name, tensor: TensorInfo) -> tuple[object, ...]:
    return name.rank if tensor.is_parameter else ()


@functools.cache
def operation_name(node: str) -> str:
    """`NativeBatchNormBackward0` is `batch_norm`."""
    if not node[:1].isupper():
        return _FAMILIAR.get(node, node)
    if node.endswith("Backward"):
        return node.removesuffix("Backward")  # a custom Function keeps its own name
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"Backward\d+$", "", node)).lower()
    name = re.sub(r"^(native|mkldnn|cudnn|linalg(_vector)?)_|_(ex|[rc]2[rc])$", "", name)
    return "attention" if name.startswith("scaled_dot_product") else _FAMILIAR.get(name, name)


def library_phrase(library: Library | None) -> str | None:
    if library is None:
        return None
    module = library.module
    if module is None:
        return f"`{library.call}`"
    call = f"`{module.kind}(inplace=True)`" if module.in_place else f"`{module.kind}`"
    return f"{call} at `{module.path}`" if module.path else call
