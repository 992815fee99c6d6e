"""`%%autograd_check`, `%autograd_check` and `%autograd_fix`."""

from __future__ import annotations

import linecache
import sys
from argparse import Namespace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from inplace_magic.check import GROUPINGS, last_report
from inplace_magic.notebook import cells
from inplace_magic.notebook.execution import THIS_CELL, Execution
from inplace_magic.render.layout import visible
from inplace_magic.render.patch import unified_diff


@magics_class
class AutogradMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.execution = Execution(shell)

    @magic_arguments(name="%autograd_check")
    @argument(
        "--verify",
        action="store_true",
        help="Try the rewrite and compare its gradients with a reference. This undoes the cell and "
        "runs it several more times, so outside effects such as network calls and appends to a "
        "log are repeated. Your variables end as the one real run left them, and a trial stops "
        "before it would change a file that the real run left alone.",
    )
    @argument(
        "--rollback",
        action="store_true",
        help="If the cell fails, put back the variables, tensors, gradients, optimizer state and "
        "hooks that it changed. The report names anything that could not be put back.",
    )
    @argument(
        "--by",
        choices=GROUPINGS,
        help="Unfold the table: every line, or the saved tensors of each line by module or by op.",
    )
    @no_var_expand
    @line_cell_magic
    def autograd_check(self, line: str, cell: str | None = None) -> None:
        """Find the in-place write that breaks a PyTorch backward pass.

        Put `%%autograd_check` on the first line of a cell. The cell runs once, as usual. The
        report names the line that wrote a tensor, the line that saved it, and a rewrite, and
        lists the views, saved tensors and version bumps of each line.

        `%autograd_check on` checks every cell and speaks only when it finds something;
        `%autograd_check off` ends that. `%autograd_fix` inserts the suggested rewrite.
        """
        word, _, flags = line.strip().partition(" ")
        if cell is not None:  # called through `run_cell_magic`, or beneath another cell magic
            self._options(line)
            self._run_nested(f"%%autograd_check {line}".rstrip() + f"\n{cell}")
        elif word == THIS_CELL:
            self.execution.check_this_cell(self._options(flags), self._calling_cell())
        elif word == "on":
            options = self._options(flags)
            if options.verify or options.rollback:
                raise UsageError(
                    "--verify and --rollback go on one cell: %%autograd_check --verify"
                )
            self.execution.watching = options
        elif (word, flags) == ("off", ""):
            self.execution.watching = None
        else:
            raise UsageError(
                "Put `%%autograd_check` first in a cell, or use `%autograd_check on` / `off`."
            )

    @no_var_expand
    @line_magic
    def autograd_fix(self, line: str) -> None:
        """Insert the last report's rewrite as a new cell, and print it.

        For a file, print a diff that `git apply` accepts. Nothing is changed or run.
        """
        report = last_report()
        if line.strip():
            raise UsageError("%autograd_fix takes no arguments.")
        if report is None:
            raise UsageError("There is no report yet: run a cell with %%autograd_check first.")
        if report.fix is None:
            reason = (
                "has advice but no certain rewrite" if report.findings else "found nothing to fix"
            )
            raise UsageError(f"The last check {reason}.")
        for change in report.fix.sources:
            if not change.is_cell:
                print(unified_diff(change), end="")
        changes = [change for change in report.fix.sources if change.is_cell]
        changes.sort(key=lambda change: (change.file == report.file, len(change.file), change.file))
        for change in changes:
            lines = (visible(text, tab="\t") for text in change.after.splitlines())
            print(f"# {change.file}, rewritten", *lines, "", sep="\n")
        self._insert([change.after.rstrip("\r\n") for change in changes])

    def _insert(self, texts: list[str]) -> None:
        shell: Any = self.shell
        if len(texts) > 1 and hasattr(shell, "kernel"):
            # `set_next_input` keeps only its last call, and each new cell goes directly below.
            for text in reversed(texts):
                payload = {"source": "set_next_input", "text": text, "replace": False}
                shell.payload_manager.write_payload(payload, single=False)
        elif texts:
            shell.set_next_input(texts[0])  # a prompt takes one; the rest are printed

    def _options(self, flags: str) -> Namespace:
        options: Namespace = parse_argstring(self.autograd_check, flags.partition("#")[0])
        return options

    def _calling_cell(self) -> str:
        shell: Any = self.shell
        frame = sys._getframe()
        while frame.f_globals is not shell.user_global_ns and frame.f_back is not None:
            frame = frame.f_back
        return "".join(linecache.getlines(frame.f_code.co_filename))

    def _run_nested(self, text: str) -> None:
        shell: Any = self.shell
        result = shell.run_cell(text)
        if error := result.error_before_exec or result.error_in_exec:
            # It has been shown already; raise it so that the outer cell fails too.
            error._render_traceback_ = list
            raise error


def load(shell: Any) -> None:
    unload(shell)
    cells.attach(shell)
    magics = AutogradMagics(shell)
    shell.register_magics(magics)
    magics.execution.install()


def unload(shell: Any) -> None:
    manager = shell.magics_manager
    magics = manager.registry.pop(AutogradMagics.__name__, None)
    if magics is not None:
        magics.execution.uninstall()
        for kind, names in magics.magics.items():
            for name in names:
                manager.magics[kind].pop(name, None)
