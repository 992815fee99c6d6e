"""Calls each tensor what the user calls it."""

from __future__ import annotations

import ast
import functools
import re

from inplace_magic.diagnose.grouping import grouped
from inplace_magic.model.events import Trace
from inplace_magic.model.timeline import (
    Detail,
    Library,
    Name,
    Save,
    Scope,
    Site,
    TensorInfo,
    Visit,
    Write,
)
from inplace_magic.source import expressions

# These are the names by which a user would know some operators.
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
    """Names finds the user's own words for the tensors in one trace.

    An event knows a tensor only by its memory and identity. The best name for it is the part of the
    line that evaluated to it, such as `h[0]` or `self.weight`. Values are recorded for only the
    first few visits of a site, so one of those stands in for the later ones. Where the line does
    not show the tensor, a variable that lies in the same memory lends its name.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._sites = grouped(trace.sites, key=lambda site: (site.caller, site.node))
        self._operands: dict[Visit, dict[ast.expr, TensorInfo | None]] = {}
        self._by_memory: dict[Scope, dict[int, str]] = {}

    def example(self, save: Save) -> Save | None:
        """Return the same save in a visit that was recorded in detail."""
        if save.visit.detail:
            return save
        key = (save.ordinal, save.node, save.slot)
        for visit in reversed(save.visit.site.visits):
            for other in visit.detail.saves if visit.detail else ():
                if (other.ordinal, other.node, other.slot) == key:
                    return other
        return None

    def value(self, visit: Visit, node: ast.expr) -> TensorInfo | None:
        """Return the tensor that a part of `visit`'s expression evaluated to."""
        if visit.detail and node in visit.detail.values:
            return visit.detail.values[node]
        if sites := self._sites.get((visit.site.caller, node)):
            return _last_result(sites, before=visit)
        # A call that dispatches nothing, such as `.float()`, returns its receiver.
        receiver = expressions.receiver(node) if isinstance(node, ast.Call) else None
        return self.value(visit, receiver) if receiver else None

    def saved_operands(self, save: Save) -> list[ast.expr]:
        """Return the operands in the user's expression that `save` kept."""
        example = self.example(save)
        detail = example.visit.detail if example else None
        if example is None or detail is None or example.memory in detail.born:
            return []
        return self._matching_operands(example) or self._operand_by_elimination(example, detail)

    def _matching_operands(self, save: Save) -> list[ast.expr]:
        """Return the operands that are the saved tensor, or else cover it, or share its memory."""
        sharing = self._operands_in(save.memory, save.visit)
        exact = [node for node, value in sharing.items() if value.identity == save.identity]
        alike = [node for node, value in sharing.items() if value.layout == save.layout]
        return exact or alike or list(sharing)

    def _operand_by_elimination(self, save: Save, detail: Detail) -> list[ast.expr]:
        """Return the one operand of unknown value, if the saved tensor can be nothing else."""
        unknown = [
            node
            for node, value in self._operand_values(save.visit).items()
            if value is None and self._runs_code(save.visit.site, node)
        ]
        is_certain = len(unknown) == 1 and (detail.direct or self._is_input_of_layer(save))
        return unknown if is_certain else []

    def _operands_in(self, memory: int, visit: Visit) -> dict[ast.expr, TensorInfo]:
        values = self._operand_values(visit).items()
        return {node: value for node, value in values if value and value.memory == memory}

    def _operand_values(self, visit: Visit) -> dict[ast.expr, TensorInfo | None]:
        if visit not in self._operands:
            operands = expressions.operands(visit.site.node)
            self._operands[visit] = {node: self.value(visit, node) for node in operands}
        return self._operands[visit]

    def _runs_code(self, site: Site, node: ast.expr) -> bool:
        is_property = isinstance(node, ast.Attribute) and (site.caller, node) in self._sites
        return is_property or isinstance(node, ast.Call | ast.IfExp | ast.NamedExpr)

    def _is_input_of_layer(self, save: Save) -> bool:
        """Return whether a PyTorch layer saved this older tensor, and it is not its own state."""
        layer = save.library.module if save.library and save.library.is_torch else None
        if layer is None or layer.path is None:
            return False
        owners = self._paths.get(save.memory, ())
        return not any(path.startswith(f"{layer.path}.") for path in owners)

    @functools.cached_property
    def _paths(self) -> dict[int, list[str]]:
        """All the names that each memory had at a failure or at the end."""
        scopes = (self.trace.scope, *(failure.scope for failure in self.trace.failures))
        found: dict[int, list[str]] = {}
        for name, tensor in (pair for scope in scopes for pair in scope.tensors):
            found.setdefault(tensor.memory, []).append(name.path)
        return found

    def is_result(self, save: Save) -> bool:
        """Return whether `save` kept the tensor that the user's expression produced."""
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
        visit, node = write.visit, self.written_node(write)
        # `clip_grad_norm_(model.parameters())` does not write to its argument.
        may_be_several = write.library and isinstance(node, ast.Call | ast.List | ast.GeneratorExp)
        if node is None or (may_be_several and self.value(visit, node) is None):
            return self.of_memory(write.memory, scope)
        return visit.site.document.brief(_without_tensor_indices(node, visit))

    def written_node(self, write: Write) -> ast.expr | None:
        """Return the part of the user's line that stands for the written tensor."""
        site = write.visit.site
        if write.route == "numpy":
            return _written_array(site)
        return site.write_target or next(iter(self._operands_in(write.memory, write.visit)), None)

    def of_memory(self, memory: int, scope: Scope) -> str | None:
        """Return the best variable for a memory in `scope`, or else at the end of the run."""
        if scope not in self._by_memory:
            self._by_memory[scope] = _best_paths(scope)
        name = self._by_memory[scope].get(memory)
        if name or scope is self.trace.scope:
            return name
        return self.of_memory(memory, self.trace.scope)


def _last_result(sites: list[Site], before: Visit) -> TensorInfo | None:
    """Return what `sites` last produced, in the same call and the same pass as `before`."""
    earlier = [
        visit
        for site in sites
        for visit in site.visits
        if visit.time <= before.time
        and visit.caller is before.caller
        and visit.passes == before.passes
    ]
    detail = max(earlier, key=lambda visit: visit.time).detail if earlier else None
    return detail.result if detail else None


def _without_tensor_indices(node: ast.expr, visit: Visit) -> ast.expr:
    """Return `rows[0]` for `rows[0][1:]` if `rows` is a list, and `rows` if it is a tensor."""
    container_items = visit.detail.values if visit.detail else {}
    while isinstance(node, ast.Subscript) and node not in container_items:
        node = node.value
    return node


def _written_array(site: Site) -> ast.expr | None:
    """Find the target in the whole statement, since a NumPy write is known only by its line."""
    match site.statement:
        case ast.Assign(targets=[ast.Subscript() as target, *_]):
            return target
        case ast.Expr(value=call):
            return expressions.write_target(call, site.torch_names)
    return expressions.write_target(site.statement, site.torch_names)


def _best_paths(scope: Scope) -> dict[int, str]:
    def rank(variable: tuple[Name, TensorInfo]) -> tuple[object, ...]:
        name, tensor = variable
        return name.rank if tensor.is_parameter else ()

    by_memory = grouped(scope.tensors, key=lambda variable: variable[1].memory)
    return {memory: min(variables, key=rank)[0].path for memory, variables in by_memory.items()}


@functools.cache
def operation_name(node: str) -> str:
    """Return the operation behind a graph node: `batch_norm` for `NativeBatchNormBackward0`."""
    if not node[:1].isupper():
        return _FAMILIAR.get(node, node)
    if node.endswith("Backward"):
        return node.removesuffix("Backward")  # a custom Function keeps its own name
    camel_case = re.sub(r"Backward\d+$", "", node)
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", camel_case).lower()
    name = re.sub(r"^(native|mkldnn|cudnn|linalg(_vector)?)_|_(ex|[rc]2[rc])$", "", snake_case)
    return "attention" if name.startswith("scaled_dot_product") else _FAMILIAR.get(name, name)


def library_phrase(library: Library | None) -> str | None:
    """Name the installed code that ran: its layer if it is one, or else its function."""
    if library is None:
        return None
    return layer_phrase(library) or f"`{library.call}`"


def layer_phrase(library: Library | None) -> str | None:
    if library is None or library.module is None:
        return None
    layer = library.module
    call = f"`{layer.kind}(inplace=True)`" if layer.in_place else f"`{layer.kind}`"
    return f"{call} at `{layer.path}`" if layer.path else call
