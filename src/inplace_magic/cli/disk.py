"""The editing of the user's files lives in `rewrite/disk.py`."""

from inplace_magic.rewrite.disk import CannotApply, EditedFile, apply, back_out

__all__ = ["CannotApply", "EditedFile", "apply", "back_out"]
