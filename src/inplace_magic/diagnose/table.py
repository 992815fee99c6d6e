"""One row for each of the user's lines: its views, saves and version bumps, and why it works."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from inplace_magic.diagnose.faults import line_of
from inplace_magic.diagnose.names import Names, operation_name
from inplace_magic.diagnose.places import counted, line_words, listed, place
from inplace_magic.diagnose.views import view_name, viewed_node
from inplace_magic.events import Detail, Save, Site, Visit, Write
from inplace_magic.report import Place, Row
from inplace_magic.source import expressions

Grouping = Literal["line", "module", "op"]
NAMED_PER_CELL = 4
SCREEN_ROWS = 24


class Table:
    def __init__(self, names: Names, home: str, blamed: set[Place], by: Grouping | None) -> None:
        self._names = names
        self._home = home
        self._blamed = blamed
        self._by = by
        self._unnamed = 0

    def build(self, involved: set[tuple[str, int]]) -> tuple[list[Row], list[str]]:
        """The rows, and what was left out of them. `involved` lines are never left out."""
        lines: dict[tuple[object, int], list[Site]] = {}
        for site in self._names.trace.sites:
            lines.setdefault(line_of(site), []).append(site)
        documents = list(dict.fromkeys(sites[0].document for sites in lines.values()))
        ordered = sorted(lines.values(), key=lambda s: (documents.index(s[0].document), s[0].line))
        rows = [self._row(sites) for sites in ordered]
        folded = []
        if self._by is None and len(rows) > SCREEN_ROWS:
            ranked = sorted(rows, key=lambda row: _interest(row, involved), reverse=True)
            kept = {id(row) for row in ranked[:SCREEN_ROWS]}
            folded.append(f"{counted(len(rows) - SCREEN_ROWS, 'more line')}: add --by line.")
            rows = [row for row in rows if id(row) in kept]
        if self._unnamed and self._by in (None, "line"):
            folded.append(
                f"{counted(self._unnamed, 'saved tensor')} shown only as a count: "
                "add --by module or --by op."
            )
        return rows, folded

    def _row(self, sites: list[Site]) -> Row:
        first = sites[0]
        runs: Counter[Site | None] = Counter()
        counted_sites = [site for site in sites if site.is_counted]
        for site in counted_sites:
            if not site.function.endswith(("comp>", "<genexpr>")) or len(sites) == 1:
                runs[site.caller] = max(runs[site.caller], _runs(site, counted_sites))
        text = first.document.line_text(first.line)
        row = Row(
            place(first), first.function, len(text) - len(text.lstrip()), max(1, runs.total())
        )
        row.blamed = row.place in self._blamed
        # One visit of each expression stands for all: the one that did the most.
        by_node: dict[object, list[Visit]] = {}
        for site in sites:
            by_node.setdefault(site.node, []).extend(site.visits)
        visits = [max(found, key=_weight) for found in by_node.values() if found]
        details = [(visit, visit.detail) for visit in visits if visit.detail]
        row.views = _unique(entry for v, d in details for entry in self._views(v, d))
        row.saves = self._saves([save for _, detail in details for save in detail.saves])
        # An operator may write to the tensor that it is still making.
        writes = [w for _, d in details for w in d.writes if w.memory not in d.born or w.hit]
        row.bumps = self._bumps(sorted(writes, key=lambda write: write.time))
        row.notes = _unique(note for v, d in details for note in self._copy_notes(v, d, sites))
        if writes and not row.blamed:
            row.notes += self._why_harmless(sites, writes)
        return row

    def _views(self, visit: Visit, detail: Detail) -> list[str]:
        site = visit.site
        node, document = site.node, site.document
        source = viewed_node(node)
        is_view = detail.views and detail.result and detail.result.memory not in detail.born
        if not is_view or detail.writes or node is None or source is None:
            return []
        if name := view_name(site):
            shown = source if isinstance(node, ast.For) else node
            return [f"{document.brief(name)} → {document.brief(shown)}"]
        parent = document.parent(node)
        is_inner = expressions.receiver(parent) is node and not isinstance(parent, ast.Call)
        if is_inner or isinstance(getattr(node, "ctx", None), ast.Store):
            return []
        return [f"{document.brief(node)} → {document.brief(source)}"]

    def _saves(self, saves: list[Save]) -> list[str]:
        saves = [save for save in saves if save.keeper != "checkpoint"]
        if self._by in ("module", "op"):
            groups = Counter(self._group(save) for save in saves)
            return [f"{group}: {number}" for group, number in groups.items()]
        names, scope = self._names, self._names.trace.scope
        by_operation: dict[str, dict[str, None]] = {}
        unnamed = 0
        for save in saves:
            is_result = names.is_result(save)
            is_typed = is_result or names.saved_operands(save) or len(saves) <= NAMED_PER_CELL
            name = names.of_save(save, scope) if is_typed else None
            if name is None and is_typed:
                name = "a temporary"
            if name is None or (self._by is None and len(by_operation) > NAMED_PER_CELL):
                unnamed += 1
                continue
            site = save.visit.site
            if is_result and site.node:
                name = "result" if name == site.document.brief(site.node) else f"result {name}"
            by_operation.setdefault(operation_name(save.node), {})[f"{name} v{save.version}"] = None
        entries = [f"{operation}: {', '.join(found)}" for operation, found in by_operation.items()]
        if unnamed > NAMED_PER_CELL:
            self._unnamed += unnamed
        return entries + ([f"{'+' * bool(entries)}{unnamed:,} internal"] if unnamed else [])

    def _group(self, save: Save) -> str:
        if self._by == "op":
            return operation_name(save.node)
        detail = save.visit.detail
        module = (save.library and save.library.module) or (detail and detail.owner)
        return (module.path or module.kind) if module else "outside modules"

    def _bumps(self, writes: list[Write]) -> list[str]:
        by_memory: dict[int, list[Write]] = {}
        for write in writes:
            by_memory.setdefault(write.memory, []).append(write)
        entries = []
        for group in by_memory.values():
            write = group[0]
            name = self._names.of_write(write, write.scope or self._names.trace.scope)
            if name is None:
                continue
            is_counted = (
                write.route == "counted"
                and write.bumps
                and not name.endswith(".data")
                and write.version >= 0
            )
            change = (
                f"{write.version}→{group[-1].version + group[-1].bumps}"
                if is_counted
                else "no bump"
            )
            aliases = write.scope.aliases(write.memory) if write.scope else []
            own = name.removesuffix(".data")
            others = _unique(n.path for n, _ in aliases if own not in (n.path, n.code))
            entries.append(f"{name} {change}" + (f" (also {listed(others)})" if others else ""))
        shown = entries if self._by else entries[: NAMED_PER_CELL - 1]
        if rest := len(by_memory) - len(shown):
            shown.append(f"+{rest:,} more" if shown else f"{rest:,} internal")
        return shown

    def _copy_notes(self, visit: Visit, detail: Detail, sites: list[Site]) -> list[str]:
        site = visit.site
        node = site.node
        if node is None or detail.result is None or detail.result.memory not in detail.born:
            return []
        code = site.document.brief(node)
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            return [f"`{code}` is a copy, not a view"]
        called = expressions.called_name(node)
        if called in ("reshape", "flatten", "contiguous"):
            return [f"`{code}` had to copy"]
        if called != "clone":
            return []
        kept_apart = (other.protected for other in sites if other.node is node)
        if protected := next(filter(None, kept_apart), None):
            saver, writer = (line_words(each, self._home) for each in protected)
            return [f"`{code}` protects what {saver} saved from the write on {writer}"]
        return [f"`{code}` protected no saved tensor in this run"]

    def _why_harmless(self, sites: list[Site], writes: list[Write]) -> list[str]:
        trace = self._names.trace
        outcomes = set().union(*(site.write_outcomes for site in sites))
        if "hit" in outcomes:
            hit = next((write for write in writes if write.hit), None)
            saver = line_words(hit.hit, self._home) if hit and hit.hit else "an earlier line"
            if any(failure.raised for failure in trace.failures) or not trace.backward_passes:
                return [f"no harm so far: no backward has needed what {saver} saved"]
            if hit and hit.route != "counted":
                return [f"harmless: no gradient came from changed values of {saver}"]
            return [f"harmless: backward never needed what {saver} saved"]
        if "after backward" in outcomes:
            return ["harmless: backward had already run"]
        is_blind = trace.unseen or trace.internal_error
        return ["nothing observed had saved it" if is_blind else "harmless: nothing had saved it"]


def _runs(site: Site, on_line: list[Site]) -> int:
    """A statement ran as often as its least repeated expression: comprehensions repeat some."""
    return min(other.count for other in on_line if other.caller is site.caller)


def _weight(visit: Visit) -> tuple[bool, ...]:
    detail = visit.detail
    if detail is None:
        return ()
    return any(write.hit for write in detail.writes), bool(detail.writes), bool(detail.saves)


def _interest(row: Row, involved: set[tuple[str, int]]) -> tuple[bool, ...]:
    is_involved = (row.place.file, row.place.line) in involved
    return is_involved, bool(row.bumps), not row.function, bool(row.saves), bool(row.views)


def _unique(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))
