"""These classes live in `dispatch` and `frames`, from where new code imports them."""

from inplace_magic.analysis.dispatch import LayerCall, LibraryCall, Operation
from inplace_magic.analysis.frames import Callee, UserCall

__all__ = ["Callee", "LayerCall", "LibraryCall", "Operation", "UserCall"]
