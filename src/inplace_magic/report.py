"""What a check found, as plain data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

SCHEMA = 1

FindingKind = Literal[
    "saved-modified",
    "silent-write",
    "leaf-write",
    "view-write",
    "overlap-write",
    "out-argument",
    "inference-write",
    "graph-reused",
    "function-write",
    "in-place-detach",
    "leaf-moved",
    "hook-write",
    "cache-modified",
    "inference-saved",
    "transform-write",
    "resize-write",
    "cast-write",
    "unsupported-write",
]
Severity = Literal["error", "warning"]
Role = Literal["write", "save", "view", "backward", "cause", "call"]
Fate = Literal["used", "cleared", "pending"]
Grouping = Literal["line", "module", "op"]
NoteKind = Literal[
    "harmless-write",
    "write",
    "needless-clone",
    "clone",
    "copy",
    "rebinding",
    "saves-nothing",
]


@dataclass(frozen=True)
class Inside:
    """A line of installed code."""

    package: str | None
    version: str | None
    file: str
    line: int
    code: str


@dataclass(frozen=True)
class Place:
    """A statement of the user's own code."""

    file: str
    line: int
    code: str
    inside: Inside | None = field(default=None, compare=False)  # where it led to the operation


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
    context: tuple[tuple[int, str], ...] = ()  # other lines of its statement, with their numbers


@dataclass(frozen=True)
class MemoryMap:
    """Which parts of a tensor were saved (`s`), written (`w`), both (`x`) or neither (`.`)."""

    name: str | None
    shape: tuple[int, ...]
    rows: tuple[str, ...]
    scale: str


@dataclass
class Finding:
    kind: FindingKind
    severity: Severity
    message: str
    writes: list[Place] = field(default_factory=list)
    saves: list[Place] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    memory: MemoryMap | None = None


@dataclass(frozen=True)
class EditedSource:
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
    sources: list[EditedSource]
    verified: bool | None = None
    ran_clean: bool | None = None
    verification: str = ""
    when: str | None = None  # for an alternative: "if ...", whom it suits
    stops_gradients: list[str] = field(default_factory=list)
    assumes: list[str] = field(default_factory=list)  # sentences, each of which names its line
    copied_bytes: int | None = None  # for one run of the edited lines
    mends: list[int] = field(default_factory=list)  # of a partial fix: indices of findings


@dataclass(frozen=True)
class DeclinedRewrite:
    """A rewrite that was considered and is not offered. `place` is the line that prevents it."""

    rewrite: str
    reason: str
    place: Place | None = None


@dataclass(frozen=True)
class Reach:
    """The gradient that some parameters get from one backward line, and what becomes of it."""

    parameters: list[str]
    fate: Fate
    by: Place | None
    group: str = ""  # heads their column, as in "gen (gen_opt)"


@dataclass(frozen=True)
class FlowRow:
    backward: Place
    reaches: list[Reach]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Viewed:
    name: str
    owner: str | None  # the tensor whose memory it is


@dataclass(frozen=True)
class Saved:
    operation: str
    name: str | None
    version: int
    saver: str = ""  # in the user's spelling, or the path of a layer
    words: str | None = None  # what the reader calls it, unless it is an intermediate result
    is_internal: bool = False  # neither an operand nor the result of the user's expression
    module: str | None = None


@dataclass(frozen=True)
class Bump:
    """A bump is one write. One that gets past the version counter has `before == after`."""

    name: str | None
    before: int | None  # None if the tensor has no counter, or it was not read
    after: int | None
    aliases: tuple[str, ...] = ()
    writer: str = field(default="", compare=False)  # the layer or library call, if it is one


@dataclass(frozen=True)
class Note:
    kind: NoteKind
    text: str


@dataclass
class Line:
    """What one line of the user's code did: a row of the table."""

    file: str
    line: int
    code: str
    runs: int = 1
    views: list[Viewed] = field(default_factory=list)
    saves: list[Saved] = field(default_factory=list)
    bumps: list[Bump] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    function: str = ""
    indent: int = 0
    statement: str = ""  # all of a statement that has several lines, on one


@dataclass(repr=False)
class Report:
    """A report is the result of one check. It is empty until the checked block ends.

    It holds the findings, the fix or the choices, and the table of what each line did. Printing it
    draws all that, and `to_dict` gives it as JSON data.
    """

    findings: list[Finding] = field(default_factory=list)
    fix: Fix | None = None
    partial_fix: Fix | None = None  # only where there is no `fix`
    alternatives: list[Fix] = field(default_factory=list)
    declined: list[DeclinedRewrite] = field(default_factory=list)
    flow: list[FlowRow] = field(default_factory=list)
    question: str = ""  # with choices and no fix: the fact that makes it a matter of choice
    next_step: str = ""  # how to apply the fix or a choice, in this front end
    advice: list[str] = field(default_factory=list)
    lending: list[str] = field(default_factory=list)  # what it took to run on past the faults
    aftermath: list[str] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    by: Grouping | None = None  # None lets a long table fold
    by_syntax: str = "--by {}"  # how this front end's user asks for a grouping
    file: str = ""
    operations: int = 0
    backward_passes: int = 0
    is_light: bool = False  # then `operations` counts only writes
    complete: bool = True
    stopped_by: str | None = None
    rank: int | None = None
    # The check sets this, so that this module need not know how to draw.
    _draw: Callable[[Report], dict[str, str]] | None = field(default=None, compare=False)
    # Most checks that are left on are healthy, and nobody asks for their table.
    _lines: Callable[[], list[Line]] = field(default=list, compare=False)

    @property
    def lines(self) -> list[Line]:
        return self._lines()

    def __getstate__(self) -> dict[str, Any]:
        table = self.lines  # first, since making it may add a blind spot
        return {**vars(self), "_lines": functools.partial(list, table)}

    @property
    def ok(self) -> bool:
        """True when there is no finding."""
        return not self.findings

    @property
    def has_error(self) -> bool:
        """True when a finding is an error, and not only a warning."""
        return any(finding.severity == "error" for finding in self.findings)

    def __repr__(self) -> str:
        # It is one line, because this is what pytest prints when `assert report.ok` fails.
        if self._draw is None:
            return "<Report: the check is still running>"
        parts = [_in_brief(finding) for finding in self.findings] or ["no findings"]
        if self.fix:
            parts.append(f"fix: {self.fix.summary}")
        elif self.alternatives:
            parts.append("choose: " + ", or ".join(fix.summary for fix in self.alternatives))
        return f"<Report: {' '.join('; '.join(parts).split())}>"

    def __str__(self) -> str:
        return self._draw(self)["text/plain"] if self._draw else repr(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return self._draw(self) if self._draw else {}

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain JSON data."""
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
            "partial_fix": _partial_fix_dict(self.partial_fix) if self.partial_fix else None,
            "alternatives": [_fix_dict(fix) for fix in self.alternatives],
            "declined": [asdict(declined) for declined in self.declined],
            "flow": [_flow_dict(row) for row in self.flow],
            "lines": [_line_dict(line) for line in self.lines],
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
        "assumes": list(fix.assumes),
        "copied_bytes": fix.copied_bytes,
        "sources": [
            {"file": source.file, "before": source.before, "after": source.after}
            for source in fix.sources
        ],
    }


def _partial_fix_dict(fix: Fix) -> dict[str, Any]:
    return {**_fix_dict(fix), "mends": list(fix.mends)}


def _flow_dict(row: FlowRow) -> dict[str, Any]:
    reaches = [
        {"parameters": list(each.parameters), "fate": each.fate, "by": each.by and asdict(each.by)}
        for each in row.reaches
    ]
    return {"backward": asdict(row.backward), "reaches": reaches}


def _line_dict(line: Line) -> dict[str, Any]:
    return {
        "file": line.file,
        "line": line.line,
        "code": line.code,
        "runs": line.runs,
        "views": [asdict(view) for view in line.views],
        "saves": [
            {"operation": save.operation, "name": save.name, "version": save.version}
            for save in line.saves
        ],
        "bumps": [{"name": b.name, "before": b.before, "after": b.after} for b in line.bumps],
        "notes": [asdict(note) for note in line.notes],
    }


def _in_brief(finding: Finding) -> str:
    written = "".join(f": {place.code}" for place in finding.writes[:1])
    saved = "".join(f" (saved by: {place.code})" for place in finding.saves[:1])
    return f"{finding.severity}[{finding.kind}]: {finding.message}{written}{saved}"
