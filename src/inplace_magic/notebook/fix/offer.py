"""What `%autograd_fix` keeps of a failed or checked cell."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.notebook.cell_text import has_same_code
from inplace_magic.notebook.leftovers import LeftHook
from inplace_magic.report import EditedSource, Fix, Report
from inplace_magic.source.document import Document


@dataclass
class Offer:
    """An offer holds a cell's report, what its run left behind, and what was taken of it since."""

    report: Report
    cell: Document | None = None  # None after `with autograd_check():`
    diagnosis: Diagnosis | None = None
    hooks: list[LeftHook] = field(default_factory=list)
    is_rolled_back: bool = False
    needs_check: bool = False  # there is a fault, but no full check has seen all its lines
    first_error: str = ""  # a sentence on the fault, for a later run that fails otherwise
    taken: list[EditedSource] = field(default_factory=list)
    inserted: list[str] = field(default_factory=list)

    @property
    def has_fault(self) -> bool:
        return self.needs_check or not self.report.ok

    @property
    def has_rewrites(self) -> bool:
        return bool(self.report.fix or self.report.partial_fix or self.report.alternatives)

    def is_for(self, cell: Document) -> bool:
        return self.cell is not None and has_same_code(self.cell.text, cell.text)

    def sources_at_fault(self) -> set[str]:
        return {mark.file for finding in self.report.findings for mark in finding.marks}

    def sources_of(self, fix: Fix) -> list[EditedSource]:
        """Return the fix's sources, and those in which another choice has to be taken back."""
        others = (each for each in self.taken if each.file != self.report.file)
        sources = {each.file: replace(each, after=each.before) for each in others}
        return list((sources | {each.file: each for each in fix.sources}).values())

    def functions_run(self, source: str) -> set[str]:
        """Return the names of the functions in `source` that the checked cell called."""
        sites = self.diagnosis.names.trace.sites if self.diagnosis else []
        functions = (site.function for site in sites if site.document.name == source)
        return {name for function in functions for name in function.split(".")}
