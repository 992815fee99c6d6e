"""Shows a report as one output: HTML with plain text in a notebook, coloured text in a terminal."""

from __future__ import annotations

import sys
import time

from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle

from inplace_magic.render.text import as_text
from inplace_magic.report import Report

QUIET_SECONDS = 1.5


class Display:
    def __init__(self) -> None:
        self._is_notebook = hasattr(get_ipython(), "kernel")
        self._began = time.monotonic()
        self._handle: DisplayHandle | None = None

    def show_progress(self, words: str) -> None:
        """Say what a long verification is doing. In a notebook the report later replaces this."""
        if time.monotonic() - self._began < QUIET_SECONDS:
            return
        if self._is_notebook:
            self._publish({"text/plain": f"verifying: {words} …"})
        else:
            print(f"verifying: {words} …", flush=True)

    def show(self, report: Report) -> None:
        if self._is_notebook:
            self._publish(report._repr_mimebundle_())
        else:
            print(as_text(report, sys.stdout), end="", flush=True)

    def _publish(self, bundle: dict[str, str]) -> None:
        if self._handle is None:
            self._handle = DisplayHandle()
            self._handle.display(bundle, raw=True)
        else:
            self._handle.update(bundle, raw=True)
