"""What the tracer saw. No event holds a tensor, a graph node or a frame."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from inplace_magic.model.objects import Surroundings
from inplace_magic.model.torch_errors import Restriction
from inplace_magic.report import FindingKind
from inplace_magic.source import expressions
from inplace_magic.source.document import Document, Located, Loop

# Who keeps a tensor for backward. PyTorch checks the version of the first two only.
Keeper = Literal["node", "checkpoint-input", "ctx", "hooks", "checkpoint"]
# How a write gets past the version counter, or "counted" if it does not.
Route = Literal["counted", "alias", "assignment", "numpy", "fused", "statistics", "uncounted"]
# What a write met. The first four say who had saved its memory; the others come on top.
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
# A way in which a run could differ without one of its clones.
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
    """When something was first seen, and the other lines that had a part in it."""

    time: int
    saver: Site | None = None
    writer: Site | None = None


class Layout(NamedTuple):
    """Where a tensor lies in its memory, in elements."""

    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    width: int = 1  # bytes per element: `z.imag` and `x.view(dtype)` count in other units

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.offset
        steps = zip(self.shape, self.stride, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in steps)


@dataclass(slots=True, eq=False)
class TensorInfo:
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
    kind: str
    in_place: bool
    name: Name | None = None

    @property
    def path(self) -> str | None:
        return self.name.path if self.name else None


@dataclass(slots=True, eq=False)
class Library:
    """The installed code between the user's line and an operation."""

    call: str
    module: ModuleInfo | None = None
    is_optimizer: bool = False
    is_torch: bool = False  # all of it is PyTorch's own
    line: tuple[str, int] | None = None  # its innermost, outside PyTorch if there is one


@dataclass(slots=True, eq=False)
class Name:
    """A way to reach an object from one frame of the stack, such as `critic.0.weight`."""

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
        """For a part of a model, `critic.0.weight` says more than `p` or `self.weight`."""
        return not self.is_global, self.root == "self", -self.path.count("."), "[" in self.path

    def visible_from(self, site: Site) -> bool:
        return self.namespace == site.namespace if self.is_global else self.level == site.level


@dataclass(slots=True, eq=False)
class Scope:
    """The user's variables at one moment."""

    tensors: list[tuple[Name, TensorInfo]] = field(default_factory=list)
    module_names: list[tuple[Name, ModuleInfo]] = field(default_factory=list)

    def aliases(self, memory: int) -> list[tuple[Name, TensorInfo]]:
        return [(name, tensor) for name, tensor in self.tensors if tensor.memory == memory]


@dataclass(slots=True, eq=False)
class Site:
    """One instruction of the user's code, reached through one chain of callers."""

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
    count: int = 0
    is_counted: bool = True  # a line of NumPy is noticed only when it changes a saved tensor
    visits: list[Visit] = field(default_factory=list)  # those that have a Detail
    successors: dict[int, Site] = field(default_factory=dict)  # seen to follow, by instruction
    circumstances: dict[Circumstance, Sighting] = field(default_factory=dict)  # of its writes
    clone_uses: dict[CloneUse, Sighting] | None = None  # None unless it is a clone

    @property
    def write_target(self) -> ast.expr | None:
        return expressions.write_target(self.node, self.torch_names)


@dataclass(slots=True, eq=False)
class Detail:
    """Kept for the first few visits of a site only, so that long loops cost no memory."""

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
    """One execution of a site."""

    site: Site
    caller: Visit | None
    time: int
    passes: tuple[int, ...]  # for each of `site.loops`, counted from 1
    detail: Detail | None = None
    saved: int = 0

    def chain(self) -> Iterator[Visit]:
        """This visit, then its callers."""
        visit: Visit | None = self
        while visit is not None:
            yield visit
            visit = visit.caller


NOT_SEEN = Visit(Site(Document("", ""), 0, None, None, (), "", None, 0, 0), None, 0, ())


@dataclass(slots=True, eq=False)
class View:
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
    visit: Visit
    time: int
    retains: bool
    restricted: bool
    accumulates: bool
    creates_graph: bool
    number: int = 0
    leaves: frozenset[int] = frozenset()
    scope: Scope | None = None  # the tensors with a history just after it, for the first few


@dataclass(slots=True, eq=False)
class Stale:
    """A saved tensor that was written to afterwards."""

    save: Save | None  # None if the forward pass was not observed
    node: str
    memory: int
    layout: Layout
    saved_version: int
    version: int
    silent: bool = False
    changed: bool | None = None
    changed_count: int | None = None


@dataclass(slots=True, eq=False)
class GraphJoin:
    """Where a backward pass enters a graph that an earlier one has been through."""

    made: Visit
    memories: tuple[int, ...]
    used_by: Backward


@dataclass(slots=True, eq=False)
class BackwardFailure:
    """A backward pass that failed or used changed values; without `backward`, one that would."""

    backward: Backward | None
    raised: Literal["modified", "freed"] | None
    scope: Scope
    stale: list[Stale] = field(default_factory=list)
    writes: dict[int, list[Write]] = field(default_factory=dict)
    views: dict[int, list[View]] = field(default_factory=dict)
    exported: dict[int, Visit] = field(default_factory=dict)  # where NumPy got each memory
    freed: list[tuple[Visit, Backward]] = field(default_factory=list)  # as the engine meets them
    freed_unseen_by: Backward | None = None  # of a part whose forward was not observed
    joins: list[GraphJoin] = field(default_factory=list)
    leaves_below_fault: frozenset[int] = frozenset()
    # Memories with changed saves that PyTorch does not check, in nodes that had not run yet.
    spoiled_unchecked: frozenset[int] = frozenset()
    written: frozenset[int] = frozenset()  # leaves that this run has updated
    message: str = ""
    count: int = 1
    surroundings: Surroundings = field(default_factory=Surroundings)

    @property
    def began(self) -> int:
        return self.backward.time if self.backward else 0


@dataclass(slots=True, eq=False)
class BadWrite:
    """A write that breaks one of PyTorch's restrictions, whether PyTorch raises for it or not."""

    restriction: Restriction
    visit: Visit = NOT_SEEN  # the line that is to blame
    library: Library | None = None
    memory: int | None = None
    origin: Visit | None = None  # where the tensor was made, or what `restriction.origin` says
    noticed: Visit | None = None  # where PyTorch raised, or a gradient was spoiled
    message: str = ""  # of the error
    scope: Scope = field(default_factory=Scope)
    has_rules: bool = False  # rewrite rules know its kind, and read the evidence below

    target: TensorInfo | None = None
    has_gradient: bool = False
    saves: list[Save] = field(default_factory=list)  # of the target's memory, still alive
    is_leaf: bool = False  # the target, or its base
    views: list[View] = field(default_factory=list)
    made_leaf: tuple[Visit, str | None] | None = None  # with the hook's name, if one did it
    earlier_write: Write | None = None
    surroundings: Surroundings = field(default_factory=Surroundings)

    @classmethod
    def by(cls, write: Write | None, restriction: Restriction) -> BadWrite:
        if write is None:
            return cls(restriction)
        return cls(restriction, write.visit, write.library, write.memory)

    @property
    def kind(self) -> FindingKind:
        return self.restriction.kind

    @property
    def born(self) -> Visit | None:
        return self.origin


@dataclass(slots=True, eq=False)
class Trace:
    sites: list[Site] = field(default_factory=list)
    backwards: list[Backward] = field(default_factory=list)  # the first few
    failures: list[BackwardFailure] = field(default_factory=list)
    bad_writes: list[BadWrite] = field(default_factory=list)
    changed_under_hooks: dict[Site, str] = field(default_factory=dict)  # what each one had kept
    error: str = ""  # the text of the RuntimeError that ended the run
    is_cut_short: bool = False  # by any exception
    last_backward_time: int = 0
    scope: Scope = field(default_factory=Scope)  # at the end
    operations: int = 0
    backward_passes: int = 0
    accumulated: set[int] = field(default_factory=set)
    stepped: set[int] = field(default_factory=set)
    unseen: set[str] = field(default_factory=set)
    uses_earlier_graph: bool = False
    has_unread_saves: bool = False  # nested, quantized or wrapped tensors
    is_light: bool = False  # from a log of writes: no saves, views, values or passes of loops
    internal_error: str | None = None

    def details(self, like: Site | None = None) -> Iterator[Detail]:
        """With `like`, those of its expression from every caller: an edit changes them all."""
        for site in self.sites:
            if like is None or site.node is like.node:
                yield from (visit.detail for visit in site.visits if visit.detail)
