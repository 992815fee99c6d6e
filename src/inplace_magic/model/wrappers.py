"""Knows the wrappers around a model that write on their own account: FSDP, DDP and the compiler."""

from __future__ import annotations

from inplace_magic.model.timeline import Library, Write

# A library's `call` starts with these.
FSDP = "FSDP"
COMPILED = "torch.compile"


def compiled(function: str) -> Library:
    return Library(f"{COMPILED}({function})")


def is_refill(write: Write) -> bool:
    """FSDP frees a weight between its uses, and fills the same storage again before each."""
    return write.library is not None and write.library.call == FSDP


def is_ddp(library: Library | None) -> bool:
    """DDP writes in the forward pass only to copy the buffers of rank 0."""
    return library is not None and library.call.endswith("DistributedDataParallel")
