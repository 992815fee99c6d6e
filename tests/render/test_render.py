"""Whole reports. `UPDATE_SNAPSHOTS=1 pytest tests/render` writes the snapshots anew."""

import html
import io
import os
import re
from pathlib import Path

import pytest
from nbconvert.filters.strings import clean_html

from inplace_magic.render.html import as_html
from inplace_magic.render.text import as_text
from inplace_magic.report import EditedSource, Finding, Fix, FlowRow, Place, Reach, Report
from tests.support import Notebook
from tests.test_cases import CASES, read

SNAPSHOTS = Path(__file__).parent / "snapshots"
SHOWN = [
    "row_view_matmul_written_back",
    "row_copy_matmul_written_back",
    "scratch_buffer_other_slice",
    "output_cloned_before_the_loss",
    "gan_d_step_before_g_backward",
    "numpy_staging_buffer_reused",
    "manual_sgd_step",
    "iterate_channels_normalise",
    "expanded_identity_filled",
    "matmul_out_into_slices",
    "inference_total_averaged_outside",
    "least_squares_gan_without_detach",
]
AWKWARD = "y = w.exp(); i = 0; y[i] = 1  # [bold]<script>$x$ \x1b[31m 日本\ny.sum().backward()"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def report_of(name):
    setup, cell = read(next(path for path in CASES if path.stem == name)).cells
    with Notebook() as notebook:
        notebook.run(setup)
        return notebook.check(cell)


@pytest.fixture
def awkward(notebook):
    notebook.run("w = torch.ones(2, requires_grad=True)")
    return notebook.check(AWKWARD)


@pytest.mark.parametrize("name", SHOWN)
def test_snapshot(name):
    # How many operators a line dispatches differs between PyTorch releases.
    text = re.sub(r"\d+ tensor operations", "N tensor operations", str(report_of(name)))
    path = SNAPSHOTS / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")


def test_choices_are_numbered_under_their_question_and_above_the_next_step():
    def choice(when, after):
        change = EditedSource("In[1]", "a = b\n", after, is_cell=True)
        return Fix("edit it", False, "`b` changes.", [change], when=when)

    choices = [choice("if it learns", "a = c\n"), choice("if it is fixed", "a = d\n")]
    finding = Finding("graph-reused", "error", "reused")
    report = Report([finding], alternatives=choices, question="`a` is old.", file="In[1]")
    report.next_step = "Run `%autograd_fix N`."
    assert as_text(report).partition("\n\n")[2].splitlines() == [
        "choose: `a` is old.",
        "  1  if it learns: edit it. `b` changes.",
        "      1 - a = b",
        "      1 + a = c",
        "  2  if it is fixed: edit it. `b` changes.",
        "      1 - a = b",
        "      1 + a = d",
        "Run `%autograd_fix N`.",
    ]
    page = re.sub(r"<[^>]+>", "", as_html(report))
    assert re.search(r"(?s)choose.*1.* if it learns.*2.* if it is fixed.*%autograd_fix N", page)


def edit(**fields):
    change = EditedSource("In[1]", "a = b\n", "a = c\n", is_cell=True)
    return Fix("edit it", False, "`b` changes.", [change], **fields)


def test_a_single_rewrite_is_not_a_list_to_choose_from():
    findings, only = [Finding("graph-reused", "error", "reused")], [edit(when="if it learns")]
    alone = as_text(Report(findings, alternatives=only, question="`a` is old.", file="In[1]"))
    assert "it depends: `a` is old.\npossible fix: if it learns: edit it." in alone
    assert "\nor: if it learns: edit it." in as_text(Report(findings, edit(), alternatives=only))


def test_a_partial_fix_says_what_it_mends_copies_and_assumes():
    partial = edit(mends=[1], copied_bytes=32 * 1024, assumes=["It assumes that line 3 is idle."])
    report = Report([Finding("graph-reused", "error", "reused")] * 2, partial_fix=partial)
    for form in (" ".join(as_text(report).split()), words_of(as_html(report))):
        assert "It copies 32 KB each time. It mends 1 of the 2 faults." in form
        assert "partial fix: edit it." in form and "It assumes that line 3 is idle." in form


def test_the_flow_is_shown_for_two_losses_and_not_for_one():
    def at(line, code=""):
        return Place("In[1]", line, code)

    critic = [Reach(["g"], "cleared", at(21), "gen"), Reach(["d"], "used", at(20), "<dis>")]
    flow = [FlowRow(at(19, "d.backward()"), critic)]
    assert "gradient of" not in as_text(Report(flow=flow)) + as_html(Report(flow=flow))
    flow.append(FlowRow(at(22, "g.backward()"), [Reach(["g"], "pending", None, "gen")]))
    assert as_text(Report(flow=flow)).splitlines()[2:] == [
        "gradient of       gen                  <dis>",
        "19 d.backward()   cleared on line 21   used on line 20",
        "22 g.backward()   not used yet         gets none",
    ]
    assert "&lt;dis&gt;" in as_html(Report(flow=flow))


def test_the_users_text_stays_text(awkward):
    shown = "y[i] = 1  # [bold]<script>$x$ ␛[31m 日本"
    page = as_html(awkward)
    assert shown in str(awkward) and "\x1b" not in str(awkward) + page
    assert "<script>" not in page and shown in html.unescape(re.sub(r"<[^>]+>", "", page))


def words_of(page):
    return html.unescape(re.sub(r"<[^>]+>", "", page))


def test_html_keeps_its_meaning_through_the_sanitiser_of_an_export():
    page = as_html(report_of(SHOWN[0]))
    words = words_of(clean_html(page))
    assert words == words_of(page)
    assert words.startswith("error[saved-modified]: line 5 overwrites row")
    assert "   5 │ rows[1] = update\n     │ ^^^^^^^ written in place" in words
    assert "becomes\nupdate = torch.matmul(mixer, row.clone())\n" in words


@pytest.mark.parametrize(
    ("before", "after", "copied"),
    [
        ("if a:\n  b()\n  c()\n  d()", "if a:\n  c()\n  b()\n  d()", ["  c()\n  b()\n"]),
        ("x = f(\n  a,\n)\ny = 1", "x = f(\n  b,\n)\ny = 1", ["x = f(\n  b,\n)\n"]),
        ("for a in b:\n\tc()", "for a in d:\n\tc()", ["for a in d:\n\tc()\n"]),
        ("a\nb\nc", "a\nc", ["a\n"]),
        ("a\n" + "k\n" * 9 + "b", "c\n" + "k\n" * 9 + "d", ["c\n", "d\n"]),
    ],
)
def test_new_code_stands_alone_in_whole_statements(before, after, copied):
    fix = Fix("edit it", True, "", [EditedSource("In[1]", before, after, is_cell=True)])
    blocks = re.findall(r'(?s)<pre class="inplace-magic-new".*?</pre>', as_html(Report(fix=fix)))
    assert list(map(words_of, blocks)) == copied


@pytest.mark.parametrize("name", SHOWN)
def test_a_narrow_terminal_splits_no_name(name, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    report = report_of(name)

    def shown(columns):
        monkeypatch.setenv("COLUMNS", str(columns))
        styled = as_text(report, Terminal())
        assert not re.search(r"\x1b\[[\d;]*3\dm", styled)
        return re.sub(r"\x1b\[[\d;]*m", "", styled)

    headings = {"views", "code", "line", "saved", "for", "backward", "writes", "in", "place"}
    headings |= {"gradient", "of"}
    whole = set(re.findall(r"[\w.]*\w", shown(1000))) | headings
    for columns in (60, 80, 100):
        text = shown(columns)
        assert max(map(len, text.splitlines())) <= columns
        assert set(re.findall(r"[\w.]*\w", text)) | headings == whole


def test_a_diff_has_only_numbers_that_the_editor_shows_now():
    change = EditedSource("In[1]", "a\nb\nc\nd\n", "a\nnew\nb\nc\nD\nE\n", is_cell=True)
    shown = as_text(Report(fix=Fix("edit it", True, "", [change]), file="In[1]"))
    assert shown.splitlines()[-5:] == ["   1   a", "     + new", "   4 - d", "   4 + D", "     + E"]
    moved = EditedSource("In[1]", "a\nb\nB\nc\nd\n", "a\nc\nD\nb\nB\n", is_cell=True)
    shown = as_text(Report(fix=Fix("edit it", True, "", [moved]), file="In[1]"))
    assert "     + D" in shown


def test_a_moved_line_is_shown_with_the_line_that_it_passes(notebook):
    notebook.run("layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)")
    report = notebook.check("y = layer(x).sum()\nlayer.weight.data.mul_(2)\ny.backward()")
    diff = str(report).partition("fix: make the write after backward")[2].partition("Not run")[0]
    assert "layer.weight.data.mul_(2)" in diff and "y.backward()" in diff
