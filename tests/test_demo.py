import re

import pytest

from demo.run import NOTEBOOKS, execute, shown


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_demo_goes_from_a_fault_to_a_verified_fix(path):
    cells = [cell for cell in execute(path).cells if cell.source.startswith("%%autograd_check")]
    reports = [" ".join(shown(cell).split()) for cell in cells]
    for cell, report in zip(cells, reports, strict=True):
        if "raises-exception" in cell.metadata.get("tags", ()):
            assert "error[saved-modified]" in report
        if "--keep-going" in cell.source:
            assert "gradient of" in report and "still has to be fixed" in report
    assert "error[" in reports[-2] and "match the reference" in reports[-2]
    assert "ok: no in-place fault" in reports[-1]
    if ".clone()" in cells[-1].source:
        assert re.search(r"clone\(\)` stops .* from changing what", reports[-1])
