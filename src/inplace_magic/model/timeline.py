"""Describes the course of a run: its sites, their visits, and what each did to which tensor."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from inplace_magic.source import expressions
from inplace_magic.source.document import Document, Located, Loop

# A keeper holds a tensor for backward. PyTorch checks the version of the first two only.
Keeper = Literal["node", "checkpoint-input", "ctx", "hooks", "checkpoint"]
# A route is how a write gets past the version counter. It is "counted" if the write does not.
Route = Literal["counted", "alias", "assignment", "numpy", "fused", "statistics", "uncounted"]
# A circumstance is what a write met. The first four say who had saved its memory.
# The others come on top of one of those.
Circumstance = Literal[
    "unsaved",
    "after backward",
    "saved",
    "saved before the check",
    "unrecorded",  # it changed a tensor of the graph, or stored one, behind autograd's back
    "in a Function",
    "in backward",
    "kept for backward",  # by a hook or a custom backward, and not as a saved tensor
]
# Each of these is a way in which a run could differ without one of its clones.
CloneUse = Literal[
    "protects a save",
    "parts a write",
    "leaves NumPy",
    "saved apart from NumPy",
    "leaves the graph",
    "changes layout",
    "has its own gradient",
    "unknown",
]


class Sighting(NamedTuple):
    """A sighting says when something was first seen, and which other lines had a part in it."""

    time: int
    saver: Site | None = None
    writer: Site | None = None


class Layout(NamedTuple):
    """A layout says where a tensor lies in its memory, counted in elements."""

    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    width: int = 1  # bytes per element: `z.imag` and `x.view(dtype)` count in other units

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.offset
        axes = zip(self.shape, self.stride, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in axes)


@dataclass(slots=True, eq=False)
class TensorInfo:
    """A TensorInfo describes one tensor at one moment. Tensors with one `memory` are aliases."""

    memory: int
    layout: Layout
    identity: int
    requires_grad: bool
    is_parameter: bool
    dtype: str
    is_plain_leaf: bool  # a leaf that requires grad
    base: int = 0  # the identity of the tensor that it is a view of, or its own
    version: int = -1


@dataclass(slots=True, eq=False)
class ModuleInfo:
    """A ModuleInfo describes one `nn.Module`, under the best name found for it so far."""

    kind: str
    in_place: bool
    name: Name | None = None

    @property
    def path(self) -> str | None:
        return self.name.path if self.name else None


@dataclass(slots=True, eq=False)
class Library:
    """A library is the installed code between the user's line and an operation."""

    call: str
    module: ModuleInfo | None = None
    is_optimizer: bool = False
    is_torch: bool = False  # all of it is PyTorch's own
    line: tuple[str, int] | None = None  # its innermost, outside PyTorch if there is one


@dataclass(slots=True, eq=False)
class Name:
    """A name is a way to reach an object from one frame, such as `critic.0.weight`."""

    path: str
    root: str
    level: int
    is_global: bool
    namespace: int

    @property
    def code(self) -> str:
        return re.sub(r"\.(\d+)", r"[\1]", self.path)

    @property
    def rank(self) -> tuple[object, ...]:
        """Sort the best name first: `critic.0.weight` says more than `p` or `self.weight`."""
        return not self.is_global, self.root == "self", -self.path.count("."), "[" in self.path

    def visible_from(self, site: Site) -> bool:
        return self.namespace == site.namespace if self.is_global else self.level == site.level


@dataclass(slots=True, eq=False)
class Scope:
    """A scope lists the tensors and modules that the user's variables led to at one moment."""

    tensors: list[tuple[Name, TensorInfo]] = field(default_factory=list)
    module_names: list[tuple[Name, ModuleInfo]] = field(default_factory=list)

    def aliases(self, memory: int) -> list[tuple[Name, TensorInfo]]:
        return [(name, tensor) for name, tensor in self.tensors if tensor.memory == memory]


@dataclass(slots=True, eq=False)
class Site:
    """A site is one instruction of the user's code, reached through one chain of callers.

    Every event happens in a visit of a site. The site itself sums up all its visits, and keeps
    only the first few, so its size does not depend on how often it runs.
    """

    document: Document
    line: int
    node: Located | None
    statement: ast.stmt | None
    loops: tuple[Loop, ...]
    function: str
    caller: Site | None
    level: int
    namespace: int
    torch_names: frozenset[str] = frozenset()
    is_loop_head: bool = False  # it fetches or tests for the last of `loops`, and so begins a pass
    count: int = 0
    is_counted: bool = True  # a line of NumPy is noticed only when it changes a saved tensor
    touches_gradients: bool = False  # so its operators take no shortcut
    visits: list[Visit] = field(default_factory=list)  # those that have a Detail
    successors: dict[int, Site] = field(default_factory=dict)  # seen to follow, by instruction
    circumstances: dict[Circumstance, Sighting] = field(default_factory=dict)  # of its writes
    last_write: int = 0  # its time
    last_early_write: int = 0  # to part of a graph that no backward had run through yet
    clone_uses: dict[CloneUse, Sighting] | None = None  # None unless it is a clone

    @property
    def write_target(self) -> ast.expr | None:
        return expressions.write_target(self.node, self.torch_names)


@dataclass(slots=True, eq=False)
class Detail:
    """A detail records what one visit read, made, saved and wrote.

    Only the first few visits of a site get one, so that long loops cost no memory.
    """

    values: dict[ast.expr, TensorInfo]
    owner: ModuleInfo | None
    operations: int = 0
    views: list[View] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    read: set[int] = field(default_factory=set)
    born: set[int] = field(default_factory=set)
    result: TensorInfo | None = None
    result_is_value: bool = False  # the expression surely evaluates to `result`
    direct: bool = True  # no installed Python code ran in between
    records: bool = False  # it added to a graph
    hides_saves: bool = False  # it saved more than `saves` can list
    # The variables that lie in each memory that it viewed.
    holders: dict[int, list[tuple[str, TensorInfo]]] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Visit:
    """A visit is one execution of a site."""

    site: Site
    caller: Visit | None
    time: int
    passes: tuple[int, ...]  # for each of `site.loops`, counted from 1
    detail: Detail | None = None
    saved: int = 0  # how many tensors it has saved so far

    def chain(self) -> Iterator[Visit]:
        """Yield this visit, and then its callers."""
        visit: Visit | None = self
        while visit is not None:
            yield visit
            visit = visit.caller


NOT_SEEN = Visit(Site(Document("", ""), 0, None, None, (), "", None, 0, 0), None, 0, ())


@dataclass(slots=True, eq=False)
class View:
    """An operator or a custom Function returned `results`, which are views of `source`."""

    visit: Visit
    time: int
    operation: str
    source: TensorInfo
    results: list[TensorInfo]
    grad_enabled: bool
    library: Library | None = None
    by_function: bool = False


@dataclass(slots=True, eq=False)
class Save:
    """A tensor was kept for backward, by a graph node or by another `keeper`."""

    visit: Visit
    time: int
    ordinal: int  # among the saves of its visit
    node: str
    slot: str
    keeper: Keeper
    memory: int
    layout: Layout
    identity: int
    version: int
    library: Library | None


@dataclass(slots=True, eq=False)
class Write:
    """A tensor was changed in place."""

    visit: Visit
    time: int
    operation: str
    memory: int
    layout: Layout
    identity: int
    version: int  # before the write
    route: Route
    bumps: int = 1
    hit: Site | None = None  # a line whose saved tensor lay in this memory
    outcome: Circumstance = "unsaved"
    library: Library | None = None
    scope: Scope | None = None


@dataclass(slots=True, eq=False)
class Backward:
    """A backward pass began, through `backward()` or `torch.autograd.grad`."""

    visit: Visit
    time: int
    retains: bool
    restricted: bool  # to some inputs
    accumulates: bool
    creates_graph: bool
    number: int = 0
    leaves: frozenset[int] = frozenset()
    scope: Scope | None = None  # the tensors with a history just after it, for the first few
