import ast

import pytest

from inplace_magic.source.document import Document
from inplace_magic.source.variables import MISSING, Survey, look_up


def test_positions_map_back_to_the_text_as_typed():
    cell = Document(
        "In[1]", "\n\n  !ls\n  é = 'ü' + f(x)\r\n", "get_ipython().system('ls')\né = 'ü' + f(x)\n"
    )
    shell_call, assignment = cell.tree.body
    assert cell.corners(assignment.value.right) == ((4, 12), (4, 16))
    assert cell.segment(assignment.value.right) == "f(x)"
    assert cell.span(shell_call) is None


def test_a_form_feed_does_not_end_a_line():
    assert Document("f.py", "a = '\f'\nb = 1\n").line_text(2) == "b = 1"


def test_looking_up_a_name_runs_none_of_the_users_code():
    class Touchy:
        @property
        def value(self):
            raise AssertionError

        def __getattr__(self, name):
            raise AssertionError

        def __getitem__(self, key):
            raise AssertionError

    variables = {"touchy": Touchy(), "items": [1, 2], "i": 2}
    found = [
        look_up(ast.parse(code, mode="eval").body, variables, {})
        for code in ("touchy.value", "touchy.other", "touchy[0]", "items[i - 1]", "items[i]")
    ]
    assert found == [MISSING, MISSING, MISSING, 2, MISSING]
    assert Survey(variables).found == []


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_new_lines_end_as_the_old_ones_do(newline):
    assert Document("train.py", f"a = 1{newline}b = 2{newline}").newline == newline
