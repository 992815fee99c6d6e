"""Puts back what a run of a cell changed, and touches nothing else."""

from __future__ import annotations

import ast
import inspect
import io
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from inplace_magic.model.events import Trace
from inplace_magic.source.live_objects import is_a
from inplace_magic.source.variables import user_variables
from inplace_magic.torch_compat.holders import global_hook_tables
from inplace_magic.torch_compat.tensor_state import has_lost_memory
from inplace_magic.torch_compat.torch_api import storage_of, unobserved, version_of
from inplace_magic.trace.running import listening
from inplace_magic.verify.files.open_files import sparing
from inplace_magic.verify.imports import Imports
from inplace_magic.verify.outcome import CannotRun
from inplace_magic.verify.undo import mentions, reach, records
from inplace_magic.verify.undo.arrays import FORM, Arrays, is_array
from inplace_magic.verify.undo.journal import Journal
from inplace_magic.verify.undo.records import TENSOR, Record
from inplace_magic.words import listed_code

_BLIND_SPOTS = {
    "thread": "code ran in another thread",
    "process": "code ran in another process",
    "compiled": "compiled code ran",
}
_CANNOT_UNDO = "what the cell did to {} cannot be undone"
_CODE = (type, types.FunctionType, types.ModuleType)


class Undo:
    """An undo holds a `Record` of each piece of state that a cell may change, and puts them back.

    It is made before the real run, which has to take place inside `watching()`. Python objects
    are recorded at once, as far as the cell's code leads to them. The journal records tensor
    memory just before its first write. Afterwards `roll_back` undoes the real run for good, and
    `setting_aside` undoes it for the length of some trials, each of which `trial` undoes in turn.
    """

    def __init__(self, cell: ast.Module, namespace: dict[str, Any]) -> None:
        self._cell = cell
        self._namespace = namespace
        self._records: list[Record] = []
        self._real: dict[Record, Any] = {}  # what the real run left, where that differs
        self._seen: dict[int, Any] = {}
        self._kinds = records.Kinds()
        self._arrays = Arrays()
        self._journal = Journal(self._records.append, self._arrays)
        self._imports = Imports()
        self._aliases: dict[object, Tensor] = {}
        self._iterators: set[str] = set()
        self._shared: list[Record] = []  # with another thread, and so left alone
        self._unread: set[str] = set()
        self._mentioned: set[str] = set()
        self.failed: set[str] = set()  # variables that a restore did not put back
        self._take_in()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with listening(self._journal), self._imports.watching(is_trial=self._journal.is_trial):
            yield

    def obstacle(self, trace: Trace) -> str | None:
        """Say why, after the real run, the cell cannot be run again from where it began."""
        if blind_spot := _blind_spot(trace):
            return f"{blind_spot}, and what that wrote could not be undone"
        if trace.uses_earlier_graph or self._journal.has_freed_old_graph:
            return "backward uses a graph from an earlier cell, which cannot be brought back"
        reasons: list[tuple[Iterable[str], str]] = [
            (self._iterators, "{} is an iterator or holds one, which a trial would use up"),
            ((r.variable for r in self._shared), "another thread is using {}"),
            (self._beyond_undo(), _CANNOT_UNDO),
            (self._arrays.unlockable(), "{} is too large to copy, and cannot be made read-only"),
        ]
        return next((words.format(n) for found, words in reasons if (n := named(found))), None)

    def roll_back(self, trace: Trace) -> list[str]:
        """Undo the real run, and say in which ways that was partial. Names that it added stay."""
        beyond, added = self._beyond_undo(), user_variables(self._namespace)
        with unobserved():
            beyond |= {r.variable for r in self._shared if not r.holds(r.before)}
        self._restore({})
        self._namespace.update({k: v for k, v in added.items() if k not in self._namespace})
        return self._gaps(beyond, trace)

    def _gaps(self, beyond: set[str], trace: Trace) -> list[str]:
        rewound = {r.variable for r in self._records if reach.is_sequence_iterator(r.subject)}
        gaps = []
        if lost := named(beyond | self.failed):
            gaps.append(f"{lost} could not be put back")
        if iterators := named(self._iterators - rewound):
            gaps.append(f"anything taken from {iterators} is gone")
        if blind_spot := _blind_spot(trace):
            gaps.append(f"{blind_spot}, and what that wrote stays")
        if self._journal.has_freed_old_graph:
            gaps.append("backward has freed a graph from an earlier cell")
        return gaps

    @contextmanager
    def setting_aside(self) -> Iterator[None]:
        """Go back to the start for trials. Afterwards everything is as the real run left it."""
        with unobserved():
            for record in [record for record in self._records if not record.holds(record.before)]:
                self._real[record] = self._try(record, record.kind.read, record.subject)
        if unreadable := named(self.failed):
            self.failed, self._real = set(), {}
            raise CannotRun(_CANNOT_UNDO.format(unreadable))
        self._take_in(is_first=False)  # a cache may hand a trial what the real run made
        try:
            self._journal.is_trial = True
            self._restore({})
            yield
        finally:
            self._journal.is_trial = False
            self.failed = self._written_unseen()  # what else went wrong may come right now
            self._restore(self._real)
            self._real, self._aliases = {}, {}

    @contextmanager
    def trial(self) -> Iterator[set[str]]:
        """Undo the block when it ends, and yield the variables whose arrays are read-only in it."""
        try:
            files = {r.subject: r.variable for r in self._records if is_a(r.subject, io.IOBase)}
            spared = sparing((variable, file) for file, variable in files.items())
            with self.watching(), spared, self._arrays.locked() as locked:
                yield locked
        finally:
            self.failed |= self._written_unseen()
            self._restore({})

    def existed(self, tensor: Tensor) -> bool:
        return self._journal.is_old(tensor)

    def unchanged(self, tensor: Tensor) -> Tensor | None:
        """Return an alias that all trials share, if the tensor's memory was only read."""
        storage = storage_of(tensor)
        if not self._journal.is_unchanged(storage):
            return None
        start = tensor.data_ptr(), tensor.device
        key = (
            start,
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.is_conj(),
            tensor.is_neg(),
        )
        return self._aliases.setdefault(key, tensor.data)

    def variables(self) -> dict[str, Any]:
        """Return the variables that the cell mentions, or that code which it leads to does."""
        return {
            name: value for name, value in self._namespace.copy().items() if name in self._mentioned
        }

    def _take_in(self, *, is_first: bool = True) -> None:
        """Record all that the cell's code leads to and that has no record yet."""
        with unobserved():
            self._records += records.of_the_process()
            ours, theirs = self._reach(), reach.of_other_threads()
            new = [pair for key, pair in ours.found.items() if key not in self._seen]
            made = self._object_records(new, theirs, is_first)
            made += self._namespace_records(ours, theirs)
            self._file(made, theirs)
        self._mentioned |= ours.namespaces[id(self._namespace)][1]
        if is_first:
            self._unread |= ours.unexplored | self._arrays.unwatched
            self._iterators = {name for name, value in new if reach.is_used_up_by_reading(value)}

    def _object_records(
        self, new: list[tuple[str, Any]], theirs: reach.Reach, is_first: bool
    ) -> list[Record]:
        self._seen.update((id(value), value) for _, value in new)
        made = [record for pair in new for record in self._records_for(*pair, is_first)]
        arrays = [pair for pair in new if is_array(pair[1])]
        made += [Record(*pair, FORM) for pair in arrays]
        made += self._arrays.keep([pair for pair in arrays if id(pair[1]) not in theirs.found])
        return made

    def _namespace_records(self, ours: reach.Reach, theirs: reach.Reach) -> list[Record]:
        made = []
        for key, (namespace, names) in ours.namespaces.items():
            if key not in self._seen:
                self._seen[key] = namespace
                made.append(self._namespace_record(namespace, names, theirs))
        return made

    def _file(self, made: list[Record], theirs: reach.Reach) -> None:
        """Keep the records, with those apart whose subjects another thread is using."""
        for record in made:
            is_shared = id(record.subject) in theirs.found and not is_a(record.subject, _CODE)
            (self._shared if is_shared else self._records).append(record)
        self._journal.admit(record for record in made if record.kind is TENSOR)

    def _reach(self) -> reach.Reach:
        found = reach.Reach()
        found.add_code(mentions.Mentions(), self._namespace)
        for code, rebound in mentions.in_cell(self._cell):
            found.add_code(code, self._namespace, rebound)
        found.add_objects(("global hooks", table) for table in global_hook_tables())
        return found

    def _records_for(self, variable: str, value: Any, is_first: bool) -> list[Record]:
        try:
            return [Record(variable, value, kind) for kind in self._kinds.of(value)]
        except Exception:
            if is_first:
                self._unread.add(variable)
            return []

    def _namespace_record(
        self, namespace: dict[str, Any], names: set[str], theirs: reach.Reach
    ) -> Record:
        is_cells = namespace is self._namespace  # a rewrite, `exec` or a magic may bind any name
        busy = {name for home, name in theirs.assigned if home == id(namespace)}
        for name in busy & names:
            kind = records.Kind(operator.methodcaller("get", name), None, operator.is_)
            self._shared.append(Record(name, namespace, kind))

        def select(table: dict[str, Any]) -> dict[str, Any]:
            chosen = (names | user_variables(table).keys() if is_cells else names) - busy
            return {name: value for name, value in table.copy().items() if name in chosen}

        return Record(
            "its variables",
            namespace,
            records.variables(select, operator.setitem, operator.delitem),
        )

    def _beyond_undo(self) -> set[str]:
        watched = (record for record in self._records if record.kind.write is None)
        changed = {record.variable for record in watched if not record.holds(record.before)}
        unseen = self._written_unseen() | self._arrays.changed_large()
        return changed | unseen | self._unread | self._journal.missed

    def _written_unseen(self) -> set[str]:
        """Name the tensors that lost their memory, or whose version moved unannounced."""
        found = set()
        with unobserved():
            for record in self._journal.tensors.values():
                tensor, state = record.subject, record.before
                is_bumped = version_of(tensor) != state.version
                if is_bumped and not self._journal.was_announced([tensor, *state.aliases]):
                    record.before = state._replace(version=version_of(tensor))
                    self._journal.missed.add(record.variable)
                if has_lost_memory(state):
                    found.add(record.variable)
        return found | self._journal.missed

    def _restore(self, states: dict[Record, Any]) -> None:
        """Put each record back to its entry in `states`, or to the start, even if others fail."""
        while True:
            try:
                with unobserved():
                    return self._write_all(states)
            except KeyboardInterrupt:
                continue  # starting over is safe, and stopping here is not

    def _write_all(self, states: dict[Record, Any]) -> None:
        unfinished: list[tuple[Record, Any]] = []  # writes that wait for the others, by yielding
        # Newest first: where two records cover the same memory, the older one saw it unwritten.
        for record in self._records[::-1]:
            state = states.get(record, record.before)
            write = record.kind.write
            if record.holds(state):
                continue
            if write is None:
                self.failed.add(record.variable)
            elif inspect.isgenerator(rest := self._try(record, write, record.subject, state)):
                unfinished.append((record, rest))
        while unfinished:
            unfinished = [
                (record, rest)
                for record, rest in unfinished
                if self._try(record, next, rest, _DONE) is None
            ]

    def _try(self, record: Record, action: Callable[..., object], *args: Any) -> object:
        try:
            return action(*args)
        except Exception:
            self.failed.add(record.variable)
            return _DONE


_DONE = object()


def named(variables: Iterable[str]) -> str:
    """List the variables in words, or return the empty string if there are none."""
    names = sorted(set(variables))
    if any(names):
        return listed_code(list(filter(None, names)), 3)
    return "a tensor that no variable leads to" if names else ""


def _blind_spot(trace: Trace) -> str | None:
    if trace.internal_error:
        return "the trace is incomplete"
    return next((words for reason, words in _BLIND_SPOTS.items() if reason in trace.unseen), None)
