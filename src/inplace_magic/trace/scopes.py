"""Turns what live frames hold into plain descriptions: operands, aliases, modules, optimizers."""

from __future__ import annotations

import ast
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from inplace_magic.model.events import Detail, Library, ModuleInfo, Name, Scope, Site, TensorInfo
from inplace_magic.source.registry import PACKAGE_FOLDER
from inplace_magic.source.variables import (
    Survey,
    is_a,
    local_variables,
    look_up,
    own_attributes,
    user_variables,
)
from inplace_magic.torch_compat.torch_api import storage_of
from inplace_magic.trace.ledger import Ledger, Memory
from inplace_magic.trace.stack import FramePosition

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
SURVEYED_FOR_THE_TABLE = 500
Filter = Callable[[Tensor], bool]
_PLUMBING = ("wrapper", "inner", "decorate_context", "fn", "_fn", "wrapped")


def frames_below(frame: FrameType | None, user_frame: FrameType | None) -> Iterator[FrameType]:
    """The installed frames from `frame` up to the user's, innermost first."""
    while frame is not None and frame is not user_frame:
        if not frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _paths(node: ast.AST | None, statement: ast.stmt | None) -> list[ast.expr]:
    """The parts of the expression at `node` that may lead to a tensor without a call."""
    if isinstance(node, ast.For):
        node = node.iter
    elif isinstance(getattr(node, "ctx", None), ast.Store):
        node = statement
    parts = list(ast.walk(node)) if node and not hasattr(node, "orelse") else []
    called = {part.func for part in parts if isinstance(part, ast.Call)}
    kinds = (ast.Name, ast.Attribute, ast.Subscript)
    return [part for part in parts if isinstance(part, kinds) and part not in called]


class Scopes:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._surveyed = 0  # objects
        self._modules: dict[int, tuple[weakref.ref[nn.Module], ModuleInfo]] = {}

    def detail(self, site: Site, frame: FrameType) -> Detail:
        local = local_variables(frame)
        owner = local.get("self")
        detail = Detail({}, self._module(owner) if is_a(owner, nn.Module) else None)
        for node in _paths(site.node, site.statement):
            value = look_up(node, local, frame.f_globals)
            if is_a(value, Tensor) and (info := self._ledger.info(value)):
                detail.values[node] = info
        return detail

    def library(self, frames: list[FrameType]) -> Library | None:
        """What to call the installed code in `frames`, which are listed innermost first."""
        foreign = (f for f in frames if not f.f_code.co_filename.startswith(TORCH_FOLDER))
        inner = next(foreign, None)
        library = self._name(frames, is_torch=inner is None)
        if library:
            inner = inner or frames[0]
            library.line = (inner.f_code.co_filename, inner.f_lineno)
        return library

    def holders(self, memory: Memory, frame: FrameType) -> list[tuple[str, TensorInfo]]:
        """The frame's variables that lie in `memory`, and the source of its first view."""
        local = local_variables(frame)
        tensors = {n: v for n, v in frame.f_globals.items() if is_a(v, Tensor) and n not in local}
        found = {n: v for n, v in local.items() if is_a(v, Tensor)} | tensors
        found = user_variables(found)
        if memory.views and (detail := memory.views[0].visit.detail):
            typed = (node for node, info in detail.values.items() if info.memory == memory.serial)
            found |= {ast.unparse(node): look_up(node, local, frame.f_globals) for node in typed}
        return [
            (name, info)
            for name, value in found.items()
            if is_a(value, Tensor) and self._ledger.known_memory(value) is memory
            for info in self._ledger.infos([value])
        ]

    def tensors(self, steps: list[FramePosition]) -> list[Tensor]:
        return [tensor for _, tensor in self._survey(steps, Scope(), None)]

    def everything(self, steps: list[FramePosition], wanted: Filter | None = None) -> Scope:
        scope = Scope()
        for name, tensor in self._survey(steps, scope, wanted):
            if info := self._ledger.info(tensor):
                scope.tensors.append((name, info))
        return scope

    def aliases(self, steps: list[FramePosition], memory: Memory, *, is_for_table: bool) -> Scope:
        """Only the names that lead to `memory`.

        For the table alone, a large model is not searched again at each of its own writes.
        """
        if is_for_table and self._surveyed > SURVEYED_FOR_THE_TABLE:
            return self._plain_aliases(steps, memory)
        storage = memory.storage()
        return self.everything(steps, lambda tensor: storage_of(tensor) is storage)

    def _plain_aliases(self, steps: list[FramePosition], memory: Memory) -> Scope:
        """Among the variables of the writing frame."""
        scope = Scope()
        for frame, _ in steps[-1:]:
            local = local_variables(frame)
            held = {
                name: value
                for name, value in list(local.items())
                if is_a(value, Tensor) and self._ledger.known_memory(value) is memory
            }
            for path, value in user_variables(held).items():
                name = Name(
                    path, path, len(steps) - 1, local is frame.f_globals, id(frame.f_globals)
                )
                scope.tensors += [(name, info) for info in self._ledger.infos([value])]
        return scope

    def _name(self, frames: list[FrameType], *, is_torch: bool) -> Library | None:
        for frame in frames:
            name = frame.f_code.co_name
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
        self, steps: list[FramePosition], scope: Scope, wanted: Filter | None
    ) -> Iterator[tuple[Name, Tensor]]:
        """On its way it names the modules."""
        namespaces: set[int] = set()
        for level, (frame, _) in enumerate(steps):
            sources = []
            namespace = id(frame.f_globals)
            if namespace not in namespaces:
                namespaces.add(namespace)
                sources.append((frame.f_globals, True))
            local: Any = local_variables(frame)
            if local is not frame.f_globals:
                sources.append((local, False))
            for variables, is_global in sources:
                survey = Survey(variables)
                self._surveyed += survey.size + 1  # a deep stack is much to search too
                for path, root, value in survey.found:
                    if not is_a(value, Tensor):
                        name, module = (
                            Name(path, root, level, is_global, namespace),
                            self._module(value),
                        )
                        known = module.name
                        if known is None or (known.path != path and name.rank < known.rank):
                            module.name = name
                        scope.module_names.append((name, module))
                    elif wanted is None or wanted(value):
                        yield Name(path, root, level, is_global, namespace), value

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
