"""Finds the line behind an error in the table of PyTorch's restrictions."""

from __future__ import annotations

from types import FrameType

from torch import Tensor

from inplace_magic.model.events import BadWrite
from inplace_magic.model.torch_errors import (
    CACHE_MODIFIED,
    INFERENCE_USED,
    LEAF_MOVED,
    MEMORY_SWAPPED,
    NEGATIVE_SLOPE,
    OTHER_SHAPE,
    PACK_HOOK,
    SAVED_DETACHED,
    UNBATCHED_TARGET,
    Restriction,
    broken_restriction,
)
from inplace_magic.source.live_objects import is_a, own_attributes
from inplace_magic.source.variables import local_variables
from inplace_magic.trace.errors.compiler_errors import (
    compiled_library,
    read_compiler_error,
    wrapped_by_compiler,
)
from inplace_magic.trace.errors.targets import (
    describe_target,
    lacks_a_batch,
    split_traceback,
    tensors_at_hand,
)
from inplace_magic.trace.ledger import Memory
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.stack import FramePosition
from inplace_magic.trace.surroundings import copy_surroundings

_RAISED_IN_BACKWARD = (NEGATIVE_SLOPE, MEMORY_SWAPPED, SAVED_DETACHED, LEAF_MOVED)


class BadWriteReader:
    def __init__(self, parts: Parts) -> None:
        self._trace = parts.trace
        self._ledger = parts.ledger
        self._stack = parts.stack
        self._scopes = parts.scopes
        self._writes = parts.writes

    def read(self, error: BaseException) -> BadWrite | None:
        """Return the write behind `error`, or None if the error is about something else."""
        if compiled := read_compiler_error(error):
            compiled.message = str(error)
            return compiled
        if wrapped_by_compiler(error):  # From torch 2.16, the captured graph is gone by now.
            self._trace.unseen.add("compiled")
        is_from_torch = isinstance(error, RuntimeError | TypeError)
        restriction = broken_restriction(str(error)) if is_from_torch else None
        if restriction is None:
            return self.read(error.__cause__) if error.__cause__ else None
        positions, below = split_traceback(self._stack, error)
        visit = self._stack.revisit(positions, self._ledger.time)
        if restriction is OTHER_SHAPE and positions and lacks_a_batch(visit.site, positions[-1][0]):
            restriction = UNBATCHED_TARGET
        bad_write = self._earlier_write(restriction, below)
        if bad_write is None:
            bad_write = BadWrite(
                restriction, visit, compiled_library(error) or self._scopes.library(below)
            )
        bad_write.noticed, bad_write.message = visit, str(error)
        bad_write.scope = self._scopes.everything(positions)
        bad_write.has_rules = restriction.needs_target
        if positions:
            self._add_evidence(bad_write, positions, below)
        return bad_write

    def _add_evidence(
        self, bad_write: BadWrite, positions: list[FramePosition], below: list[FrameType]
    ) -> None:
        """Add what the frames of the traceback tell, for the finding and for the rules."""
        frame = positions[-1][0]
        if bad_write.restriction is INFERENCE_USED:
            self._find_inference_tensor(bad_write, frame, below)
        if bad_write.has_rules:
            bad_write.surroundings = copy_surroundings(positions, self._ledger)
        if bad_write.restriction.needs_target:
            describe_target(bad_write, frame, below, self._ledger, self._trace)

    def _earlier_write(self, restriction: Restriction, below: list[FrameType]) -> BadWrite | None:
        """Return the write to blame, for an error that PyTorch raises only on a later line."""
        if restriction in _RAISED_IN_BACKWARD:
            return self._writes.suspects.get(restriction) or BadWrite(restriction)
        if restriction is PACK_HOOK:
            return BadWrite.by(self._writes.latest, restriction)
        if restriction is not CACHE_MODIFIED:
            return None
        memory = self._cached_memory(below)
        if memory is None:
            return BadWrite(restriction)
        bad_write = BadWrite.by(memory.last_write, restriction)
        bad_write.origin = memory.born
        return bad_write

    def _find_inference_tensor(
        self, bad_write: BadWrite, frame: FrameType, below: list[FrameType]
    ) -> None:
        for tensor in tensors_at_hand(bad_write.visit.site, frame, below):
            if tensor.is_inference() and (memory := self._ledger.memory(tensor)):
                bad_write.memory, bad_write.origin = memory.serial, memory.born
                bad_write.has_rules = not self._trace.is_light
                return

    def _cached_memory(self, below: list[FrameType]) -> Memory | None:
        """The entry of the cache is the object whose method raised."""
        entry = local_variables(below[0]).get("self") if below else None
        tensors = (value for value in own_attributes(entry).values() if is_a(value, Tensor))
        return next(map(self._ledger.known_memory, tensors), None)
