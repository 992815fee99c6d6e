import pytest

LARGE = """
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 16)
"""


def rows(report):
    return {row.place.code: row for row in report.rows}


def test_loops_fold_into_one_row_with_a_count(notebook):
    notebook.setup("def double(t):\n    return t * 2")
    found = rows(
        notebook.check("""
        x = torch.ones(2)
        for _ in range(200):
            x.add_(1)
        for _ in range(3):
            for _ in range(4):
                y = double(x)
        z = torch.stack([x + k for k in range(5)])
    """)
    )
    assert {code: row.count for code, row in found.items()} == {
        "x = torch.ones(2)": 1,
        "x.add_(1)": 200,
        "y = double(x)": 12,
        "return t * 2": 12,
        "z = torch.stack([x + k for k in range(5)])": 1,
    }
    assert (found["return t * 2"].place.file, found["return t * 2"].function) == ("In[2]", "double")


def test_each_harmless_write_gets_its_reason(notebook):
    found = rows(
        notebook.check("""
        w = torch.ones(2, requires_grad=True)
        plain, used, unused = w + 1, w.exp(), w.tanh()
        plain += 1
        unused += 1
        (plain + used).sum().backward()
        used += 1
    """)
    )
    assert found["plain += 1"].notes == ["harmless: nothing had saved it"]
    assert found["unused += 1"].notes == ["harmless: backward never needed what line 3 saved"]
    assert found["used += 1"].notes == ["harmless: backward had already run"]


def test_views_saves_and_bumps_are_in_the_users_names(notebook):
    found = rows(
        notebook.check("""
        grid = torch.ones(2, 2, requires_grad=True) * 2
        top = grid[0]
        grid.mul_(2)
        product = top * grid[1]
        picked = grid[[0]]
    """)
    )
    assert found["top = grid[0]"].views == ["top → grid[0]"]
    assert found["grid.mul_(2)"].bumps == ["grid 0→1 (also top)"]
    assert found["product = top * grid[1]"].saves == ["mul: grid[1] v1, top v1"]
    assert found["picked = grid[[0]]"].notes == ["`grid[[0]]` is a copy, not a view"]


def test_a_large_model_is_one_row_and_says_what_was_left_out(notebook):
    notebook.setup(LARGE)
    report = notebook.check("model(torch.ones(1, 2, 8)).sum().backward()")
    assert len(str(report).splitlines()) < 12
    assert "--by module or --by op" in report.folded[0]


@pytest.mark.parametrize(
    ("by", "entry"), [("module", "model.layers.15.linear1: 2"), ("op", "layer_norm: 160")]
)
def test_saves_unfold_by_module_or_op(notebook, by, entry):
    notebook.setup(LARGE)
    assert entry in notebook.check("y = model(torch.ones(1, 2, 8))", f"--by {by}").rows[0].saves


def test_a_long_cell_folds_to_a_screen_and_keeps_the_lines_of_a_finding(notebook):
    cell = "y = torch.ones(2, requires_grad=True).exp()\n" + "z = y * y\n" * 60 + "y += 1"
    report = notebook.check(cell)
    assert len(report.rows) == 24 and report.rows[-1].blamed
    assert report.folded == ["38 more lines: add --by line."]
    assert len(notebook.check(cell, "--by line").rows) == 62


def test_an_augmented_item_assignment_shows_both_of_its_bumps(notebook):
    report = notebook.check("x = torch.ones(2, requires_grad=True).exp()\nx[:1] += 1")
    assert notebook["x._version"] == 2
    assert rows(report)["x[:1] += 1"].bumps == ["x 0→2"]
    assert "version 0 → 2" in str(report)


def test_a_numpy_write_has_a_row_and_its_array_no_version_counter(notebook):
    report = notebook.check("""
        y = torch.ones(2, requires_grad=True).exp()
        array = y.detach().numpy()
        array[0] = 0
        y.sum().backward()
    """)
    assert rows(report)["array[0] = 0"].bumps == ["array no bump"]
    assert "same version counter" not in str(report)


def test_another_spelling_of_a_name_is_no_alias(notebook):
    notebook.setup("net = nn.Sequential(nn.Linear(2, 2)).requires_grad_(False)")
    assert notebook.check("net[0].bias.zero_();").rows[0].bumps == ["net[0].bias 1→2"]
