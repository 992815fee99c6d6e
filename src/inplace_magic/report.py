"""What a check found, as plain data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

SCHEMA = 1

Kind = Literal[
    "saved-modified",
    "silent-write",
    "leaf-write",
    "view-write",
    "overlap-write",
    "out-argument",
    "inference-write",
    "graph-reused",
]
Severity = Literal["error", "warning"]
Role = Literal["write", "save", "view", "backward", "cause", "call"]


@dataclass(frozen=True)
class Place:
    """A statement of the user's own code."""

    file: str
    line: int
    code: str


@dataclass(frozen=True)
class Mark:
    """A labelled stretch of one source line in a finding's excerpt."""

    file: str
    line: int
    text: str
    start: int
    end: int
    role: Role
    label: str
    opening: tuple[int, str] | None = None  # the statement's first line, if that is another


@dataclass(frozen=True)
class MemoryMap:
    """Which parts of a tensor were saved (`s`), written (`w`), both (`x`) or neither (`.`)."""

    name: str | None
    shape: tuple[int, ...]
    rows: tuple[str, ...]
    scale: str
    saved: int
    written: int
    both: int


@dataclass
class Finding:
    kind: Kind
    severity: Severity
    message: str
    writes: list[Place] = field(default_factory=list)
    saves: list[Place] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    memory: MemoryMap | None = None


@dataclass(frozen=True)
class Change:
    """A whole cell or file, before and after a fix."""

    file: str
    before: str
    after: str
    is_cell: bool


@dataclass
class Fix:
    summary: str
    keeps_values: bool
    effect: str
    sources: list[Change]
    verified: bool | None = None
    ran_clean: bool | None = None
    verification: str = ""
    when: str | None = None  # for an alternative: "if ...", whom it suits
    stops_gradients: list[str] = field(default_factory=list)


@dataclass
class Row:
    """One line of the user's code in the table."""

    place: Place
    function: str = ""
    indent: int = 0
    count: int = 1
    blamed: bool = False
    views: list[str] = field(default_factory=list)
    saves: list[str] = field(default_factory=list)
    bumps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(repr=False)
class Report:
    """The result of one check. Empty until the checked block ends."""

    findings: list[Finding] = field(default_factory=list)
    fix: Fix | None = None
    alternatives: list[Fix] = field(default_factory=list)
    question: str = ""  # with choices and no fix: the fact that makes it a matter of choice
    next_step: str = ""  # set by a front end: how to apply the fix or a choice there
    advice: list[str] = field(default_factory=list)
    aftermath: list[str] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    folded: list[str] = field(default_factory=list)
    file: str = ""
    operations: int = 0
    backward_passes: int = 0
    complete: bool = True
    stopped_by: str | None = None
    rank: int | None = None
    # Set by whoever fills the report, so that this module need not know how to draw.
    _draw: Callable[[Report], dict[str, str]] | None = field(default=None, compare=False)

    @property
    def ok(self) -> bool:
        """True when there is no finding."""
        return not self.findings

    def __repr__(self) -> str:
        # On one line, because this is what pytest prints when `assert report.ok` fails.
        if self._draw is None:
            return "<Report: the check is still running>"
        found = (
            f"{f.severity}[{f.kind}]: {f.message}" + "".join(f": {w.code}" for w in f.writes[:1])
            for f in self.findings
        )
        return f"<Report: {'; '.join(found) or 'no findings'}>"

    def __str__(self) -> str:
        return self._draw(self)["text/plain"] if self._draw else repr(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return self._draw(self) if self._draw else {}

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON data."""
        return {
            "schema": SCHEMA,
            "findings": [
                {
                    "kind": finding.kind,
                    "severity": finding.severity,
                    "message": finding.message,
                    "writes": [asdict(place) for place in finding.writes],
                    "saves": [asdict(place) for place in finding.saves],
                    "notes": list(finding.notes),
                }
                for finding in self.findings
            ],
            "fix": _fix_dict(self.fix) if self.fix else None,
            "alternatives": [_fix_dict(fix) for fix in self.alternatives],
            "advice": list(self.advice),
            "aftermath": list(self.aftermath),
            "blind_spots": list(self.blind_spots),
            "complete": self.complete,
            "rank": self.rank,
        }


def _fix_dict(fix: Fix) -> dict[str, Any]:
    return {
        "summary": fix.summary,
        "keeps_values": fix.keeps_values,
        "verified": fix.verified,
        "ran_clean": fix.ran_clean,
        "verification": fix.verification,
        "when": fix.when,
        "stops_gradients": list(fix.stops_gradients),
        "sources": [{"file": c.file, "before": c.before, "after": c.after} for c in fix.sources],
    }
