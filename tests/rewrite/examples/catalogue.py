"""Lists the rules, and reads the examples in their docstrings."""

import inspect
import re
import textwrap

from inplace_magic.rewrite.rules.table import RULES_BY_SITUATION


def family_of(rule):
    return rule.propose.__module__.split(".")[-2]


def section(documented, heading):
    """The indented code under a heading of a docstring."""
    code = re.search(rf"(?m)^{heading}:\n((?: .*\n|\n)+)", inspect.getdoc(documented) + "\n")[1]
    return textwrap.dedent(code).strip()


RULES = {rule.name: rule for row in RULES_BY_SITUATION.values() for rule in row}
FAMILIES = sorted({family_of(rule) for rule in RULES.values()})
