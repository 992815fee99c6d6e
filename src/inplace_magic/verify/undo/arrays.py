"""Records of NumPy arrays. Nothing announces a write to one, so it is kept before the run.

Only small arrays are copied. Of a large one there is a checksum, to tell whether the real run
changed it, and it is read-only during trials.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from inplace_magic.source.live_objects import is_a
from inplace_magic.torch_compat.raw_memory import is_accessible
from inplace_magic.verify.undo.records import Accessor, Record

MAX_COPIED_BYTES = 1 << 27  # in all
MAX_SUMMED_BYTES = 1 << 34


class Arrays:
    """Keeps the arrays that a cell can lead to, the smallest first, until the room is used up.

    An owner is the array that holds the memory of some views. It is kept once for all of them.
    """

    def __init__(self) -> None:
        self._copied: list[Record] = []
        self._summed: list[Record] = []
        self._large: list[tuple[str, Any]] = []  # each owner before its views
        self._is_copied: dict[int, bool] = {}  # by the id of each owner
        self._room = MAX_COPIED_BYTES
        self.unwatched: set[str] = set()

    def keep(self, arrays: list[tuple[str, Any]]) -> Iterator[Record]:
        for variable, array in sorted(arrays, key=lambda pair: _owner(pair[1]).nbytes):
            owner = _owner(array)
            if not (array.flags.writeable or owner.flags.writeable) or not _is_there(owner):
                continue
            if id(owner) not in self._is_copied:
                self._is_copied[id(owner)] = owner.dtype.hasobject or self._take_room(owner.nbytes)
                yield from self._keep_owner(variable, owner)
            if not self._is_copied[id(owner)] and array is not owner:
                self._large.append((variable, array))

    def changed_large(self) -> set[str]:
        return {record.variable for record in self._summed if not record.holds(record.before)}

    def unlockable(self) -> set[str]:
        """Return the variables with a large array that NumPy would not make writeable again.

        NumPy refuses that when it does not know who owns the memory.
        """
        found = set()
        for variable, array in self._large:
            try:
                array.flags.writeable = array.flags.writeable
            except ValueError:
                found.add(variable)
        return found

    @contextmanager
    def locked(self) -> Iterator[set[str]]:
        """Make the large arrays read-only for the block, and give the variables that hold them."""
        locking = [array for _, array in self._large if array.flags.writeable]
        try:
            for array in locking:
                array.flags.writeable = False
            yield {variable for variable, _ in self._large}
        finally:
            for array in locking:
                array.flags.writeable = True

    def is_in_large(self, start: int, end: int) -> bool:
        return any(_overlaps(record.subject, start, end) for record in self._summed)

    def has_changed(self, start: int, end: int) -> bool:
        records = (record for record in self._copied if _overlaps(record.subject, start, end))
        return not all(record.holds(record.before) for record in records)

    def _take_room(self, size: int) -> bool:
        fits = size <= self._room
        if fits:
            self._room -= size
        return fits

    def _keep_owner(self, variable: str, owner: Any) -> Iterator[Record]:
        plain = _plain(owner)
        if self._is_copied[id(owner)]:
            self._copied.append(Record(variable, plain, _CONTENT))
            yield self._copied[-1]
        elif owner.nbytes > MAX_SUMMED_BYTES:
            self.unwatched.add(variable)
        else:
            self._summed.append(Record(variable, plain, _CHECKSUM))
            self._large.append((variable, owner))


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and is_a(value, numpy.ndarray)


def _plain(array: Any) -> Any:
    """Return a view of our own, whose shape and flags the run cannot change."""
    ndarray = sys.modules["numpy"].ndarray
    return ndarray.view(array, ndarray)


def _owner(array: Any) -> Any:
    """Return the outermost array in whose memory `array` lies."""
    owner = holder = array
    while is_array(holder) or type(holder).__name__ == "DummyArray":  # as `as_strided` makes
        if is_array(holder):
            owner = holder
        holder = holder.base
    return owner


def _bounds(array: Any) -> tuple[int, int]:
    start = end = array.__array_interface__["data"][0]
    for size, step in zip(array.shape, array.strides, strict=True):
        start, end = start + min(0, (size - 1) * step), end + max(0, (size - 1) * step)
    return start, end + array.itemsize


def _overlaps(array: Any, start: int, end: int) -> bool:
    first, last = _bounds(array)
    return first < end and start < last


def _is_there(array: Any) -> bool:
    """Tell whether the array has memory to read. A closed memory map has none."""
    return bool(array.nbytes) and (array.flags.owndata or is_accessible(*_bounds(array)))


def _checked(array: Any) -> Any:
    if not _is_there(array):
        raise ValueError("its memory is gone")
    return array


def _checksum(array: Any) -> int:
    numpy, total = sys.modules["numpy"], 0
    flags = ["external_loop", "buffered"]
    for chunk in numpy.nditer(_checked(array), flags, buffersize=1 << 18):
        total = zlib.crc32(chunk.tobytes(), total)
    return total


def _write_form(array: Any, form: tuple[Any, ...]) -> None:
    for name, value in zip(("dtype", "shape"), form, strict=False):
        if getattr(array, name) != value:
            setattr(array, name, value)
    array.flags.writeable = form[2]


FORM = Accessor(lambda array: (array.dtype, array.shape, array.flags.writeable), _write_form)
_CHECKSUM = Accessor(_checksum, None)
_CONTENT = Accessor(
    lambda array: _checked(array).copy(),
    lambda array, content: _checked(array).__setitem__(..., content),
    holds=lambda array, content: _checked(array).tobytes() == content.tobytes(),
)
