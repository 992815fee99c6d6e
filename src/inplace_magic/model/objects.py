"""Holds a plain copy of what the user's names led to when a fault showed, and of the graph.

Nothing here is one of the user's objects. Installed modules, classes and functions stand for
themselves, since they outlive any check.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from inplace_magic.model.timeline import Backward, TensorInfo, Visit
from inplace_magic.source.document import Document, Function


@dataclass(slots=True, eq=False)
class GraphNode:
    """A GraphNode is the copy of an autograd node. Its `children` get gradients from it."""

    name: str
    children: list[GraphNode] = field(default_factory=list)
    leaf: int | None = None  # the memory that it accumulates a gradient for
    is_parameter: bool = False  # that leaf is an `nn.Parameter`
    made: Visit | None = None  # None for views, and for what was not observed
    saves: bool = False
    used_by: Backward | None = None
    is_faulty: bool = False  # freed, or holding a stale tensor


def nodes_below(starts: Iterable[GraphNode], stop_at: Iterable[GraphNode] = ()) -> set[GraphNode]:
    """Return `starts` and all that they lead to, without entering `stop_at`."""
    stops, reached, waiting = set(stop_at), set(), list(starts)
    while waiting:
        node = waiting.pop()
        if node not in reached and node not in stops:
            reached.add(node)
            waiting += node.children
    return reached


def leaves_below(starts: Iterable[GraphNode], stop_at: Iterable[GraphNode] = ()) -> frozenset[int]:
    return frozenset(n.leaf for n in nodes_below(starts, stop_at) if n.leaf is not None)


@dataclass(slots=True, eq=False)
class TensorObject:
    """A TensorObject is the copy of a tensor, without its values."""

    info: TensorInfo
    node: GraphNode | None = None  # of its base, if it is a view
    has_gradient_graph: bool = False  # its `.grad` came from `create_graph=True`


@dataclass(frozen=True, slots=True)
class Constant:
    """A constant is an immutable built-in value, such as a number or a text."""

    value: Hashable


@dataclass(frozen=True, slots=True)
class Installed:
    """This module, class or function is not the user's own, and stands for itself."""

    value: Hashable


@dataclass(slots=True, eq=False)
class UserFunction:
    """A UserFunction is a function whose source can be read, with the variables it can see."""

    document: Document
    node: Function
    namespace: int
    closure: dict[str, Object] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Method:
    """A method is a function that is bound to its `owner`."""

    function: UserFunction | Installed
    owner: Object


@dataclass(slots=True, eq=False)
class Instance:
    """An instance is a container, a model, an optimizer, a user's class or module, or the like."""

    class_name: str
    bases: tuple[type, ...]  # its installed classes, nearest first
    user_class: Instance | None = None
    attributes: dict[str, Object] = field(default_factory=dict)
    items: dict[Hashable, Object] = field(default_factory=dict)  # an optimizer's: its parameters
    buffers: frozenset[str] = frozenset()
    fields: tuple[str, ...] = ()  # of a named tuple
    is_class: bool = False
    complete: bool = True

    def is_a(self, *kinds: type) -> bool:
        return not self.is_class and any(issubclass(base, kinds) for base in self.bases)

    def members(self) -> Iterator[Object]:
        yield from self.attributes.values()
        yield from self.items.values()


@dataclass(frozen=True, slots=True)
class Opaque:
    """Nothing is known of this object."""


Object = TensorObject | Constant | Installed | UserFunction | Method | Instance | Opaque
OPAQUE = Opaque()


@dataclass(slots=True, eq=False)
class Surroundings:
    """The surroundings of a fault are the copied variables of the frames in which it showed.

    Rewrite rules read them to learn what a name in the source stands for. `namespaces` holds the
    globals, by the id that a site or a function gives. `complete` is False if the budget ran out.
    """

    namespaces: dict[int, dict[str, Object]] = field(default_factory=dict)
    frames: list[dict[str, Object]] = field(default_factory=list)  # locals, outermost first
    everything: list[Object] = field(default_factory=list)
    roots: list[GraphNode] = field(default_factory=list)  # of the backward pass, if there was one
    complete: bool = True
