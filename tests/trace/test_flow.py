"""The gradient flow says what became of each backward line's gradient."""

import gc
import textwrap
import weakref

import pytest
import torch

from tests.support import check

SETUP = """
gen = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
dis = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
gen_opt, dis_opt = torch.optim.Adam(gen.parameters()), torch.optim.Adam(dis.parameters())
x = torch.randn(5, 3)
def loss():
    return dis(gen(x)).mean()
"""


@pytest.fixture
def notebook(notebook):
    notebook.setup(SETUP)
    return notebook


def in_loop(notebook, body, times=3):
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    report = notebook.check(f"for i in range({times}):\n{body}\n")
    assert notebook.error is None
    return report


def fates(row):
    return {reach.group: (reach.fate, reach.by and reach.by.code) for reach in row.reaches}


def notes(report):
    return [note for row in report.flow for note in row.notes]


def test_two_losses_and_two_optimizers(notebook):
    report = in_loop(
        notebook,
        """
        dis_opt.zero_grad()
        loss().backward()
        dis_opt.step()
        gen_opt.zero_grad()
        (-loss()).backward()
        gen_opt.step()
        """,
    )
    assert list(map(fates, report.flow)) == [
        {
            "gen (gen_opt)": ("cleared", "gen_opt.zero_grad()"),
            "dis (dis_opt)": ("used", "dis_opt.step()"),
        },
        {
            "gen (gen_opt)": ("used", "gen_opt.step()"),
            "dis (dis_opt)": ("cleared", "dis_opt.zero_grad()"),
        },
    ]
    assert notes(report) == []
    first = report.to_dict()["flow"][0]
    assert first["backward"]["line"] == 4
    assert "gen.0.weight" in first["reaches"][0]["parameters"]


@pytest.mark.parametrize(
    "clearing",
    [
        "dis.zero_grad()",
        "dis.zero_grad(set_to_none=False)",
        "dis_opt.zero_grad(set_to_none=False)",
        "for p in dis.parameters(): p.grad = None",
        "for p in dis.parameters(): del p.grad",
        "for p in dis.parameters(): p.grad.zero_()",
        "for p in dis.parameters(): p.grad.data.zero_()",
        "for p in dis.parameters(): p.grad.fill_(0)",
        "for p in dis.parameters(): p.grad *= 0",
        "for p in dis.parameters(): p.grad[:] = 0",
        "for p in dis.parameters(): p.grad = torch.zeros_like(p)",
        "for p in dis.parameters(): p.grad = torch.zeros_like(p.grad)",
        "torch._foreach_zero_([p.grad for p in dis.parameters()])",
    ],
)
def test_clearing_in_any_form(notebook, clearing):
    report = in_loop(notebook, f"loss().backward()\n{clearing}\ndis_opt.step()\ngen_opt.step()")
    assert fates(report.flow[0]) == {
        "gen (gen_opt)": ("used", "gen_opt.step()"),
        "dis (dis_opt)": ("cleared", clearing),
    }


@pytest.mark.parametrize(
    "update",
    [
        "for p in dis.parameters(): p.data -= 0.1 * p.grad",
        "for p in dis.parameters(): p.data.add_(p.grad.data, alpha=-0.1)",
        "for p in dis.parameters(): p.data = p.data - (p.grad + p.data) / 10",
        "fused.step()",
        "foreach.step()",
        "scaler.step(dis_opt); scaler.update()",
    ],
)
def test_updates_in_any_form(notebook, update):
    notebook.setup("""
        fused = torch.optim.Adam(dis.parameters(), fused=True)
        foreach = torch.optim.AdamW(dis.parameters(), foreach=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    """)
    report = in_loop(
        notebook,
        f"""
        scaler.scale(loss()).backward()
        nn.utils.clip_grad_norm_(dis.parameters(), 1.0)
        {update}
        for p in dis.parameters(): p.data.clamp_(-1, 1)
        dis.zero_grad(); gen.zero_grad()
        """,
    )
    assert list(fates(report.flow[0]).values()) == [
        ("cleared", "dis.zero_grad(); gen.zero_grad()"),
        ("used", update),
    ]


def test_a_write_that_reads_no_gradient_is_no_update(notebook):
    report = in_loop(
        notebook,
        """
        loss().backward()
        for p in dis.parameters(): p.data.mul_(0.99)
        """,
    )
    assert {fate for fate, _ in fates(report.flow[0]).values()} == {"pending"}


def test_a_gradient_that_is_replaced_by_its_half_is_still_used(notebook):
    body = "loss().backward()\nfor p in dis.parameters(): p.grad = p.grad / 2\ndis_opt.step()"
    assert fates(in_loop(notebook, body).flow[0])["dis (dis_opt)"] == ("used", "dis_opt.step()")


def test_a_closure(notebook):
    notebook.setup("""
        del dis_opt
        lbfgs = torch.optim.LBFGS(dis.parameters(), max_iter=3)
        def closure():
            lbfgs.zero_grad()
            value = loss() ** 2
            value.backward()
            return value
    """)
    report = in_loop(notebook, "lbfgs.step(closure)")
    assert fates(report.flow[0])["dis (lbfgs)"] == ("used", "lbfgs.step(closure)")


def test_a_step_inside_backward(notebook):
    notebook.setup("""
        own = {p: torch.optim.SGD([p], lr=0.1) for p in gen[0].parameters()}
        def hook(p):
            own[p].step()
            own[p].zero_grad()
        for p in own:
            p.register_post_accumulate_grad_hook(hook)
    """)
    report = in_loop(notebook, "gen[0](x).sum().backward()")
    assert set(fates(report.flow[0]).values()) == {("used", "own[p].step()")}


def test_a_long_accumulation(notebook):
    body = "dis[4](x[:, :1] * torch.ones(4)).sum().backward()\nif i == 59: dis_opt.step()"
    report = in_loop(notebook, body, 60)
    assert fates(report.flow[0]) == {"dis (dis_opt)": ("used", "if i == 59: dis_opt.step()")}


def test_a_line_that_first_runs_late(notebook):
    body = """
        gen_opt.zero_grad()
        gen(x).sum().backward()
        if i > 40:
            gen(x).mean().backward()
        gen_opt.step()
    """
    late = in_loop(notebook, body, 43).flow[1]
    assert fates(late) == {"gen (gen_opt)": ("used", "gen_opt.step()")}


def test_a_loss_that_trains_nothing_gets_a_note(notebook):
    body = "gen_opt.zero_grad()\ngen(x).sum().backward()\ngen_opt.step()\ngen(x).mean().backward()"
    report = in_loop(notebook, body)
    assert report.findings == []
    assert notes(report) == [
        "`gen(x).mean().backward()` trains nothing: "
        "its gradient is always cleared on line 3 before any step uses it."
    ]
    assert notes(in_loop(notebook, body + "\nsize = gen[0].weight.grad.norm()")) == []


def test_a_gradient_that_is_left_over_gets_a_note(notebook):
    report = in_loop(
        notebook,
        """
        dis(gen(x).detach()).mean().backward()
        dis_opt.step()
        dis_opt.zero_grad()
        loss().backward()
        gen_opt.step()
        gen_opt.zero_grad()
        """,
    )
    assert notes(report) == [
        "`loss().backward()` also trains `dis`: nothing clears that gradient, "
        "so the step on line 4 uses it together with the next loss's."
    ]


def test_one_loss_for_two_optimizers_is_not_left_over(notebook):
    body = "loss().backward()\ngen_opt.step()\nif i % 2: dis_opt.step(); dis_opt.zero_grad()"
    assert notes(in_loop(notebook, body, 5)) == []


def test_a_failed_backward_has_no_row(notebook):
    report = notebook.check("""
        value = loss()
        value.backward(retain_graph=True)
        dis_opt.step()
        value.backward()
    """)
    assert list(map(fates, report.flow)) == [
        {"gen (gen_opt)": ("pending", None), "dis (dis_opt)": ("used", "dis_opt.step()")}
    ]


def test_it_holds_neither_leaves_nor_gradients():
    def program():
        layer = torch.nn.Linear(2, 2)
        layer(torch.ones(2)).sum().backward()
        references = weakref.getweakrefcount(layer.weight)  # `swap_tensors` would refuse any
        held = [weakref.ref(each.untyped_storage()) for each in (layer.bias, layer.bias.grad)]
        del layer
        assert (references, [each() for each in held]) == (0, [None, None])

    gc.disable()
    try:
        report = check(program)
    finally:
        gc.enable()
    assert fates(report.flow[0]) == {"layer": ("pending", None)}


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_gradient_may_die_with_the_variables_of_a_function_that_was_called_from_c():
    def train(size):
        weight = torch.nn.Parameter(torch.ones(size))
        weight.sum().backward()

    report = check(lambda: list(map(train, [1, 2, 3])))
    assert report.ok and report.complete and len(report.flow) == 1
