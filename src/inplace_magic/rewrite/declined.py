"""How a rule says that it has no rewrite, and why."""

from __future__ import annotations

import ast

from inplace_magic.model.timeline import Site


class Declined(Exception):
    """A rule lacks its evidence, or the source is not laid out so that it can be edited.

    Users read `reason`. It is a clause in their words, with no capital and no full stop. `at` is
    the user's line that stands in the way, which the reason calls "this line".
    """

    def __init__(self, reason: str, at: Site | ast.AST | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.at = at
