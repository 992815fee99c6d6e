"""Takes our frames out of the user's tracebacks."""

from __future__ import annotations

from inplace_magic.source.registry import PACKAGE_FOLDER


def hide_own_frames(error: BaseException | None) -> None:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        entry = error.__traceback__
        while entry is not None and (following := entry.tb_next) is not None:
            if following.tb_frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
                entry.tb_next = following.tb_next
            else:
                entry = following
        error = error.__cause__ or error.__context__
