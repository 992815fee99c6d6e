"""Words for the views and writes that FSDP, DDP and `torch.compile` make."""

from __future__ import annotations

from collections.abc import Iterable

from inplace_magic.model.timeline import Library
from inplace_magic.model.wrappers import COMPILED, is_ddp

_NEW_TENSOR = "Compute a new tensor, as in `x = x + y`, or drop `inplace=True`."
# For each Function that PyTorch's error may name: where the view came from, why, and the way round.
WRAPPERS_VIEWS = {
    "RegisterPostBackwardFunction": (
        "is an input of a module that FSDP shards",
        "FSDP waits for the gradient of a sharded module's inputs, and a write would bypass it.",
        _NEW_TENSOR,
    ),
    "RegisterPreBackwardFunction": (
        "is an output of a module that FSDP shards",
        "FSDP waits for the gradient of a sharded module's outputs, and a write would bypass it.",
        _NEW_TENSOR,
    ),
    "_DDPSink": (
        "is an output of `DistributedDataParallel`",
        "With `find_unused_parameters` or `static_graph`, DDP waits for the gradient of the "
        "model's outputs, and a write would bypass it.",
        _NEW_TENSOR,
    ),
}


def wrapper_notes(libraries: Iterable[Library | None]) -> list[str]:
    """Explain the writes that one of the wrappers made, or hid, and give the way round."""
    return list(dict.fromkeys(filter(None, map(_note, libraries))))


def _note(library: Library | None) -> str | None:
    if is_ddp(library):
        return (
            "`DistributedDataParallel` copies the buffers of rank 0 over the model's before each "
            "forward pass. Build it with `broadcast_buffers=False` (in a newer PyTorch, "
            "`forward_sync_buffers=False`), or run one forward pass on the joined inputs."
        )
    if library and library.call.startswith(COMPILED):
        return (
            f"The write is inside `{library.call}`. To see its line, run the check once without "
            "compiling."
        )
    return None
