"""What the lines of a report say, as JSON."""

import pytest

from inplace_magic.report import Bump


def lines(report):
    return {line.code: line for line in report.lines}


def notes(line):
    return [note.text for note in line.notes]


def test_loops_fold_into_one_row_with_a_count(notebook):
    notebook.setup("def double(t):\n    return t * 2")
    found = lines(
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
    assert {code: line.runs for code, line in found.items()} == {
        "x = torch.ones(2)": 1,
        "x.add_(1)": 200,
        "y = double(x)": 12,
        "return t * 2": 12,
        "z = torch.stack([x + k for k in range(5)])": 1,
    }
    assert (found["return t * 2"].file, found["return t * 2"].function) == ("In[2]", "double")


@pytest.mark.parametrize(
    "line", ["y = sum(p.exp() for p in (x, x))", "y = abs(x)", "y = sum([x, x])", "y = rows[0]"]
)
def test_a_line_keeps_its_count_when_python_specialises_it(notebook, line):
    notebook.run("class Rows:\n    def __getitem__(self, index):\n        return x * index")
    notebook.run("x, rows = torch.ones(2), Rows()")
    report = notebook.check(f"for _ in range(40):\n    {line}\n    x.cos()")
    assert {each.code: each.runs for each in report.lines}[line] == 40


def test_the_json_has_each_line_in_the_users_names(notebook):
    report = notebook.check("""
        grid = torch.ones(2, 2, requires_grad=True) * 2
        top = grid[0]
        grid.mul_(2)
        product = top * grid[1]
    """)
    blank = {"file": "In[2]", "runs": 1, "views": [], "saves": [], "bumps": [], "notes": []}
    *_, write, product = report.to_dict()["lines"]
    assert write["bumps"] == [{"name": "grid", "before": 0, "after": 1}]
    assert write["notes"] == [
        {"kind": "saves-nothing", "text": "saves nothing"},
        {"kind": "harmless-write", "text": "harmless: nothing had saved it"},
    ]
    assert product == blank | {
        "line": 5,
        "code": "product = top * grid[1]",
        "views": [{"name": "grid[1]", "owner": "grid"}],
        "saves": [
            {"operation": "mul", "name": "grid[1]", "version": 1},
            {"operation": "mul", "name": "top", "version": 1},
        ],
    }
    assert lines(report)["grid.mul_(2)"].bumps[0].aliases == ("top",)


def test_only_what_the_user_gets_is_a_view(notebook):
    notebook.setup("import numpy as np\nx, y = torch.ones(2, 2), torch.ones(2, 2)")
    found = notebook.check("""
        print(x)
        listed = x.tolist()
        size = np.shape(x)
        table = np.asarray(x)
        for key, value in nn.Linear(2, 2).state_dict().items():
            pass
        for i, (a, b) in enumerate(zip(x, y)):
            c = a + b
        first, second = x.chunk(2)
        edges = x.nonzero().t()
    """).lines
    assert [(view.name, view.owner) for line in found for view in line.views] == [
        ("a", "x"),
        ("b", "y"),
        ("first", "x"),
        ("second", "x"),
        ("edges", None),
    ]


def test_an_augmented_item_assignment_shows_both_of_its_bumps(notebook):
    report = notebook.check("x = torch.ones(2, requires_grad=True).exp()\nx[:1] += 1")
    assert notebook["x._version"] == 2
    assert lines(report)["x[:1] += 1"].bumps == [Bump("x", 0, 2)]
    assert "x v0→2" in str(report)


def test_another_spelling_of_a_name_is_no_alias(notebook):
    notebook.setup("net = nn.Sequential(nn.Linear(2, 2)).requires_grad_(False)")
    assert notebook.check("net[0].bias.zero_();").lines[0].bumps == [Bump("net[0].bias", 1, 2)]


def test_lines_that_copy_or_only_rebind_say_so(notebook):
    found = lines(
        notebook.check("""
        grid = torch.ones(2, 2)
        picked = grid[[0]]
        same = grid
        count = size = 3
        other = count
        grid = same + other
        grid = grid + 1
        last = grid
    """)
    )
    assert notes(found["picked = grid[[0]]"]) == ["`grid[[0]]` is a copy, not a view"]
    assert notes(found["same = grid"]) == [
        "`same` is only another name for `grid`: nothing is copied"
    ]
    assert notes(found["grid = grid + 1"]) == [
        "`grid` now names a new tensor; the old one is not changed"
    ]
    assert [note.kind for note in found["last = grid"].notes] == ["rebinding"]
    assert "other = count" not in found and not found["grid = same + other"].notes


def test_a_view_names_the_owner_as_it_was_called_on_that_line(notebook):
    notebook.setup("net = nn.Linear(2, 2)\nbig = torch.ones(2, 2)\nold = big[0]")
    found = notebook.check("""
        h = torch.ones(2, 2)
        q = h.view(4)
        k = q[1:]
        kept, h = h, torch.zeros(1)
        m = k[1:]
        a = net.weight[0]
        b = a.detach()[1:]
        c = old[1:]
    """).lines
    owners = {view.name: view.owner for line in found for view in line.views}
    weight = "net.weight"
    assert owners == {"q": "h", "k": "h", "m": "kept", "a": weight, "b": weight, "c": "big"}


@pytest.mark.parametrize(
    ("write", "name"),
    [
        ("x.relu_()", "x"),
        ("x[0].relu_()", "x"),
        ("x.data.mul_(2)", "x"),
        ("x.data = x.data + 1", "x"),
        ("x.detach().mul_(2)", "x.detach()"),
        ("array[0] = 7", "array"),
        ("nn.ReLU(inplace=True)(x[0])", "x"),
    ],
)
def test_saves_and_bumps_have_the_versions_that_pytorch_has(notebook, write, name):
    report = notebook.check(f"""
        x = (torch.ones(2, 2, requires_grad=True) * 2).add_(1)
        array = x.detach().numpy()
        {write}
    """)
    line, version = lines(report)[write], notebook["x._version"]
    assert [(bump.name, bump.before, bump.after) for bump in line.bumps] == [(name, 1, version)]
    assert [save.version for save in line.saves] == [version] * ("relu" in write.lower())


def test_a_sparse_save_is_listed_and_its_write_located(notebook):
    report = notebook.check("""
        adjacency = torch.eye(2).to_sparse()
        y = torch.sparse.mm(adjacency, torch.ones(2, 1, requires_grad=True))
        adjacency.values().mul_(2)
        y.sum().backward()
    """)
    assert [save.name for save in report.lines[1].saves] == ["adjacency"]
    assert [(f.saves[0].line, f.writes[0].line) for f in report.findings] == [(3, 4)]


def test_a_save_inside_a_transform_is_located(notebook):
    report = notebook.check("""
        def loss(x):
            p = x.sigmoid()
            p[0] = 0.5
            return p.sum()
        torch.vmap(torch.func.grad(loss))(torch.ones(3, 2))
    """)
    assert [(f.saves[0].line, f.writes[0].line) for f in report.findings] == [(3, 4)]


def test_a_write_to_what_a_hook_kept_is_shown(notebook):
    notebook.setup("net = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))\nkept = {}")
    line = notebook.check("""
        net[0].register_forward_hook(lambda module, _, out: kept.update(a=out.detach()))
        net(torch.ones(1, 2)).sum().backward()
    """).lines[-1]
    assert [(bump.name, bump.after) for bump in line.bumps] == [("kept['a']", 1)]
    assert notes(line)[0].startswith("overwrites what `kept['a']` held")


def test_a_place_inside_a_package_has_that_line_too(notebook):
    notebook.setup("""
        import transformers
        from transformers.models.resnet.modeling_resnet import ResNetBasicLayer
        block = ResNetBasicLayer(2, 2)
        block.layer.append(nn.Sigmoid())
    """)
    report = notebook.check("block(torch.ones(1, 2, 3, 3)).sum().backward()")
    inside = report.to_dict()["findings"][0]["writes"][0]["inside"]
    assert inside["package"] == "transformers" and "+= residual" in inside["code"]
    assert inside["version"] == notebook["transformers.__version__"]
    assert inside["file"] in str(report) and inside["code"] in str(report)


def test_a_view_is_listed_even_if_only_its_method_is_used(notebook):
    report = notebook.check("x = torch.ones(2, 2)\ny = x[0].clone() + x[1].view(2).sum()")
    assert [view.name for view in report.lines[1].views] == ["x[0]", "x[1].view(2)"]
