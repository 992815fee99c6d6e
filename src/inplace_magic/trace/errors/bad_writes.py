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
    PACK_HOOK,
    SAVED_DETACHED,
    Restriction,
    broken_restriction,
)
from inplace_magic.source.variables import is_a, local_variables, own_attributes
from inplace_magic.trace.errors.compiler_errors import read_compiler_error
from inplace_magic.trace.errors.targets import describe_target, split_traceback, tensors_at_hand
from inplace_magic.trace.ledger import Memory
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.surroundings import copy_surroundings

_RAISED_IN_BACKWARD = (NEGATIVE_SLOPE, MEMORY_SWAPPED, SAVED_DETACHED, LEAF_MOVED)


def read_bad_write(recorder: Recorder, error: BaseException) -> BadWrite | None:
    """Return the write behind `error`, or None if the error is about something else."""
    if compiled := read_compiler_error(error):
        compiled.message = str(error)
        return compiled
    is_from_torch = isinstance(error, RuntimeError | TypeError)
    restriction = broken_restriction(str(error)) if is_from_torch else None
    if restriction is None:
        return read_bad_write(recorder, error.__cause__) if error.__cause__ else None
    steps, below = split_traceback(recorder, error)
    visit = recorder.stack.revisit(steps, recorder.ledger.time)
    bad_write = _earlier_write(recorder, restriction, below) or BadWrite(
        restriction, visit, recorder.scopes.library(below)
    )
    bad_write.noticed, bad_write.message = visit, str(error)
    bad_write.scope = recorder.scopes.everything(steps)
    bad_write.has_rules = restriction.needs_target
    if steps and restriction is INFERENCE_USED:
        _find_inference_tensor(bad_write, recorder, steps[-1][0], below)
    if steps and bad_write.has_rules:
        bad_write.surroundings = copy_surroundings(steps, recorder.ledger)
    if steps and restriction.needs_target:
        describe_target(bad_write, recorder, steps[-1][0], below)
    return bad_write


def _earlier_write(
    recorder: Recorder, restriction: Restriction, below: list[FrameType]
) -> BadWrite | None:
    """Return the write to blame, for an error that PyTorch raises only on a later line."""
    if restriction in _RAISED_IN_BACKWARD:
        return recorder.writes.suspects.get(restriction) or BadWrite(restriction)
    if restriction is PACK_HOOK:
        return BadWrite.by(recorder.writes.latest, restriction)
    if restriction is not CACHE_MODIFIED:
        return None
    memory = _cached_memory(recorder, below)
    if memory is None:
        return BadWrite(restriction)
    bad_write = BadWrite.by(memory.last_write, restriction)
    bad_write.origin = memory.born
    return bad_write


def _find_inference_tensor(
    bad_write: BadWrite, recorder: Recorder, frame: FrameType, below: list[FrameType]
) -> None:
    for tensor in tensors_at_hand(bad_write.visit.site, frame, below):
        if tensor.is_inference() and (memory := recorder.ledger.memory(tensor)):
            bad_write.memory, bad_write.origin = memory.serial, memory.born
            bad_write.has_rules = not recorder.trace.is_light
            return


def _cached_memory(recorder: Recorder, below: list[FrameType]) -> Memory | None:
    """The entry of the cache is the object whose method raised."""
    entry = local_variables(below[0]).get("self") if below else None
    tensors = (value for value in own_attributes(entry).values() if is_a(value, Tensor))
    return next(map(recorder.ledger.known_memory, tensors), None)
