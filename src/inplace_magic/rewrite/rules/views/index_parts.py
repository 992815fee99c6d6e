"""Indexing gives the same views as a split or a loop does, but ones that may be written to."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_magic.analysis import torch_facts
from inplace_magic.model.objects import Constant
from inplace_magic.model.timeline import View
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import protect_saves
from inplace_magic.rewrite.rules.copy.costs import bytes_to_protect
from inplace_magic.rewrite.rules.views.splits import Split, unwritable_view
from inplace_magic.source import expressions
from inplace_magic.source.document import Document
from inplace_magic.source.names import names_bound, names_read


@rule("take the parts by indexing")
def index_parts(case: Case) -> Iterator[Candidate]:
    """Take the parts by indexing, so that a write to one of them still reaches the whole.

    Before:
        y = w * 2
        left, right = y.split([2, 4])
        left += 1

    After:
        y = w * 2
        left, right = y[:2], y[2:]
        left += 1
    """
    try:
        split = Split(case)
    except Declined:
        found = _for_iteration(case, unwritable_view(case))
    else:
        found = _for_split(case, split)
    # The write will now go through, so an operation that has saved this memory needs a copy.
    saves = [] if case.bad_write.earlier_write else case.bad_write.saves
    found += protect_saves(case, saves, copies_back=True)
    summary = "take the parts by indexing, which gives views that may be written to"
    size = bytes_to_protect(case, saves) or None
    yield Candidate(found, summary, Standing.SAME_VALUES, copied_bytes=size)


def _for_iteration(case: Case, view: View) -> list[Edit]:
    """Rewrite code that iterates over a tensor, which calls `unbind` behind the scenes."""
    site = view.visit.site
    document, frame = site.document, case.frame(site)
    index = case.program.unused_name("index", frame)
    match site.node:
        case ast.Tuple() if isinstance(site.statement, ast.Assign):
            whole = _repeatable(document, site.statement.value)
            parts = ", ".join(f"{whole}[{number}]" for number in range(len(view.results)))
            return [edits.replace(document, site.statement.value, parts)]
        case ast.For() as loop:
            return _for_loop(document, loop, index)
        case ast.Call(function) as call if frame.refers_to(function, *torch_facts.REGROUPING):
            return [_as_rows(document, each, index) for each in _iterated_tensors(case, view, call)]
    raise Declined("this line does not take the parts with a plain split or a `for` loop", at=site)


def _for_loop(document: Document, loop: ast.For, index: str) -> list[Edit]:
    whole = _repeatable(document, loop.iter)
    if names_read(loop.iter) & names_bound(loop):
        raise Declined(f"`{whole}` may be another tensor by this loop's next iteration", at=loop)
    taking_part = f"{document.segment(loop.target)} = {whole}[{index}]"
    return [
        edits.replace(document, loop.target, index),
        edits.replace(document, loop.iter, f"range(len({whole}))"),
        edits.insert_before(document, loop.body[0], taking_part),
    ]


def _iterated_tensors(case: Case, view: View, call: ast.Call) -> list[ast.expr]:
    """Return the arguments to index. In a `zip`, any of its tensors may be written to next."""
    tensors = []
    for argument in call.args:
        tensor = case.names.value(view.visit, argument)
        if tensor and (tensor.memory == view.source.memory or tensor.requires_grad):
            tensors.append(argument)
    if not tensors:
        raise Declined("it is not known which argument on this line is the tensor", at=call)
    return tensors


def _as_rows(document: Document, tensor: ast.expr, index: str) -> Edit:
    whole = _repeatable(document, tensor)
    return edits.replace(document, tensor, f"[{whole}[{index}] for {index} in range(len({whole}))]")


def _for_split(case: Case, split: Split) -> list[Edit]:
    document, call = split.frame.document, split.call
    if _takes_halves(split):  # `tensor_split` agrees with `chunk` on halves, and only on halves.
        end = edits.span(document, call.func)[1]
        return [Edit(document, end - len("chunk"), end, "tensor_split")]
    indexing = _Indexing(split, case.program.unused_name("index", split.frame))
    if split.amount is None:
        return [edits.replace(document, call, indexing.single_parts())]
    if split.function == "chunk":
        size = case.program.unused_name("size", split.frame)
        measuring = _measuring_chunk(split, size, indexing.dim)
        return [measuring, edits.replace(document, call, indexing.equal_parts(size))]
    return [edits.replace(document, call, indexing.sized_parts(split.amount))]


def _takes_halves(split: Split) -> bool:
    """Tell whether the split reads `a, b = x.chunk(2)`, with the number given by position."""
    if split.function != "chunk" or split.amount is None or not split.is_unpacked:
        return False
    is_two = list(split.frame.resolve(split.amount)) == [Constant(2)]
    is_by_position = not expressions.keyword(split.call, "chunks")
    return is_two and is_by_position and isinstance(split.call.func, ast.Attribute)


def _measuring_chunk(split: Split, size: str, dim: int) -> Edit:
    """Insert a line that asks `chunk` itself how long a part is."""
    document, call = split.frame.document, split.call
    statement = document.statement_of(call)
    is_in_comprehension = any(hasattr(node, "generators") for node in document.ancestors(call))
    if is_in_comprehension or isinstance(statement, ast.While):
        reason = "this line repeats `chunk`, so the size of a part cannot be measured above it"
        raise Declined(reason, at=call)
    measuring = f"{size} = {document.segment(call)}[0].size({dim})"
    return edits.insert_before(document, statement, measuring)


class _Indexing:
    """Writes the code that takes the parts of a split by indexing. `index` is a free name."""

    def __init__(self, split: Split, index: str) -> None:
        self.split = split
        self.index = index
        self.document = split.frame.document
        self.whole = _repeatable(self.document, split.whole)
        self.dim = _dimension(split)

    def single_parts(self) -> str:
        """Return the code for `unbind`."""
        if self.split.is_unpacked:
            numbers = range(len(self.split.view.results))
            return ", ".join(self._part(str(number)) for number in numbers)
        length = f"{self.whole}.size({self.dim})"
        return f"[{self._part(self.index)} for {self.index} in range({length})]"

    def equal_parts(self, size: str) -> str:
        part = self._part(f"{self.index}:{self.index} + {size}")
        return f"[{part} for {self.index} in range(0, {self.whole}.size({self.dim}), {size})]"

    def sized_parts(self, sizes: ast.expr) -> str:
        """Return the code for `split`, which takes one size or a list of them."""
        match sizes:
            case ast.List(listed) | ast.Tuple(listed):
                return self._slices(listed)
            case ast.Constant() if self.split.is_unpacked:
                return self._slices([sizes for _ in self.split.view.results])
            case _ if self.split.view.operation.startswith("split_with_sizes"):
                listing, index = _repeatable(self.document, sizes), self.index
                start, size = f"sum({listing}[:{index}])", f"{listing}[{index}]"
                part = f"{self.whole}.narrow({self.dim}, {start}, {size})"
                return f"[{part} for {index} in range(len({listing}))]"
            case ast.Constant():
                return self.equal_parts(self.document.segment(sizes))
        return self.equal_parts(edits.as_atom(self.document, sizes))

    def _slices(self, sizes: list[ast.expr]) -> str:
        bounds = ["", *_running_sums(self.document, sizes)[:-1], ""]
        parts = ", ".join(self._part(f"{start}:{end}") for start, end in itertools.pairwise(bounds))
        return parts if self.split.is_unpacked else f"({parts})"

    def _part(self, position: str) -> str:
        if self.dim < 0:
            return f"{self.whole}[..., {position}{', :' * (-self.dim - 1)}]"
        return f"{self.whole}[{':, ' * self.dim}{position}]"


def _dimension(split: Split) -> int:
    if split.dim is None:
        return 0
    match list(split.frame.resolve(split.dim)):
        case [Constant(int(dim))] if not names_read(split.dim):
            return dim
    code = split.frame.document.brief(split.dim)
    raise Declined(f"the dimension `{code}` is not written as a plain number", at=split.call)


def _running_sums(document: Document, sizes: list[ast.expr]) -> list[str]:
    numbers = [s.value for s in sizes if isinstance(s, ast.Constant) and isinstance(s.value, int)]
    if len(numbers) == len(sizes):
        return [str(total) for total in itertools.accumulate(numbers)]
    terms = [_as_term(document, size) for size in sizes]
    return list(itertools.accumulate(terms, lambda total, term: f"{total} + {term}"))


def _as_term(document: Document, size: ast.expr) -> str:
    if isinstance(size, ast.Starred):
        raise Declined(f"`{document.brief(size)}` stands for any number of sizes", at=size)
    needs_parentheses = isinstance(size, ast.BinOp | ast.IfExp)
    return edits.as_atom(document, size) if needs_parentheses else document.segment(size)


def _repeatable(document: Document, node: ast.expr) -> str:
    """Return the code of `node`, provided that repeating it computes nothing twice."""
    if any(isinstance(part, ast.Call | ast.BinOp) for part in expressions.chain(node)):
        raise Declined(f"`{document.brief(node)}` would be computed again for each part", at=node)
    return edits.as_atom(document, node)
