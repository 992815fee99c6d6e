"""Turns what live frames hold into plain descriptions: operands, aliases, modules, optimizers."""

from __future__ import annotations

import ast
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from inplace_magic.model.timeline import Detail, Library, ModuleInfo, Name, Scope, Site, TensorInfo
from inplace_magic.model.wrappers import FSDP, compiled
from inplace_magic.source.live_objects import is_a, own_attributes
from inplace_magic.source.names import is_store
from inplace_magic.source.registry import PACKAGE_FOLDER
from inplace_magic.source.variables import Survey, local_variables, look_up, user_variables
from inplace_magic.torch_compat.compiled import compiled_function
from inplace_magic.torch_compat.torch_api import storage_of
from inplace_magic.trace.ledger import Ledger, Memory
from inplace_magic.trace.stack import FramePosition

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
SURVEYED_FOR_THE_TABLE = 500
_FSDP_FOLDER = os.path.join(TORCH_FOLDER, "distributed", "fsdp")
Filter = Callable[[Tensor], bool]
_PLUMBING = ("wrapper", "inner", "decorate_context", "fn", "_fn", "wrapped")


def frames_below(frame: FrameType | None, user_frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the installed frames from `frame` up to the user's, innermost first."""
    while frame is not None and frame is not user_frame:
        if not frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _paths(node: ast.AST | None, statement: ast.stmt | None) -> list[ast.expr]:
    """Return the parts of the expression at `node` that may lead to a tensor without a call."""
    if isinstance(node, ast.For):
        node = node.iter
    elif is_store(node):
        node = statement
    parts = list(ast.walk(node)) if node and not hasattr(node, "orelse") else []
    called = {part.func for part in parts if isinstance(part, ast.Call)}
    kinds = (ast.Name, ast.Attribute, ast.Subscript)
    return [part for part in parts if isinstance(part, kinds) and part not in called]


def _variables_of(
    positions: list[FramePosition],
) -> Iterator[tuple[Mapping[str, Any], int, bool, int]]:
    """Yield each frame's globals and locals once, with the level, `is_global` and the namespace."""
    namespaces: set[int] = set()
    for level, (frame, _) in enumerate(positions):
        namespace, local = id(frame.f_globals), local_variables(frame)
        if namespace not in namespaces:
            namespaces.add(namespace)
            yield frame.f_globals, level, True, namespace
        if local is not frame.f_globals:
            yield local, level, False, namespace


class Scopes:
    """Scopes answers what the user's names hold at this moment, in data that outlives the frames.

    `detail` reads only the operands of one expression, and is cheap. `everything`, `tensors` and
    `aliases` survey all that the frames' variables lead to. A module has one `ModuleInfo` for the
    whole check, so a name that a later survey finds also reaches the earlier events.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._objects_surveyed = 0
        self._modules: dict[int, tuple[weakref.ref[nn.Module], ModuleInfo]] = {}

    def detail(self, site: Site, frame: FrameType) -> Detail:
        """Start the detail of a visit, with the tensors that its expression names."""
        local = local_variables(frame)
        owner = local.get("self")
        detail = Detail({}, self._module(owner) if is_a(owner, nn.Module) else None)
        for node in _paths(site.node, site.statement):
            value = look_up(node, local, frame.f_globals)
            if is_a(value, Tensor) and (info := self._ledger.info(value)):
                detail.values[node] = info
        return detail

    def library(self, frames: list[FrameType]) -> Library | None:
        """Describe the installed code in `frames`, which are listed innermost first."""
        if function := compiled_function(frames):
            return compiled(function)
        foreign = (f for f in frames if not f.f_code.co_filename.startswith(TORCH_FOLDER))
        inner = next(foreign, None)
        library = self._name(frames, is_torch=inner is None)
        if library:
            inner = inner or frames[0]
            library.line = (inner.f_code.co_filename, inner.f_lineno)
        return library

    def holders(self, memory: Memory, frame: FrameType) -> list[tuple[str, TensorInfo]]:
        """Return the frame's variables that lie in `memory`, and the source of its first view."""
        local = local_variables(frame)
        outer = {name: value for name, value in frame.f_globals.items() if name not in local}
        found = user_variables(self._lying_in(memory, local) | self._lying_in(memory, outer))
        if memory.views and (detail := memory.views[0].visit.detail):
            typed = (node for node, info in detail.values.items() if info.memory == memory.serial)
            sources = {ast.unparse(node): look_up(node, local, frame.f_globals) for node in typed}
            found |= self._lying_in(memory, sources)
        return self._described(found)

    def tensors(self, positions: list[FramePosition]) -> list[Tensor]:
        return [tensor for _, tensor in self._survey(positions, Scope(), None)]

    def everything(self, positions: list[FramePosition], wanted: Filter | None = None) -> Scope:
        """Return the names of all modules, and of the tensors that are `wanted`."""
        scope = Scope()
        for name, tensor in self._survey(positions, scope, wanted):
            if info := self._ledger.info(tensor):
                scope.tensors.append((name, info))
        return scope

    def aliases(
        self, positions: list[FramePosition], memory: Memory, *, is_for_table: bool
    ) -> Scope:
        """Return the names that lead to `memory`.

        For the table alone, a large model is not searched again at each of its own writes.
        """
        if is_for_table and self._objects_surveyed > SURVEYED_FOR_THE_TABLE:
            return self._plain_aliases(positions, memory)
        storage = memory.storage()
        return self.everything(positions, lambda tensor: storage_of(tensor) is storage)

    def _plain_aliases(self, positions: list[FramePosition], memory: Memory) -> Scope:
        """Return the variables of the innermost frame that lie in `memory`."""
        scope = Scope()
        if positions:
            frame, level = positions[-1][0], len(positions) - 1
            local = local_variables(frame)
            for variable, info in self._described(user_variables(self._lying_in(memory, local))):
                name = Name(
                    variable, variable, level, local is frame.f_globals, id(frame.f_globals)
                )
                scope.tensors.append((name, info))
        return scope

    def _lying_in(self, memory: Memory, variables: Mapping[str, Any]) -> dict[str, Tensor]:
        return {
            name: value
            for name, value in list(variables.items())
            if is_a(value, Tensor) and self._ledger.known_memory(value) is memory
        }

    def _described(self, tensors: dict[str, Tensor]) -> list[tuple[str, TensorInfo]]:
        return [(name, info) for name, each in tensors.items() if (info := self._ledger.info(each))]

    def _name(self, frames: list[FrameType], *, is_torch: bool) -> Library | None:
        """Name the innermost module or optimizer in `frames`, or else the outermost function."""
        for frame in frames:
            name = frame.f_code.co_name
            if name != "forward" and frame.f_code.co_filename.startswith(_FSDP_FOLDER):
                return Library(FSDP, is_torch=True)
            if name in ("forward", "step", "_call_impl"):
                owner: Any = local_variables(frame).get("self")
                if is_a(owner, nn.Module):
                    module = self._module(owner)
                    return Library(module.kind, module, is_torch=is_torch)
                if is_a(owner, Optimizer):
                    return Library(f"{type(owner).__name__}.step", is_optimizer=True)
        named = [frame.f_code for frame in frames if frame.f_code.co_name not in _PLUMBING]
        if not named:
            return None
        return Library(named[-1].co_qualname.rpartition("<locals>.")[2], is_torch=is_torch)

    def _survey(
        self, positions: list[FramePosition], scope: Scope, wanted: Filter | None
    ) -> Iterator[tuple[Name, Tensor]]:
        """Yield the wanted tensors with their names, and add the modules' names to `scope`."""
        for variables, level, is_global, namespace in _variables_of(positions):
            survey = Survey(variables)
            self._objects_surveyed += survey.size + 1  # a deep stack is much to search too
            for path, root, value in survey.found:
                if not is_a(value, Tensor):
                    self._name_module(value, Name(path, root, level, is_global, namespace), scope)
                elif wanted is None or wanted(value):
                    yield Name(path, root, level, is_global, namespace), value

    def _name_module(self, module: nn.Module, name: Name, scope: Scope) -> None:
        info = self._module(module)
        if info.name is None or (info.name.path != name.path and name.rank < info.name.rank):
            info.name = name
        scope.module_names.append((name, info))

    def _module(self, module: Any) -> ModuleInfo:
        known = self._modules.get(id(module))
        if known is None or known[0]() is not module:
            kind = type(module)
            info = ModuleInfo(
                f"nn.{kind.__name__}" if kind.__module__.startswith("torch.nn") else kind.__name__,
                own_attributes(module).get("inplace") is True,
            )
            known = self._modules[id(module)] = (weakref.ref(module), info)
        return known[1]
