"""Finds the line behind an error in the table of PyTorch's rules."""

from __future__ import annotations

from types import FrameType

from torch import Tensor

from inplace_magic.model.events import BadWrite, Breach, Write
from inplace_magic.model.torch_errors import (
    CACHE_MODIFIED,
    INFERENCE_USED,
    LEAF_MOVED,
    MEMORY_SWAPPED,
    NEGATIVE_SLOPE,
    PACK_HOOK,
    SAVED_DETACHED,
    Restriction,
    broken_rule,
)
from inplace_magic.source.variables import is_a, local_variables, own_attributes
from inplace_magic.trace.errors.compiler_errors import read_compiler_error
from inplace_magic.trace.errors.refusals import split_traceback, tensors_at_hand
from inplace_magic.trace.ledger import Memory
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.surroundings import copy_surroundings

_RAISED_IN_BACKWARD = (NEGATIVE_SLOPE, MEMORY_SWAPPED, SAVED_DETACHED, LEAF_MOVED)


def read_breach(recorder: Recorder, error: BaseException) -> Breach | None:
    rule = broken_rule(str(error)) if isinstance(error, RuntimeError | TypeError) else None
    if compiled := read_compiler_error(error):
        compiled.message = str(error)
        return compiled
    if rule is None:
        return read_breach(recorder, error.__cause__) if error.__cause__ else None
    steps, below = split_traceback(recorder, error)
    visit = recorder.stack.revisit(steps, recorder.ledger.time)
    breach = Breach(rule, visit, recorder.scopes.library(below))
    if rule in _RAISED_IN_BACKWARD:
        breach = recorder.writes.suspects.get(rule) or Breach(rule, None)
    elif rule is PACK_HOOK:
        breach = by_write(rule, recorder.writes.latest)
    elif rule is CACHE_MODIFIED:
        memory = _cached_memory(recorder, below)
        breach = by_write(rule, memory.last_write if memory else None)
        breach.origin = memory.born if memory else None
    elif rule is INFERENCE_USED and steps:
        tensors = tensors_at_hand(visit.site, steps[-1][0], below)
        memories = (recorder.ledger.memory(t) for t in tensors if t.is_inference())
        if memory := next(filter(None, memories), None):
            breach.memory, breach.origin = memory.serial, memory.born
    breach.noticed, breach.message = visit, str(error)
    breach.scope = recorder.scopes.everything(steps)
    if rule is INFERENCE_USED and breach.memory and not recorder.trace.is_light:
        breach.bad_write = BadWrite(rule.kind, breach.message, visit, breach.scope, breach.library)
        breach.bad_write.born = breach.origin
        breach.bad_write.surroundings = copy_surroundings(steps, recorder.ledger)
    return breach


def by_write(rule: Restriction, write: Write | None) -> Breach:
    return Breach(rule, write.visit, write.library, write.memory) if write else Breach(rule, None)


def _cached_memory(recorder: Recorder, below: list[FrameType]) -> Memory | None:
    """The entry of the cache is the object whose method raised."""
    entry = local_variables(below[0]).get("self") if below else None
    tensors = (value for value in own_attributes(entry).values() if is_a(value, Tensor))
    return next(map(recorder.ledger.known_memory, tensors), None)
