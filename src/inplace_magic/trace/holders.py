"""Private places in which PyTorch holds state that belongs to the user."""

from __future__ import annotations

from collections.abc import Iterator

from torch.nn.modules import module
from torch.optim import optimizer
from torch.utils.data import dataloader

LOADER_ITERATOR: type = dataloader._BaseDataLoaderIter


def global_hook_tables() -> Iterator[object]:
    for home in (module, optimizer):
        yield from (table for name, table in vars(home).items() if name.startswith("_global_"))
