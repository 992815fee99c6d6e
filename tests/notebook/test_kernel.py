"""The magics in a real ipykernel."""

import re
import time

import pytest

from tests.notebook.kernels import Kernel
from tests.notebook.training import DATA, IMPORTS, NET, OPTIMIZER, TRAIN

MAGIC = "%%autograd_check\n"
FAULT = "y = w.exp()\ny[0] = 1\ny.sum().backward()"
IS_OFF = "(torch._C._len_torch_dispatch_stack(), 'numpy' in vars(torch.Tensor))"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kernel")


@pytest.fixture(scope="module")
def running(folder):
    kernel = Kernel(folder)
    yield kernel
    kernel.stop()


@pytest.fixture
def kernel(running):
    setup = "%load_ext inplace_magic\nimport torch\nw = torch.ones(2, requires_grad=True)"
    assert running.run(setup).content["status"] == "ok"
    yield running
    assert running.run(IS_OFF).value == ["(0, False)"]


def test_names_stay_and_the_last_expression_shows(kernel):
    reply = kernel.run(MAGIC + "kept = w * 3\nkept.tolist()")
    assert reply.value == kernel.run("kept.tolist()").value == ["[3.0, 3.0]"]
    assert reply.report.startswith("ok:")


def test_a_semicolon_hides_the_last_expression(kernel):
    assert kernel.run(MAGIC + "w * 3;").value == []


def test_shell_lines_magics_and_await(kernel):
    cell = "import asyncio\n!echo from-shell\n%pwd\nawait asyncio.sleep(0)\n" + FAULT
    reply = kernel.run(MAGIC + cell)
    assert "from-shell" in reply.printed
    assert "line 7 overwrites `y`, which backward still needs for line 6" in reply.report


def test_pytorchs_error_fails_the_cell_without_burying_the_report(kernel):
    plain, checked = kernel.run(FAULT), kernel.run(MAGIC + FAULT)
    assert checked.content["status"] == "error"
    assert checked.content["evalue"] == plain.content["evalue"]
    assert len(checked.traceback.splitlines()) <= 4
    assert set(checked.of("display_data")[0]["data"]) == {"text/plain", "text/html"}
    assert checked.report.startswith("error[saved-modified]") and "\x1b" not in checked.report
    assert "_engine_run_backward" in kernel.run("%tb").traceback


def test_a_failure_stops_run_all(kernel):
    kernel.client.execute(MAGIC + "import time; time.sleep(0.5)\n" + FAULT)
    queued = kernel.client.execute("reached = True")
    while (reply := kernel.client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != queued:
        pass
    assert reply["content"]["status"] == "aborted"
    time.sleep(0.5)  # the kernel goes on aborting for a moment


def test_an_interrupt_stops_the_cell_and_shows_what_was_seen(kernel):
    reply = kernel.run(MAGIC + "print('go', flush=True)\nwhile True:\n    y = w * w", "go")
    assert reply.content["ename"] == "KeyboardInterrupt"
    assert reply.report.startswith("stopped: KeyboardInterrupt") and "y = w * w  ×" in reply.report


def test_a_bad_flag_is_a_usage_error_and_the_cell_does_not_run(kernel):
    reply = kernel.run("%%autograd_check --nonsense\nran = True")
    assert reply.content["status"] == "error" and "UsageError" in reply.printed
    assert kernel.run("'ran' in dir()").value == ["False"]


@pytest.mark.parametrize("line", ["w + torch.ones(3)", "1 +", "missing"])
def test_other_errors_look_as_they_do_without_the_magic(kernel, line):
    def shown(first_line):
        text = kernel.run(f"{first_line}\n\n\n\n{line}").traceback
        return re.sub(r"In\[\d+\]|\d+\.py", "", text)

    plain, checked = shown("pass"), shown(MAGIC.strip())
    assert [row for row in checked.splitlines() if "autograd_check" not in row] == [
        row for row in plain.splitlines() if not row.endswith(" pass")
    ]


def test_loading_twice_reloading_and_unloading(kernel):
    kernel.run("%load_ext inplace_magic\n%reload_ext inplace_magic")
    assert kernel.run(MAGIC + FAULT).report.startswith("error")
    kernel.run("%unload_ext inplace_magic")
    assert "not found" in kernel.run(MAGIC + "1").printed


def test_time_beneath_the_magic_and_run_cell_magic(kernel):
    reply = kernel.run(MAGIC + "%%time\n" + FAULT)
    assert "line 4 overwrites" in reply.report
    reply = kernel.run(f"get_ipython().run_cell_magic('autograd_check', '', {FAULT!r})")
    assert reply.content["status"] == "error" and "line 3 overwrites" in reply.report


def test_watching_every_cell_is_silent_until_there_is_a_finding(kernel):
    kernel.run("%autograd_check on")
    assert kernel.run("y = w.exp()").of("display_data") == []
    (warning,) = kernel.run("y += 1").printed.splitlines()
    assert warning.startswith("warning: line 1 overwrites")
    assert kernel.run("print(1)").of("display_data") == []
    assert kernel.run("y.sum().backward()").report.startswith("error[saved-modified]")
    assert kernel.run(MAGIC + "w * 2").report.startswith("ok")
    kernel.run("%autograd_check off")
    assert kernel.run(FAULT).of("display_data") == []


def test_autograd_fix_inserts_and_prints_one_cell_with_the_whole_fix(kernel):
    kernel.run("def grow(t):\n    return t.exp()")
    kernel.run(MAGIC + "y, z = grow(w), w.tanh()\ny[0] = 1\nz[0] = 1\n(y + z).sum().backward()")
    reply = kernel.run("%autograd_fix")
    (cell,) = (payload["text"] for payload in reply.content["payload"])
    assert cell.startswith(MAGIC) and cell in reply.printed
    assert cell.index("return t.exp().clone()") < cell.index("y, z = grow(w), w.tanh().clone()")
    assert kernel.run(cell).report.startswith("ok")


def test_the_way_from_an_error_to_training(kernel):
    for cell in (IMPORTS, NET, DATA, "model = Net()", OPTIMIZER):
        kernel.run(cell)
    assert "put `%%autograd_check` on the first line" in kernel.run(TRAIN).printed
    assert "%autograd_fix" in kernel.run(MAGIC + TRAIN).report
    (inserted,) = kernel.run("%autograd_fix").content["payload"]
    assert kernel.run(inserted["text"]).report.startswith("ok")
    assert kernel.run("losses[-1] < losses[0] / 2").value == ["True"]


def test_the_debugger_opens_as_it_does_without_the_magic(kernel):
    kernel.run(
        "opened = []\nget_ipython().debugger = lambda force=False: opened.append(1)\n%pdb on"
    )
    kernel.run(MAGIC + FAULT)
    assert kernel.run("%pdb off\ndel get_ipython().debugger\nopened").value == ["[1]"]


def test_watching_lightly_names_the_writing_line(kernel):
    kernel.run("%autograd_check on --light")
    assert kernel.run("y = w.exp()\ny += 1").of("display_data") == []
    report = kernel.run(FAULT).report
    kernel.run("%autograd_check off")
    assert report.startswith("error[saved-modified]: line 2 writes in place to `y`")


def test_verify_shows_progress_and_ends_as_one_display(kernel):
    reply = kernel.run(
        "%%autograd_check --verify\nimport time; time.sleep(0.9)\nprint('once')\n" + FAULT
    )
    assert reply.of("display_data")[0]["data"]["text/plain"].startswith("verifying")
    assert "match the reference" in " ".join(reply.report.split()) and reply.printed == "once\n"


@pytest.mark.parametrize(
    ("write", "kind"), [("y += 1", "saved-modified"), ("w += 1", "leaf-write")]
)
def test_run_inside_a_checked_cell(kernel, folder, write, kind):
    script = (
        f"import torch\nw = torch.ones(1, requires_grad=True)\ny = w.exp()\n{write}\ny.backward()"
    )
    (folder / "train.py").write_text(script)
    assert f"error[{kind}]: line 4 of train.py" in kernel.run(MAGIC + "%run train.py").report


def test_the_context_manager_in_a_cell(kernel):
    cell = "import inplace_magic as im\nwith im.autograd_check():\n    y = w.exp()\n    y += 1"
    assert kernel.run(cell).report.startswith("warning[saved-modified]: line 4 overwrites")


def test_help(kernel):
    page = kernel.run("%%autograd_check?").content["payload"][0]["data"]["text/plain"]
    assert "--rollback" in page and "appends to a log are repeated" in " ".join(page.split())
