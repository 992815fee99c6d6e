import contextlib
import subprocess

import pytest
from IPython.core.error import UsageError

from inplace_magic.check import Check
from inplace_magic.notebook.fix.fix_magic import chosen
from inplace_magic.report import Fix, Report


@pytest.mark.parametrize(
    "line", ["", "maybe", "on --verify", "on --by colour", "off now", "on --light --by op"]
)
def test_the_line_magic_refuses_what_it_cannot_do(notebook, line):
    with pytest.raises(UsageError):
        notebook.shell.run_line_magic("autograd_check", line)


def test_a_terminal_waits_for_the_body_of_the_cell(notebook):
    assert notebook.shell.check_complete("%%autograd_check\nx = 1")[0] == "incomplete"
    assert notebook.shell.check_complete("%%autograd_check\nx = 1\n\n")[0] == "complete"


def test_autograd_fix_without_a_fix(notebook):
    notebook.check("x = torch.ones(1)")
    with pytest.raises(UsageError, match="found nothing to fix"):
        notebook.shell.run_line_magic("autograd_fix", "")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_gets_a_diff_that_git_applies(
    notebook, tmp_path, monkeypatch, capsys, newline, encoding
):
    name = f"layers_{len(newline)}_{len(encoding)}"
    source = "# größer\ndef grow(t):\n    return t.exp()".replace("\n", newline)
    path = tmp_path / f"{name}.py"
    path.write_bytes(source.encode(encoding))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    notebook.run(f"from {name} import grow")
    report = notebook.check(
        "y = grow(torch.ones(2, requires_grad=True))\ny[0] = 1\ny.sum().backward()", "--verify"
    )
    assert (report.findings[0].saves[0].file, report.findings[0].saves[0].line) == (path.name, 3)
    assert report.fix.verified

    capsys.readouterr()
    notebook.run("%autograd_fix")
    assert path.read_bytes() == source.encode(encoding)
    subprocess.run(["git", "apply"], input=capsys.readouterr().out.encode(), check=True)
    assert path.read_bytes() == f"{source}.clone()".encode(encoding)


def test_an_interrupted_cell_says_that_it_was_not_rolled_back(notebook):
    notebook.run("x = torch.zeros(1)")
    report = notebook.check("x += 1\nraise KeyboardInterrupt", "--rollback")
    assert notebook["x.item()"] == 1 and "nothing was rolled back" in str(report)


def test_an_interrupt_as_a_check_ends_leaves_no_patch_on_the_shell(notebook, monkeypatch):
    finish, show = Check.finish, notebook.shell.showtraceback

    def interrupted(*args):
        finish(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(Check, "finish", interrupted)
    with contextlib.suppress(KeyboardInterrupt):  # IPython 7 lets it through
        notebook.run("%%autograd_check\npass")
    assert notebook.shell.showtraceback is show


def test_a_cell_that_kept_going_is_verified_and_rolled_back(notebook, fix):
    notebook.run("w = torch.ones(2, requires_grad=True)")
    cell = "h = w.tanh()\nh += 1\nh.sum().backward()"
    report = notebook.check(cell, "--keep-going --verify --rollback")
    assert notebook.error is None and report.has_error and report.fix.verified
    assert notebook["w.grad"] is None
    assert notebook.check_as_typed(fix()[0]).ok


def test_a_wrong_number_names_the_plain_fix_and_a_partial_fix_is_taken():
    whole, other = (Fix(summary, True, "", []) for summary in ("whole", "other"))
    with pytest.raises(UsageError, match="`%autograd_fix` for the fix or `%autograd_fix 1`"):
        chosen(Report(fix=whole, alternatives=[other]), 2)
    assert chosen(Report(partial_fix=whole, alternatives=[other]), None) is whole
