"""`%%autograd_check`, `%autograd_check` and `%autograd_fix`."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from inplace_magic.check import GROUPINGS
from inplace_magic.notebook import cells
from inplace_magic.notebook.cell_text import THIS_CELL
from inplace_magic.notebook.execution import Execution
from inplace_magic.notebook.fix import fix_magic
from inplace_magic.notebook.fix.offer import Offer
from inplace_magic.verify.files.backup import left_over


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
        "--keep-going",
        action="store_true",
        help="Run on past each fault, with the gradients of the code as written, and report all "
        "faults at the end.",
    )
    @argument(
        "--by",
        choices=GROUPINGS,
        help="Unfold the table: every line, or the saved tensors of each line by module or by op.",
    )
    @argument(
        "--light",
        action="store_true",
        help="Only log the writes, which costs little. It names the writing line when PyTorch "
        "raises, but gives no table and no rewrite, and misses silent writes.",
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
        words = line.partition("#")[0].split()
        word = next((each for each in words if each in (THIS_CELL, "on", "off")), None)
        flags = " ".join(each for each in words if each != word)
        if cell is not None:  # called through `run_cell_magic`, or beneath another cell magic
            self._options(line)
            self._run_nested(f"%%autograd_check {line}".rstrip() + f"\n{cell}")
        elif word == THIS_CELL:
            self.execution.check_this_cell(self._options(flags))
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

    @magic_arguments(name="%autograd_fix")
    @argument("choice", nargs="?", type=int, metavar="N", help="Take choice N, and not the fix.")
    @argument(
        "--apply",
        action="store_true",
        help="Put edited functions and methods into the live objects, which keep their weights.",
    )
    @argument(
        "--write",
        action="store_true",
        help="Do as --apply, and also make the edit in your .py files.",
    )
    @argument(
        "--update",
        nargs="+",
        metavar="NAME",
        help="Give existing objects the present code of a class, a function or a .py file. The "
        "inserted cell uses this, so that a model keeps its weights.",
    )
    @no_var_expand
    @line_magic
    def autograd_fix(self, line: str) -> None:
        """Insert the last report's rewrite as one new cell, and print it.

        The cell gives your live objects the edited definitions, and runs the checked cell again.
        For a file, a diff is printed. Without a flag, nothing is changed or run. After an error
        that no full check has seen, the cell holds what is needed to check it.
        """
        options = parse_argstring(self.autograd_fix, line.partition("#")[0])
        shell_cells = cells.attach(self.shell)
        if options.update:
            self.execution.update(options.update)
            return
        offer = self._offer()
        if offer.needs_check and not (options.choice and offer.has_rewrites):
            fix_magic.insert_check(offer, shell_cells)
            return
        fix = fix_magic.chosen(offer.report, options.choice)
        command = f"%autograd_fix {options.choice or ''}".strip()
        if options.apply or options.write:
            fix_magic.apply(offer, fix, shell_cells, command, writes=options.write)
        else:
            fix_magic.insert(offer, fix, shell_cells, command)

    def _offer(self) -> Offer:
        if offer := self.execution.offer:
            return offer
        if self.execution.watching:
            raise UsageError(
                "No cell has had a finding since `%autograd_check on`: nothing to fix."
            )
        raise UsageError("There is no report yet: run a cell with %%autograd_check first.")

    def _options(self, flags: str) -> Namespace:
        options: Namespace = parse_argstring(self.autograd_check, flags.partition("#")[0])
        if options.light and options.keep_going:
            raise UsageError("--keep-going needs the full check: drop --light.")
        if options.light and (options.by or options.verify or options.rollback):
            raise UsageError("--by, --verify and --rollback need the full check: drop --light.")
        return options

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
    for words in left_over(Path.cwd()):  # by a kernel that was killed during a trial
        print(words, file=sys.stderr)


def unload(shell: Any) -> None:
    manager = shell.magics_manager
    magics = manager.registry.pop(AutogradMagics.__name__, None)
    if magics is not None:
        magics.execution.uninstall()
        for magic_type, names in magics.magics.items():
            for name in names:
                manager.magics[magic_type].pop(name, None)
