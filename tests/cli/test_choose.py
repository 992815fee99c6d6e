"""`--choose`, and the partial fixes that `--fix` and `--diff` take."""

import pytest

START = "import torch\nw, scale = (torch.ones(3, requires_grad=True) for _ in range(2))\n"
FIXABLE = "h = w.exp()\nh += 1\nh.sum().backward()\n"
OPEN = """opt = torch.optim.SGD([scale, w], 0.1)
table = scale.exp()
for step in range(3):
    opt.zero_grad()
    (table * w).sum().backward()
    opt.step()
"""


def test_the_choice_is_the_one_that_the_report_numbered(project):
    project.write(train=START + OPEN)
    project.check("--json", "report.json", "train.py")
    second = project.report()["alternatives"][1]["sources"][0]["after"]
    done = project.check("--fix", "--choose", "2", "train.py")
    assert (done.returncode, project.read("train.py")) == (0, second)


def test_a_choice_waits_for_the_first_open_finding(project):
    project.write(train=START + FIXABLE + OPEN)
    assert project.check("--fix", "--choose", "1", "train.py").returncode == 0
    assert "h = h + 1" in project.read("train.py") and OPEN not in project.read("train.py")


@pytest.mark.parametrize("body", [FIXABLE + OPEN, FIXABLE])
def test_a_number_that_does_not_exist_changes_nothing(project, body):
    project.write(train=START + body)
    done = project.check("--fix", "--choose", "9", "train.py")
    assert (done.returncode, project.read("train.py")) == (2, START + body)
    assert "there is no choice 9" in done.stderr
