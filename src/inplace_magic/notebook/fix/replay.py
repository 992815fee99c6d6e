"""Picks the statements of earlier cells that have to run again before a cell can."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from inplace_magic.notebook.fix.history import History, PastStatement
from inplace_magic.source.document import Document
from inplace_magic.source.live_objects import is_a
from inplace_magic.source.names import loop_variables
from inplace_magic.torch_compat.torch_api import storage_of
from inplace_magic.words import listed_code

_DATA = (Tensor, int, float, str, type(None), tuple, list, dict, set)


class Replay:
    """A replay is a set of past statements to run before `cell`. It starts empty.

    A statement that trains, saves or deletes is never among them: it goes into `left_out`, with
    what it does. Data, settings and models keep their present values unless they are asked for.
    """

    def __init__(self, history: History, cell: Document) -> None:
        self._history = history
        self._cell = cell
        self._chosen: set[PastStatement] = set()
        self._doubts: list[str] = []
        self.left_out: dict[PastStatement, str] = {}

    @property
    def steps(self) -> list[PastStatement]:
        return [past for past in self._history.steps if past in self._chosen]

    @property
    def remade(self) -> set[str]:
        return set().union(*(past.binds for past in self._chosen))

    def remake(self, name: str, before: PastStatement | None = None) -> None:
        """Add what gave a variable its value, as it is now or as it was `before` a statement."""
        for past in self._history.life_of(name, before):
            self._add(past)

    def rebuild(self, starts: Collection[PastStatement]) -> None:
        """Add the statements, and the later ones that hold on to what they make or set it up."""
        history = self._history
        needed = history.lineage(self._cell)
        renewed: set[str] = set()
        for past in history.steps:
            holds_old = past in needed and not renewed.isdisjoint(history.inputs(past.statement))
            if past in starts or (holds_old and self._carries_on(past)):
                self._add(past)
            if past in self._chosen:
                renewed |= past.binds | history.writes(past)
            elif past not in self.left_out:
                renewed -= past.binds

    def add_causes(self) -> None:
        """Add what has since written to the tensors of the chosen statements, or freed a graph."""
        history, steps = self._history, self.steps
        used = set().union(*(history.inputs(past.statement) | past.binds for past in steps))
        weights = set().union(*map(history.weights, used))
        graphs = {name for name in used if history.holds_graph(name)}
        tensors = self._sharing_memory(used)
        first = next((p for p in steps if history.computes(p)), None)
        for past in history.steps[history.steps.index(first) + 1 :] if first else ():
            inputs, consequences = history.inputs(past.statement), history.consequences(past)
            if any(history.holds_graph(name) for name in past.binds) and inputs & graphs:
                graphs |= past.binds
            if self._changes_weights(past, weights):
                self.left_out[past] = consequences.lasting_effect or "changes weights"
            elif data := self._data_in_use(past, tensors):
                self.left_out[past] = f"changes {listed_code(data)}"
            elif history.alters(past) & tensors or (consequences.runs_backward and inputs & graphs):
                self._add(past)

    def side_effects(self) -> Iterator[str]:
        """Say what the statements do besides their purpose."""
        if models := self._models_built():
            yield f"This builds {listed_code(models)} anew, so the weights start over."
        yield from dict.fromkeys(self._doubts)
        last_makers = {name: past for past in self.steps for name in past.binds}
        for name, past in last_makers.items():
            now = self._history.maker_of(name) or past
            if not past.is_like(now) and name not in loop_variables(now.statement):
                yield f"This replaces the newer `{name}` of {now.cell.name}."

    def _add(self, past: PastStatement) -> None:
        if past in self._chosen or past in self.left_out:
            return
        if effect := self._history.consequences(past).lasting_effect:
            self.left_out[past] = effect
            return
        self._chosen.add(past)
        for name in sorted(self._history.inputs(past.statement)):
            if maker := self._history.maker_of(name, past):
                self._provide(name, maker, past)

    def _provide(self, name: str, maker: PastStatement, user: PastStatement) -> None:
        """See to it that `user` finds the variable as it did the first time, or say why not."""
        history = self._history
        if maker in self._chosen or maker.defines:
            return
        is_replaced = not maker.is_like(history.maker_of(name) or maker)
        was_computed = is_replaced and history.computes(maker) and not history.is_trainable(name)
        if name not in history.variables or history.holds_graph(name) or was_computed:
            self.remake(name, user)
        elif name in history.adds_to(user):
            self._start_over(name, user)
        elif is_replaced and name not in user.binds:
            self._doubts.append(
                f"`{name}` has been assigned again since {user.cell.name} used it. "
                "This takes it as it is now."
            )

    def _start_over(self, name: str, user: PastStatement) -> None:
        """Make anew what `user` adds to, unless that would drop weights or others' results."""
        history = self._history
        maker, *changes = history.life_of(name)
        is_its_own = all(past.cell in (user.cell, maker.cell) for past in changes)
        if is_its_own and not history.builds_weights(maker):
            self.remake(name, user)
            if is_a(history.variables[name], Tensor):
                self._doubts.append(f"This makes `{name}` anew, so as not to change it twice.")
        else:
            self._doubts.append(f"The part from {user.cell.name} changes `{name}` a second time.")

    def _carries_on(self, past: PastStatement) -> bool:
        """Tell whether it makes or sets up more than data, and so leaves results alone."""
        history = self._history
        if history.consequences(past).lasting_effect:
            return history.consequences(past).lasting_effect == "trains"
        if any(map(self._is_data, history.writes(past))):
            return False
        made = past.binds - loop_variables(past.statement)
        return not all(map(self._is_data, made | history.alters(past)))

    def _is_data(self, name: str) -> bool:
        history = self._history
        is_plain = is_a(history.variables.get(name, ...), _DATA)
        return is_plain and not history.is_trainable(name) and not history.holds_graph(name)

    def _changes_weights(self, past: PastStatement, weights: set[int]) -> bool:
        history = self._history
        if history.consequences(past).lasting_effect == "trains":
            names = history.inputs(past.statement)
        else:
            names = history.overwrites_weights(past)
        return any(history.weights(name) & weights for name in names)

    def _data_in_use(self, past: PastStatement, tensors: set[str]) -> list[str]:
        """Return the data that it adds to, if making that anew would part it from other data."""
        history = self._history
        data = filter(self._is_data, history.adds_to(past) & tensors - self.remade)
        others = [each for each in history.steps if each.binds and each not in self._chosen]
        return sorted(
            name for name in data if any(name in history.inputs(each.statement) for each in others)
        )

    def _sharing_memory(self, names: Iterable[str]) -> set[str]:
        """Return the variables among `names` that hold tensors, and all views of those."""
        history = self._history
        tensors = {name: each for name, each in history.variables.items() if is_a(each, Tensor)}
        storages = {id(storage_of(tensors[name])) for name in names if name in tensors}
        views = {name for name, each in tensors.items() if id(storage_of(each)) in storages}
        return views | set(filter(history.holds_graph, names))

    def _models_built(self) -> list[str]:
        """Name each new weight once: a model speaks for its layers and for lists of its weights."""
        history = self._history
        built = {
            name
            for past in filter(history.builds_weights, self.steps)
            for name in past.binds | history.writes(past)
            if not is_a(history.variables.get(name), (Optimizer, LRScheduler))
        }

        def size(name: str) -> tuple[int, bool, str]:
            return (
                -len(history.weights(name)),
                not is_a(history.variables.get(name), nn.Module),
                name,
            )

        named: list[str] = []
        for name in sorted(built, key=size):
            if history.weights(name).difference(*map(history.weights, named)):
                named.append(name)
        return sorted(named)
