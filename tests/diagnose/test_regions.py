from inplace_magic.diagnose.findings.memory_map import draw
from inplace_magic.diagnose.regions import may_overlap
from inplace_magic.model.timeline import Layout

GRID = Layout(0, (3, 4), (4, 1))
ROW, COLUMN = Layout(4, (4,), (1,)), Layout(2, (3,), (4,))


def test_interleaved_columns_do_not_overlap():
    assert not may_overlap(COLUMN, Layout(1, (3,), (4,)))
    assert may_overlap(COLUMN, ROW)


def test_the_map_shows_where_saved_and_written_meet():
    picture = draw("grid", GRID, [ROW], [COLUMN])
    assert picture.rows == ("..w.", "ssxs", "..w.")


def test_a_large_tensor_is_summarised_without_inventing_an_overlap():
    whole = Layout(0, (8, 100, 480), (48000, 480, 1))
    even, odd = (Layout(start, (8, 100, 240), (48000, 480, 2)) for start in (0, 1))
    picture = draw("features", whole, [even], [odd])
    assert picture.rows == ("/" * 24,)


def test_no_map_where_the_saved_and_the_written_parts_are_the_same():
    assert draw("grid", GRID, [ROW], [ROW]) is None
    assert draw("grid", GRID, [GRID], [GRID]) is None
