"""The catalogue of rules is made from their docstrings.

`UPDATE_SNAPSHOTS=1 pytest tests/rewrite/test_catalogue.py` writes it anew.
"""

import difflib
import importlib
import inspect
import os

from inplace_magic.rewrite import rules
from tests.rewrite.examples.catalogue import FAMILIES, RULES, family_of, section
from tests.support import ROOT

PAGE = ROOT / "docs" / "internals" / "rules.md"
OPENING = """# Rules

Each rule proposes one sort of rewrite. [Rewrites](rewrites.md) says when that is the fix.
This page is made from the rules' docstrings, whose examples the tests run. They share these names:
"""


def entry(rule):
    before, after = (section(rule.propose, part).splitlines() for part in ("Before", "After"))
    lines = (line.rstrip() for line in difflib.ndiff(before, after) if not line.startswith("?"))
    summary = inspect.getdoc(rule.propose).partition("\n")[0]
    return "\n".join([f"### `{rule.name}`\n\n{summary}\n\n```diff", *lines, "```\n"])


def catalogue():
    parts = [OPENING, f"```python\n{section(rules, 'Setup')}\n```\n"]
    for family in FAMILIES:
        about = importlib.import_module(f"{rules.__name__}.{family}").__doc__
        parts.append(f"## `{family}/`\n\n{about}\n")
        parts += [entry(rule) for _, rule in sorted(RULES.items()) if family_of(rule) == family]
    return "\n".join(parts)


def test_the_catalogue_shows_every_rule_as_it_is():
    if os.environ.get("UPDATE_SNAPSHOTS"):
        PAGE.write_text(catalogue(), encoding="utf-8")
    assert PAGE.read_text(encoding="utf-8") == catalogue()
