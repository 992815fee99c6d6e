"""Tells where a script would act on an error, as by saving a last checkpoint.

What a hidden run writes is undone, so such code has to get its error in the open.
"""

from __future__ import annotations

import ast
import functools

from inplace_magic.model.timeline import Site


@functools.cache
def is_handled(site: Site) -> bool:
    """Tell whether the site, or one of its callers, lies in a `try` that acts on errors."""
    place: Site | None = site
    while place is not None:
        if place.statement and any(map(_acts_on_errors, place.document.ancestors(place.statement))):
            return True
        place = place.caller
    return False


def _acts_on_errors(block: ast.AST) -> bool:
    if not isinstance(block, ast.Try | ast.TryStar):
        return False
    caught = {getattr(handler.type, "id", None) for handler in block.handlers}
    return bool(block.finalbody or caught - {"KeyboardInterrupt", "StopIteration"})
