"""Late saves get their slots only on demand. The report is the same as if they had had them."""

import re
import textwrap

import pytest

from inplace_magic.torch_compat.versions import READS_SLOTS
from inplace_magic.trace import waiting

pytestmark = pytest.mark.skipif(not READS_SLOTS, reason="nothing waits on this version")

SETUP = """
import threading, weakref
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
scale, x = torch.ones(3), torch.randn(4, 3)
links = torch.eye(4).to_sparse()
opt = torch.optim.SGD(model.parameters(), 0.1)
def elsewhere(job):
    thread = threading.Thread(target=job)
    thread.start()
    thread.join()
"""
LOOP = """
for step in range(12):
    opt.zero_grad()
    hidden = model(x) * 0.5
    gated = hidden.sigmoid() * scale
    out = torch.sparse.mm(links, gated).exp()
    loss = (out * hidden).sum()
    if step == 10:
{before}
    loss.backward()
    if step == 10:
{after}
    opt.step()
"""
# What step 10 does before its backward and after it, and the kinds that are then found.
EVENTS = {
    "nothing": ("pass", "pass", []),
    "a write to an input": ("scale.add_(1)", "pass", ["saved-modified"]),
    "a write to a result": ("out[0] = 0", "pass", ["saved-modified"]),
    "a write to a sparse tensor": ("links.mul_(2)", "pass", ["saved-modified"]),
    "a write to what nobody saved": ("loss.add_(1)", "pass", []),
    "a write to what nobody saved, then to an input": (
        "torch.zeros(3).add_(1); (x * scale).exp(); scale.detach()[1:].add_(1)",
        "pass",
        ["saved-modified"],
    ),
    "an early step": ("loss.backward(retain_graph=True); opt.step()", "pass", ["saved-modified"]),
    "a write on another thread": ("elsewhere(lambda: scale.add_(1))", "pass", ["saved-modified"]),
    "a hook that writes in time": (
        "out.register_hook(lambda g: scale.add_(1) is None or None)",
        "pass",
        ["saved-modified"],
    ),
    "a hook that writes silently": (
        "out.register_hook(lambda g: scale.data.add_(1) is None or None)",
        "pass",
        ["silent-write"],
    ),
    "a hook that writes too late": (
        "hidden.register_hook(lambda g: scale.add_(1) is None or None)",
        "pass",
        [],
    ),
    "a hook that bumps unseen": (
        "out.register_hook(lambda g: torch.autograd.graph.increment_version(scale))",
        "pass",
        ["saved-modified"],
    ),
    ".data": ("scale.data.mul_(2)", "pass", ["silent-write"]),
    "assigning .data": ("scale.data = scale * 2", "pass", ["silent-write"]),
    "NumPy": ("scale.numpy()[:] = 2", "pass", ["silent-write"]),
    "DLPack": ("np.from_dlpack(scale)", "pass", []),
    "a refused write": ("model[2].weight.add_(1)", "pass", ["leaf-write"]),
    "a second backward": ("pass", "loss.backward()", ["graph-reused"]),
    "a gradient first": ("torch.autograd.grad(loss, out)", "pass", ["graph-reused"]),
    "a write after backward": ("pass", "scale.add_(1); out.zero_()", []),
    "a write to a result after backward": ("pass", "out.zero_()", []),
    "no backward": ("scale.add_(1); break", "pass", ["saved-modified"]),
}


def cell(before, after):
    return LOOP.format(before=" " * 8 + before, after=" " * 8 + after)


@pytest.mark.parametrize("event", EVENTS)
def test_the_report_is_that_of_slots_made_at_once(event, notebook, monkeypatch):
    before, after, kinds = EVENTS[event]
    waited, add = [], waiting.Waiting.add
    monkeypatch.setattr(waiting.Waiting, "add", lambda *args: waited.append(1) or add(*args))

    def outcome():
        notebook.setup(SETUP)
        report = notebook.check(cell(before, after))
        assert [finding.kind for finding in report.findings] == kinds
        text = f"{report}{report.lines}{report.findings}{notebook.error}"
        return re.sub(r"(In ?\[|cell |input-)\d+(-\w+)?", "", text)

    late = outcome()
    assert waited
    waited.clear()
    monkeypatch.setattr(waiting, "READS_SLOTS", False)
    assert outcome() == late and not waited


def test_an_array_from_before_the_loop_is_still_watched(notebook):
    notebook.setup(SETUP)
    notebook.check("array = torch.from_dlpack(scale).numpy(); lent = np.from_dlpack(scale)")
    report = notebook.check(cell("array[:] = 2", "pass"))
    assert [place.code for place in report.findings[0].writes] == ["array[:] = 2"]


def test_a_large_array_is_watched_after_a_use_whose_result_was_dropped(notebook):
    notebook.setup("data = np.ones((3000, 100), 'f'); w = torch.ones(100, requires_grad=True)")
    report = notebook.check("""
        table = torch.from_numpy(data)
        baseline = (table @ w).detach()
        for step in range(12):
            loss = (table @ w).mean()
            if step == 10:
                data *= 2
            loss.backward()
    """)
    assert [place.code for place in report.findings[0].writes] == ["data *= 2"]


def test_a_saved_tensor_is_freed_as_soon_as_without_a_check(notebook):
    notebook.setup(SETUP)
    program = textwrap.dedent("""
        alive = []
        for step in range(12):
            hidden = model(x)
            late = hidden.exp()
            memory = weakref.ref(late.untyped_storage())
            hidden.register_hook(lambda g: alive.append(memory() is not None))
            loss = late.sum()
            del late
            loss.backward()
            dropped = weakref.ref(model(x).exp().untyped_storage())
            model(x)
            alive.append(dropped() is not None)
    """)
    notebook.check(program)
    assert notebook["alive"] == [False] * 24
