"""Words a short note for the traceback of an in-place error in a cell that was not checked."""

from __future__ import annotations

from inplace_magic.diagnose.names import operation_name
from inplace_magic.model.torch_errors import FREED, MODIFIED, broken_restriction, refused_kind
from inplace_magic.torch_compat.torch_api import message_of
from inplace_magic.trace.errors.unchecked import WrittenTensor, find_written_tensor
from inplace_magic.words import quoted


def fact_about(error: BaseException | None) -> str | None:
    """Say what happened, if this is an error that a check can explain."""
    message = message_of(error)
    if error is None or not message:
        return None
    if MODIFIED in message:
        tensor = _words(find_written_tensor(error))
        fact = f"{tensor} was changed in place, but backward still needs its old values."
    elif refused_kind(message):
        fact = f"PyTorch refused an in-place write to {_words(find_written_tensor(error))}."
    elif FREED in message:
        fact = "this backward ran into a graph that an earlier one has freed."
    elif broken_restriction(message):
        fact = "this error comes from an in-place operation."
    else:
        return None
    return fact


def _words(tensor: WrittenTensor) -> str:
    if tensor.name or not tensor.node:
        return quoted(tensor.name)
    role = "the result" if tensor.is_result else "an input"
    shape = "×".join(map(str, tensor.shape or ())) or "one number"
    return f"{role} of {operation_name(tensor.node)} ({shape})"
