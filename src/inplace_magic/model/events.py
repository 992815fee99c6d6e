"""Describes the faults that the tracer saw, and the trace that holds them with the timeline."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from inplace_magic.model.flow import Flow
from inplace_magic.model.lending import Lending
from inplace_magic.model.objects import Surroundings
from inplace_magic.model.timeline import (
    NOT_SEEN,
    Backward,
    Detail,
    Layout,
    Library,
    Save,
    Scope,
    Site,
    TensorInfo,
    View,
    Visit,
    Write,
)
from inplace_magic.model.torch_errors import Restriction
from inplace_magic.report import FindingKind


@dataclass(slots=True, eq=False)
class Stale:
    """A saved tensor was written to before backward had used it."""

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
    """A backward pass enters, at this node, a graph that an earlier one has been through."""

    made: Visit
    memories: tuple[int, ...]
    used_by: Backward


@dataclass(slots=True, eq=False)
class BackwardFailure:
    """A backward pass failed, or used changed values.

    It lists every stale or freed part of the graph that the pass would have reached, and not only
    the one that PyTorch raised for. `backward` is None if no pass has been seen to run into them.
    If the fault `is_passed`, the pass got the old values, and `raised` says what it was spared.
    """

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
    is_behind_update: bool = False  # a leaf below the fault was updated after that part was built
    message: str = ""
    count: int = 1
    is_passed: bool = False
    repeats: dict[Site, int] = field(default_factory=dict)  # of a passed fault, for each writer
    surroundings: Surroundings = field(default_factory=Surroundings)

    @property
    def began(self) -> int:
        return self.backward.time if self.backward else 0


@dataclass(slots=True, eq=False)
class BadWrite:
    """A write broke one of PyTorch's restrictions, whether PyTorch raised for it or not."""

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


@dataclass(slots=True, eq=False)
class Trace:
    """A trace holds all that one check saw, and is all that the later stages know of the run.

    Its `sites` lead to the visits and their events, from which the table is made. Its `failures`
    and `bad_writes` become findings. The remaining fields sum up the run and name its blind spots.
    """

    sites: list[Site] = field(default_factory=list)
    backwards: list[Backward] = field(default_factory=list)  # the first few
    failures: list[BackwardFailure] = field(default_factory=list)
    bad_writes: list[BadWrite] = field(default_factory=list)
    flow: Flow = field(default_factory=Flow)
    lending: Lending | None = None  # if the check was to keep going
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

    @property
    def has_passed_errors(self) -> bool:
        """Tell whether the run went on where PyTorch would have raised."""
        return any(failure.is_passed and failure.raised for failure in self.failures)

    def details(self, like: Site | None = None) -> Iterator[Detail]:
        """Yield all details, or only those of the expression at `like`, from every caller."""
        for site in self.sites:
            if like is None or site.node is like.node:
                yield from (visit.detail for visit in site.visits if visit.detail)
