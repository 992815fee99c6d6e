"""Every notebook in cases/, judged against its header, its marks and its fixed twins."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from inplace_magic import last_report
from tests.support import HAS_TORCHSCRIPT, Notebook, without_magic

FOLDER = Path(__file__).parent / "cases"
CASES = sorted(path for path in FOLDER.rglob("*.py") if ".fixed" not in path.name)


@dataclass
class Case:
    header: dict[str, str]
    compared: list[str]
    cells: list[str]
    marked: dict[str, set[tuple[int, str]]]


def read(path):
    head, *bodies = re.split(r"(?m)^# %% .*\n", path.read_text())
    fields = dict(re.findall(r"(?m)^# (\w+): (.*?) *$", head))
    marked, cells = {"saves": set(), "writes": set()}, []
    for body in bodies:
        parts = [line.partition("# <-") for line in body.strip("\n").splitlines()]
        for number, (code, _, roles) in enumerate(parts, 2 if body is bodies[-1] else 1):
            for role in marked.keys() & set(re.findall(r"\w+", roles)):
                marked[role].add((number, code.strip()))
        cells.append("".join(f"{code.rstrip()}\n" for code, _, _ in parts))
    return Case(fields, fields["compare"].split(";"), cells, marked)


def outcome(cells, compared, extension=False):
    """The first error, or else the compared values."""
    with Notebook(extension) as notebook:
        for cell in cells:
            notebook.run(cell, may_fail=True)
            if notebook.error:
                return f"{type(notebook.error).__name__}: {notebook.error}"
        return [torch.as_tensor(notebook[each.strip()]).detach().clone() for each in compared]


@functools.cache
def plain_outcome(path):
    return outcome(read(path).cells, read(Path(re.sub(r"\.fixed\d*", "", str(path)))).compared)


def is_close(values, expected):
    pairs = zip(values, expected, strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-6, True) for a, b in pairs)


@pytest.mark.usefixtures("small_heap")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flags", ["", " --verify"], ids=["once", "verify"])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = read(path)
    if not HAS_TORCHSCRIPT and "torch.jit." in "".join(case.cells):
        pytest.skip("this PyTorch has no TorchScript")
    kind = case.header["kind"]
    cells = [*case.cells[:-1], f"%%autograd_check{flags}\n{case.cells[-1]}"]
    checked, plain = outcome(cells, case.compared, extension=True), plain_outcome(path)
    report = json.loads(json.dumps(last_report().to_dict()))

    assert bool(report["blind_spots"]) == (case.header.get("observed") == "partly")
    if isinstance(plain, str):
        assert checked == plain
    else:
        torch.testing.assert_close(checked, plain, rtol=0, atol=0, equal_nan=True)
    if kind == "safe":
        assert report["findings"] == []
        return

    assert {(f["kind"], f["severity"]) for f in report["findings"]} == {(kind, "error")}
    for role, marked in case.marked.items():
        named = {(at["line"], at["code"]) for finding in report["findings"] for at in finding[role]}
        assert not marked or (named and named <= marked)
        assert any(case.marked.values()) or not named  # a case has marks wherever a line is known

    def is_right(rewrite):
        after = {source["before"].strip(): source["after"] for source in rewrite["sources"]}
        fixed = outcome([without_magic(after.get(c.strip(), c)) for c in cells], case.compared)
        twins = path.parent.glob(f"{path.stem}.fixed*.py")
        return not isinstance(fixed, str) and any(is_close(fixed, plain_outcome(t)) for t in twins)

    fix, choices = report["fix"], report["alternatives"]
    assert all(declined["reason"] for declined in report["declined"])
    assert len(choices) + bool(fix) <= 3
    assert all(choice["when"] and not choice["verified"] for choice in choices if not fix)
    if case.header["rewrite"] == "no fix":
        assert fix is None
        return
    if case.header["rewrite"] == "choice":
        assert fix is None and any(map(is_right, choices))
        return
    assert case.header["rewrite"] == "fix" and is_right(fix) and fix["stops_gradients"] == []
    trial = case.header["verify"]
    assert fix["verified"] is (True if flags and trial == "verified" else None)
    if flags and trial == "no trial":
        assert "could not be undone" in fix["verification"]
