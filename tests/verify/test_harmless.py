"""What `--verify` and `--rollback` leave alone, decline, or own up to."""

import atexit
import gc
import multiprocessing
import signal
import sys
import weakref

import pytest
import torch

from inplace_magic.torch_compat import tensor_state
from inplace_magic.verify.undo import arrays, journal, undo

FAULT = "h = torch.tanh(w)\nh[0] = 0\nh.sum().backward()\n"


@pytest.fixture
def notebook(notebook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook.run("import os, threading, time\nw = torch.ones(3, requires_grad=True)")
    return notebook


def largest_allocation(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    return max(event.cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize(
    "use",
    ["frozen @ w", "F.linear(w, frozen)", "Product.apply(w, frozen)", "row.zero_().sum() + w"],
)
def test_what_is_only_read_is_not_copied(notebook, monkeypatch, use):
    monkeypatch.setattr(journal, "BLOCK", 4096)
    notebook.setup("""
        frozen, w = torch.rand(2048, 1024), torch.zeros(1024, requires_grad=True)
        row = frozen[7]
        class Product(torch.autograd.Function):
            def forward(ctx, x, weight):
                ctx.weight = weight
                return weight @ x
            def backward(ctx, gradient):
                return gradient @ ctx.weight, None
    """)
    reports = []
    cell = FAULT.replace("tanh(w)", f"tanh({use})")
    assert largest_allocation(lambda: reports.append(notebook.check(cell, "--verify"))) < 1 << 20
    assert reports[0].fix.verified


def test_the_reference_copies_a_large_weight_that_is_written(notebook):
    notebook.setup("weight, x = torch.rand(512, 512), torch.ones(512, requires_grad=True)")
    cell = "y = weight @ x\nweight.mul_(2)\ny.sum().backward()"
    assert notebook.check(cell, "--verify").fix.verified


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "unused",
    [
        "data = np.zeros((20000, 64)); s = [data[i : i + 256] for i in range(19000)]",
        "s = torch.sparse_coo_tensor([[0], [0]], [1.0], (50000, 50000)).to_sparse_csr()",
        "class P:\n __slots__ = ('a',)\n def __getattr__(self, n): raise KeyError(n)\ns = P()",
        "s = torch.ones(3).to(torch.float8_e4m3fn), torch.ones(3, device='meta')",
        "np.save('x', np.ones(5000)); s = torch.from_numpy(np.load('x.npy', mmap_mode='r'))",
        "s = np.memmap('x', 'f', 'w+', shape=(5000,)); t = torch.from_numpy(s); s._mmap.close()",
        "import types; s = types.SimpleNamespace(rate=1, stream=(i for i in range(3)))",
    ],
)
def test_odd_objects_do_not_stand_in_the_way(notebook, unused):
    notebook.run(unused)
    assert notebook.check(f"id(s)\n{FAULT}", "--verify --rollback").fix.verified


THREAD = """
    results, stop = [], threading.Event()
    def download():
        global produced
        produced = 0
        while not stop.wait(0.001):
            results.append(produced)
            produced += 1
    thread = threading.Thread(target=download)
    thread.start()
"""


@pytest.mark.parametrize("line", ["pass", "len(results)", "produced"])
def test_a_background_thread_loses_nothing(notebook, line):
    notebook.setup(THREAD)
    try:
        report = notebook.check(f"time.sleep(0.05); {line}\n{FAULT}", "--verify --rollback")
    finally:
        notebook.run("stop.set(); thread.join()")
    assert notebook["results == list(range(produced))"]
    assert (report.fix.verified is True) == (line == "pass")
    assert ("another thread is using" in report.fix.verification) == (line != "pass")


@pytest.mark.parametrize(
    ("setup", "line", "reason"),
    [
        ("g = (i for i in range(9))\ndef batch(): return next(g)", "batch()", "`g` is an iterator"),
        ("its = {'a': zip(range(9), range(9))}", "next(its['a'])", "`its` is an iterator"),
        ("import queue; q = queue.Queue(); q.put(1)", "q.get()", "`q` is an iterator"),
        ("big = np.zeros(999)", "big += 1", "did to `big` cannot be undone"),
        ("log = open('log', 'w')", "log.close()", "did to `log` cannot be undone"),
        ("x = torch.ones(9)", "x.untyped_storage().resize_(0)", "did to `x` cannot be undone"),
        (
            "x = torch.ones(9)",
            "with torch._C._DisableTorchDispatch(): x.add_(1)",
            "did to `x` cannot be undone",
        ),
        (
            "x = torch.ones(9)",
            "t = threading.Thread(target=lambda: x.data.add_(1)); t.start(); t.join()",
            "code ran in another thread",
        ),
        ("f = torch.compile(lambda t: t + 1, backend='eager')", "f(w)", "compiled code ran"),
        ("loss = w.exp().sum()", "loss.backward()", "graph from an earlier cell"),
    ],
)
def test_what_cannot_be_undone_is_run_once_and_named(notebook, monkeypatch, setup, line, reason):
    monkeypatch.setattr(arrays, "MAX_COPIED_BYTES", 100)
    notebook.run(setup)
    cell = f"with open('runs', 'a') as runs: runs.write('x')\n{line}\n{FAULT}"
    report = notebook.check(cell, "--verify --rollback")
    assert notebook["os.path.getsize('runs')"] == 1
    assert report.fix.verified is None and reason in report.fix.verification
    assert "The rollback is partial" in report.aftermath[0]
    assert "runs" in report.aftermath[1]


def test_a_rollback_rewinds_the_iterator_of_a_list(notebook):
    notebook.run("batches = iter([1, 2, 3])")
    report = notebook.check(f"next(batches)\n{FAULT}", "--rollback")
    assert notebook["next(batches)"] == 1 and report.aftermath[0].startswith("Nothing")


def test_an_iterator_that_the_cell_makes_anew_is_no_obstacle(notebook):
    cell = f"batches = iter([1, 2, 3])\nnext(batches)\n{FAULT}"
    assert all(notebook.check(cell, "--verify").fix.verified for _ in range(2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("setup", "line", "reading", "is_ended"),
    [
        ("big = np.zeros(999)", "big[1:] += 1", "big.sum() + (not big.flags.writeable)", True),
        ("big = np.zeros(999)", "torch.from_numpy(big).add_(1)", "big.sum()", False),
        (
            "np.save('x', np.zeros(9)); x = torch.from_numpy(np.load('x.npy', mmap_mode='r'))",
            "x += 1",
            "x.sum()",
            True,
        ),
        (
            "x = torch.zeros(1)",
            "threading.Thread(target=lambda: x.data.add_(1)).start()",
            "x.item()",
            True,
        ),
        ("loss = w.exp().sum()", "loss.backward()", "loss.backward() or 0", True),
        ("torch.save(0, 'model')", "torch.save(1, 'model')", "torch.load('model')", True),
        ("torch.save(0, 'model')", "!rm model", "torch.load('model')", True),
        ("pass", "torch.save(1, 'model')", "os.path.exists('model')", False),
        ("x = torch.zeros(1)", "torch.compile(lambda: x.add_(1))()", "x.item()", False),
        ("pass", "os.chdir('..'); os.environ['TRIAL'] = '1'", "'TRIAL' in os.environ", False),
    ],
)
def test_what_only_a_trial_gets_to_does_no_harm(
    notebook, monkeypatch, setup, line, reading, is_ended
):
    monkeypatch.setattr(arrays, "MAX_COPIED_BYTES", 100)
    notebook.run(setup)
    report = notebook.check(FAULT + line, "--verify")
    assert report.fix.verified, report.fix.verification
    assert ("for 1 backward pass" in report.fix.verification) == is_ended
    assert notebook[reading] == 0 and not any("trial" in line for line in report.aftermath)


def test_a_trial_that_ends_before_the_failure_proves_nothing(notebook):
    notebook.run("import functools; once = functools.cache(lambda: None); torch.save(0, 'model')")
    cell = f"if once.cache_info().currsize: os.remove('model')\nonce()\n{FAULT}"
    fix = notebook.check(cell, "--verify").fix
    assert fix.verified is None and "a trial would have deleted" in fix.verification


@pytest.mark.filterwarnings("ignore")
def test_a_users_module_and_a_scripted_model_are_put_back(notebook, tmp_path, monkeypatch):
    (tmp_path / "tally.py").write_text(
        "n, seen, unused = 0, [], iter('abc')\ndef add():\n global n\n n += 1\n seen.append(n)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tally", raising=False)
    notebook.run(
        "import tally; norm = getattr(torch.jit, 'script', lambda m: m)(nn.BatchNorm1d(1))"
    )
    assert notebook.check(f"tally.add(); norm(torch.rand(2, 1))\n{FAULT}", "--verify").fix.verified
    assert notebook["tally.n, tally.seen, norm.num_batches_tracked.item()"] == (1, [1], 1)
    del sys.modules["tally"]


def test_a_step_that_fails_stops_no_other_and_is_reported(notebook, monkeypatch):
    notebook.run("a, moved, z = torch.zeros(1), torch.zeros(1), []")
    monkeypatch.setattr(tensor_state, "set_data", None)
    cell = f"a += 1; moved.data = torch.ones(2); z.append(1)\n{FAULT}"
    report = notebook.check(cell, "--rollback")
    assert notebook["a.item(), z"] == (0, [])
    assert "`moved` could not be put back" in report.aftermath[0]


def test_an_internal_error_before_the_cell_lets_it_run(notebook, monkeypatch):
    monkeypatch.setattr(undo, "Journal", None)
    notebook.run("%%autograd_check --rollback\nran = True")
    assert notebook["ran"]


def test_copies_and_workers_are_gone_at_the_end(notebook, monkeypatch):
    copies = []
    keep = journal.Record

    def noting(*args):
        record = keep(*args)
        copies.extend([weakref.ref(record.before)] if torch.is_tensor(record.before) else [])
        return record

    monkeypatch.setattr(journal, "Record", noting)
    notebook.run("x = torch.zeros(9)")
    cell = f"""x += 1
{FAULT}
loader = torch.utils.data.DataLoader([0] * 9, num_workers=1, multiprocessing_context="fork")
cycle = [iter(loader)]
cycle.append(cycle)
"""
    gc.disable()
    try:
        assert notebook.check(cell, "--verify").fix.verified
        assert copies and not any(copy() is not None for copy in copies)
        for worker in multiprocessing.active_children():
            worker.join(3)  # The loader does not wait for a worker that it has had to terminate.
        assert multiprocessing.active_children() == []
    finally:
        gc.enable()


@pytest.mark.parametrize("flags", ["--verify", "--verify --rollback"])
def test_wherever_an_interrupt_lands_only_the_flags_decide_what_stands(
    notebook, monkeypatch, flags
):
    steps = []

    def interrupting(original):
        def step(*args):
            steps.append(None)
            if len(steps) == moment:
                signal.raise_signal(signal.SIGINT)
            return original(*args)

        return step

    monkeypatch.setattr(undo.Undo, "_try", interrupting(undo.Undo._try))
    cell = f"x += 1; log.append(1)\n{FAULT}x += 1; log.append(2)"
    handler = signal.getsignal(signal.SIGINT)
    for moment in (1, 5, 12, 20, 23, 30):  # noqa: B007
        notebook.run("x, log = torch.zeros(1), []")
        steps.clear()
        report = notebook.check(cell, flags)
        assert notebook["x.item(), log"] == ((0, []) if "--rollback" in flags else (1, [1]))
        assert "interrupted" in report.fix.verification
    assert signal.getsignal(signal.SIGINT) is handler


def test_an_interrupt_ends_a_trial_at_once(notebook):
    notebook.run("import signal; x = torch.zeros(1)")
    cell = f"{FAULT}x += 1; signal.raise_signal(signal.SIGINT); time.sleep(999)"
    report = notebook.check(cell, "--verify")
    assert "interrupted" in report.fix.verification and notebook["x.item()"] == 0


@pytest.mark.parametrize("mode", ["w", "a", "w+"])
def test_a_trial_neither_writes_to_an_open_file_nor_closes_it(notebook, tmp_path, mode):
    notebook.run(f"import csv\nlog = open('log', {mode!r}, newline='')\nrows = csv.writer(log)")
    cell = f"log.write('start,')\n{FAULT}rows.writerow(['trial'])\nlog.close()"
    assert notebook.check(cell, "--verify").fix.verified
    notebook.run("log.write('end'); log.close()")
    assert (tmp_path / "log").read_text() == "start,end"


@pytest.mark.parametrize(
    ("setup", "count", "is_verified"),
    [
        ("it = weakref.proxy(box)", "it.n", True),
        ("it = weakref.WeakKeyDictionary({box: 0})", "it[box]", True),
        ("it = multiprocessing.Value('i', 0)", "it.value", False),
        pytest.param(
            "it = torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).eval()",
            "it.training",
            True,
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no TorchScript"),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_state_behind_an_indirection_changes_once(notebook, setup, count, is_verified):
    notebook.run(f"import multiprocessing, weakref\nclass Box: n = 0\nbox = Box()\n{setup}")
    change = f"{count} = not {count}" if "training" in count else f"{count} += 1"
    fix = notebook.check(f"{change}\n{FAULT}", "--verify").fix
    assert notebook[count] == 1
    assert fix.verified if is_verified else "`it` cannot be undone" in fix.verification


def test_settings_that_only_a_trial_reached_are_put_back(notebook):
    def settings():
        return (
            torch.are_deterministic_algorithms_enabled(),
            torch.get_float32_matmul_precision(),
            torch.backends.cudnn.benchmark,
            torch.get_default_device(),
            torch._C._len_torch_function_stack(),
        )

    before = settings()
    changes = "torch.use_deterministic_algorithms(True)\ntorch.backends.cudnn.benchmark = True\n"
    changes += "torch.set_float32_matmul_precision('medium')\ntorch.set_default_device('meta')"
    assert notebook.check(FAULT + changes, "--verify").fix.verified
    assert settings() == before


def test_a_signal_is_handled_as_the_real_run_arranged(notebook):
    earlier = signal.getsignal(signal.SIGTERM)
    notebook.run("import signal")
    cell = (
        "steps = []\nsignal.signal(signal.SIGTERM, lambda *_, mine=steps: mine.append('saved'))\n"
    )
    try:
        assert notebook.check(cell + FAULT, "--verify").fix.verified
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert notebook["steps"] == ["saved"]


def test_only_the_real_run_leaves_something_to_do_at_exit(notebook, monkeypatch):
    registered = []
    monkeypatch.setattr(atexit, "register", lambda handler, *args: registered.append(args))
    notebook.run("import atexit")
    cell = f"atexit.register(print, 'reached')\n{FAULT}atexit.register(print, 'not reached')"
    assert notebook.check(cell, "--verify").fix.verified
    assert [args for args in registered if args] == [("reached",)]
