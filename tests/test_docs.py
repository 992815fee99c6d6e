"""The examples in the README and the docs run, and print what they are said to print.

`UPDATE_SNAPSHOTS=1 pytest tests/test_docs.py` writes the manual's outputs anew.
"""

import importlib
import os
import re
import shlex
import subprocess
import sys
import typing
from pathlib import Path

import pytest

from inplace_magic.report import FindingKind
from tests.support import ROOT, Notebook, rewritten

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FINDINGS = (ROOT / "docs" / "internals" / "findings.md").read_text(encoding="utf-8")


def blocks(text, language="python"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


class Reader:
    """A reader does what each block of a page says, and notes what that prints."""

    def __init__(self, notebook, capsys):
        self.notebook, self.capsys = notebook, capsys
        self.printed = ""
        self.inserted = None
        notebook.shell.set_next_input = self.insert

    def insert(self, cell, replace=False):
        self.inserted = cell.strip() + "\n"

    def follow(self, match):
        """Return the block as it should read."""
        language, text = match.groups()
        if language == "python":
            text = self.run(text)
        elif language == "text":
            text = excerpt(self.printed, like=text)
        else:
            command, _, output = text.partition("\n")
            text = f"{command}\n{excerpt(run_in_terminal(command), like=output)}"
        return f"```{language}\n{text}```"

    def run(self, cell):
        if file := re.match(r"# ([\w/-]+\.py)\n", cell):
            Path(file[1]).write_text(cell, encoding="utf-8")
            importlib.invalidate_caches()
            return cell
        cell, self.inserted = self.inserted or cell, None
        self.notebook.run(cell, may_fail=True)
        # Progress is shown only on a slow machine.
        self.printed = re.sub(r"(?m)^verifying: .*\n", "", self.capsys.readouterr().out)
        is_explained = "error[" in self.printed or "# fails" in cell
        assert is_explained or self.notebook.error is None, cell
        return cell


def run_in_terminal(command):
    arguments = shlex.split(command.removeprefix("$ python "))
    environment = {**os.environ, "COLUMNS": "100"}
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, encoding="utf-8", env=environment
    )
    return done.stdout + re.sub(r"(?m)^RuntimeError: .*\n+", "", done.stderr)


def excerpt(printed, like):
    """A page shows as many paragraphs of an output as it needs, or after "…" its last lines."""
    if like.startswith("…\n"):
        return "…\n" + "".join(printed.splitlines(keepends=True)[1 - like.count("\n") :])
    paragraphs = printed.strip("\n").split("\n\n")[: like.count("\n\n") + 1]
    return "\n\n".join(paragraphs) + "\n"


def without_measures(text):
    """These numbers differ between PyTorch releases and machines."""
    return re.sub(r"[\d,]+ tensor\s+operations|difference\s+[\d.e-]+", "", text)


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_a_page_shows_what_its_code_prints(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    (tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    written = page.read_text(encoding="utf-8")
    with Notebook(extension=False) as notebook:
        follow = Reader(notebook, capsys).follow
        true = re.sub(r"(?ms)^```(python|text|console)\n(.*?)^```", follow, written)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        page.write_text(true, encoding="utf-8")
    assert without_measures(page.read_text(encoding="utf-8")) == without_measures(true)


def test_every_link_leads_somewhere():
    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
    assert broken == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("kind", re.findall(r"(?m)^## ([\w-]+)$", FINDINGS))
def test_each_kind_has_an_example_that_gets_fixed(kind):
    setup, cell = blocks(FINDINGS)[0], blocks(FINDINGS.partition(f"## {kind}\n")[2])[0]
    with Notebook(extension=False) as notebook:
        notebook.run(setup)
        report = notebook.check_as_typed(cell)
        assert [finding.kind for finding in report.findings] == [kind]
        notebook.run(setup)
        assert notebook.check(rewritten(report, or_first_choice=True)).ok and notebook.error is None


def test_every_kind_is_described():
    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").rglob("*.md"))
    assert [kind for kind in typing.get_args(FindingKind) if kind not in manual] == []


def test_the_reference_lists_every_json_key(notebook):
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    notebook.run(*blocks(reference))
    data = notebook.check("torch.ones(1, requires_grad=True).exp().add_(1).backward()").to_dict()
    described = set(re.findall(r"\w+", reference.partition("## JSON")[2]))
    assert {*data, *data["fix"], *data["findings"][0], *data["fix"]["sources"][0]} <= described
