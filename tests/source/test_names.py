import ast

import pytest

from inplace_magic.source import names


def first_statement(code):
    return ast.parse(code).body[0]


@pytest.mark.parametrize(
    ("code", "read", "bound", "rebound"),
    [
        ("y = f(x)", "f x", "y", "y"),
        ("y += x", "x y", "y", ""),
        ("y += x; y = 0", "x y", "y", "y"),
        ("y[i] = x.a", "i x y", "", ""),
        ("for a, *b in c: del d", "c", "a b", "a b"),
        ("def f(p): q = p + r", "p r", "q", "q"),
    ],
)
def test_names_are_read_bound_and_rebound(code, read, bound, rebound):
    tree = ast.parse(code)
    assert names.names_read(tree) == set(read.split())
    assert names.names_bound(tree) == set(bound.split())
    assert names.names_rebound(tree) == set(rebound.split())


def test_deleting_a_name_is_neither_reading_nor_binding_it():
    statement = first_statement("del x, rows[i]")
    assert names.names_deleted(statement) == {"x"}
    assert names.names_in(statement) == {"rows", "i"}


@pytest.mark.parametrize(
    ("code", "free"),
    [
        ("total += x", "total x"),
        ("[x * w for x in rows]", "rows w"),
        ("[x for x in x]", "x"),
        ("lambda x, w=w: x + w + b", "b w"),
        ("def f(p):\n q = p\n return q + r", "r"),
        ("def f():\n global n\n n += 1", "n"),
    ],
)
def test_free_names_come_from_the_scope_around(code, free):
    assert names.free_names(first_statement(code)) == set(free.split())


@pytest.mark.parametrize(
    ("code", "surely", "possibly"),
    [
        ("a, (b, c.d) = e = f", "a b e", "a b e"),
        ("if t: a = 1", "", "a"),
        ("class A: b = 1", "A", "A"),
        ("import a.b, c as d", "", "a d"),
        ("a = [b for b in c]", "a", "a"),
    ],
)
def test_a_statement_binds_some_names_surely_and_others_possibly(code, surely, possibly):
    statement = first_statement(code)
    assert names.names_surely_bound(statement) == set(surely.split())
    assert names.names_left_by(statement) == set(possibly.split())


def test_a_binding_tells_where_its_value_comes_from():
    tree = ast.parse("for i, (x, y) in pairs: x += 1")
    by_loop, by_update = sorted(names.bindings_of(tree)["x"], key=lambda each: each.is_update)
    assert by_loop == names.Binding(tree.body[0].iter, is_element=True, position=(1, 0))
    assert by_update.is_update
    assert names.loop_variables(tree.body[0]) == {"i", "x", "y"}


def test_a_global_is_not_a_variable_of_the_function_that_sets_it():
    function = first_statement("def f(p):\n global g, unset\n g = own = p")
    assert [n for n in ("p", "own", "g") if names.is_local(n, function)] == ["p", "own"]
    assert names.globals_bound(function) == {"g"}


def test_stored_paths_are_given_as_text():
    statement = first_statement("self.h = rows[i] = x = y.z")
    assert names.paths_stored(statement) == {"self.h", "rows[i]", "x"}
