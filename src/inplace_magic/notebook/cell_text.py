"""Turns a cell as it was typed into the Python that IPython runs for it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

THIS_CELL = "this-cell"
_MAGIC_LINE = re.compile(r"\s*%%autograd_check(?:\s+(.*?))?\s*")
# These cell magics run their body as Python, in the user's namespace.
_WRAPPER_LINE = re.compile(r"\s*%%(time|capture|prun)(\s.*)?", re.DOTALL)
# This avoids `run_line_magic(`: IPython keeps a cell with that and "paste" out of its history.
_START = "get_ipython().find_line_magic('autograd_check')({!r})\n"
_START_LINE = re.compile(r"\A" + re.escape(_START.partition("{")[0]) + r".*")
_IN_PLACE_OF_START = "# %%autograd_check"

Transform = Callable[[str], str]


@dataclass(frozen=True)
class Head:
    """The comments and cell magics that stand above a cell's code."""

    length: int  # in lines, up to the last magic
    flags: str | None  # of `%%autograd_check`, if it is among them
    wrappers: tuple[str, ...]


def head_of(lines: list[str]) -> Head:
    length, flags, wrappers = 0, None, []
    for index, line in enumerate(lines):
        if flags is None and (match := _MAGIC_LINE.fullmatch(line)):
            flags = match[1] or ""
        elif _WRAPPER_LINE.fullmatch(line):
            wrappers.append(line)
        elif line.strip() and not line.lstrip().startswith("#"):
            break
        else:
            continue
        length = index + 1
    return Head(length, flags, tuple(wrappers))


def with_start(lines: list[str], transform: Transform) -> list[str]:
    """Put a statement that starts the check first, and keep each other line's number."""
    head = head_of(lines)
    if head.flags is None:
        return lines
    body = lines[head.length :]
    blank = next((index for index, line in enumerate(body) if line.strip()), len(body))
    # The body is transformed alone, so that an indented body and a further cell magic work.
    code = transform("".join([*head.wrappers, *body[blank:]]))
    start = _START.format(f"{THIS_CELL} {head.flags}".strip())
    padding = ["\n"] * (head.length - 1 + blank)
    return [start, *padding, *code.splitlines(keepends=True)]


def own_code(text: str, transform: Transform, compiled: str | None = None) -> str:
    """Return what is compiled for the user's statements. Under `%%time` that is the body alone."""
    lines = text.splitlines(keepends=True)
    head = head_of(lines)
    if head.wrappers:
        return transform("".join(lines[head.length :]))
    return without_start(compiled or transform(text))


def without_start(compiled: str) -> str:
    return _START_LINE.sub(_IN_PLACE_OF_START, compiled)


def only_calls_wrapper(compiled: str) -> bool:
    """Tell whether this is the outside of `%%time` or `%%capture`, and not the user's code."""
    return compiled.rpartition("\n")[2].startswith("get_ipython().run_cell_magic(")


def body_of(text: str) -> str:
    lines = text.splitlines(keepends=True)
    return "".join(lines[head_of(lines).length :])


def head_text(text: str) -> str:
    return text.removesuffix(body_of(text))


def fully_checked(head: str) -> str:
    """Return the head of a cell with the full check in it, in place of a light one or none."""
    lines = head.splitlines(keepends=True)
    flags = head_of(lines).flags
    if flags is not None and "--light" not in flags:
        return head
    return "".join(["%%autograd_check\n", *(n for n in lines if not _MAGIC_LINE.fullmatch(n))])


def has_same_code(first: str, second: str) -> bool:
    return body_of(first).strip() == body_of(second).strip()
