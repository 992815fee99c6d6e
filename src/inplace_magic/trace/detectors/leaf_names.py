"""Knows each leaf again without holding it, under the user's name for it and its optimizers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from inplace_magic.model.flow import Leaf
from inplace_magic.model.timeline import Name
from inplace_magic.source.live_objects import is_a, own_attributes, tables_of
from inplace_magic.source.variables import Survey, local_variables
from inplace_magic.trace.ledger import Ledger, Memory
from inplace_magic.trace.stack import FramePosition

MOST_SURVEYS = 32  # a loop may make new leaves without end


class LeafNames:
    """This finds a tensor's `Leaf` by its address, and tells a reused address by its memory."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: dict[int, tuple[Leaf, Memory]] = {}
        self._surveys = 0

    def find(self, tensor: Tensor) -> tuple[Leaf, Memory] | None:
        """Return the tensor's leaf, and the memory that it lies in now."""
        known = self._known.get(tensor._cdata)
        if known is None:
            return None
        leaf, memory = known
        now = self._ledger.memory(tensor)
        if now is memory:
            return known
        write = memory.last_write
        if now and write and write.route == "assignment" and write.identity == tensor._cdata:
            leaf.memory = now.serial  # after `tensor.data = ...`
            self._known[tensor._cdata] = leaf, now
            return leaf, now
        return None

    def learn(self, tensors: list[Tensor], positions: list[FramePosition]) -> None:
        """Make leaves of the tensors, and of all parameters that the user's variables lead to."""
        if self._surveys == MOST_SURVEYS:
            return
        self._surveys += 1
        wanted = set(map(id, tensors))
        named: list[tuple[Name, Tensor]] = []
        optimizers: dict[int, tuple[str, Optimizer]] = {}
        for variables, is_global in _namespaces(positions):
            survey = Survey(variables)
            for path, root, value in survey.found:
                if id(value) in wanted or is_a(value, nn.Parameter):
                    named.append((Name(path, root, 0, is_global, 0), value))
            for path, optimizer in survey.optimizers:
                optimizers.setdefault(id(optimizer), (path, optimizer))
        for name, tensor in sorted(named, key=lambda pair: pair[0].rank):
            self._add(tensor, name.path)
        for tensor in tensors:
            self._add(tensor, None)
        for path, optimizer in optimizers.values():
            for leaf, _ in filter(None, map(self.find, parameters_in(optimizer))):
                if path not in leaf.optimizers:
                    leaf.optimizers += (path,)

    def _add(self, tensor: Tensor, name: str | None) -> None:
        if nn.parameter.is_lazy(tensor) or self.find(tensor):
            return
        if memory := self._ledger.memory(tensor):
            leaf = Leaf(name, memory.serial, is_a(tensor, nn.Parameter))
            self._known[tensor._cdata] = leaf, memory


def _namespaces(positions: list[FramePosition]) -> list[tuple[Mapping[str, Any], bool]]:
    """Return the frames' variables, each with whether they are global."""
    spaces = {id(frame.f_globals): frame.f_globals for frame, _ in positions}
    found: list[tuple[Mapping[str, Any], bool]] = [(space, True) for space in spaces.values()]
    inner = (local_variables(frame) for frame, _ in positions)
    return found + [(local, False) for local in inner if id(local) not in spaces]


def parameters_in(owner: object) -> Iterator[Tensor]:
    """Yield the parameters of an optimizer or a module, and run none of the user's code."""
    for group in own_attributes(owner).get("param_groups", ()):
        yield from group["params"]
    waiting, met = [owner], set()
    while waiting:
        module: Any = waiting.pop()
        if is_a(module, nn.Module) and id(module) not in met:
            met.add(id(module))
            tables = tables_of(module)
            yield from (each for each in tables["_parameters"].values() if each is not None)
            waiting += tables["_modules"].values()
