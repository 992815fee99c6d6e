"""The examples in the README and the docs run, and print what they are said to print."""

import re
import typing

import pytest

from inplace_magic.report import FindingKind
from tests.support import ROOT, Notebook, rewritten

FINDINGS = (ROOT / "docs" / "internals" / "findings.md").read_text(encoding="utf-8")


def blocks(text, language="python"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def test_the_readme_shows_a_real_report():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    setup, cell = blocks(readme)
    with Notebook(extension=False) as notebook:
        notebook.run(setup)
        assert str(notebook.check_as_typed(cell)).startswith(blocks(readme, "text")[0])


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
