"""In a real kernel, a user who does only what the output says gets from the error to training."""

import os
import re

import pytest

from inplace_magic.torch_compat.versions import READS_SLOTS
from tests.notebook.kernels import Kernel
from tests.notebook.training import DATA, IMPORTS, NET, OPTIMIZER, TRAIN

FAULTY = f"from torch import nn\n\n{NET}\n"
MENDED = FAULTY.replace("h += 1", "h = h + 1")


class User:
    """Runs cells, and keeps them by their numbers as a notebook does."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.cells = {}

    def run(self, cell):
        reply = self.kernel.run(cell)
        self.cells[reply.content["execution_count"]] = cell
        return reply

    def run_all(self, *cells):
        for cell in cells:
            assert self.run(cell).content["status"] == "ok"

    def sees(self, expression):
        return self.run(expression).value == ["True"]

    def follows_the_screen(self, cell):
        """Runs the cell and each step that is named, until one works. Returns the magics typed."""
        magics = []
        for _ in range(8):
            reply = self.run(cell)
            if cell.startswith("%autograd_fix"):
                magics.append(cell)
            elif reply.content["status"] == "ok":
                return magics
            cell = self._next_cell(cell, reply)
        raise AssertionError(f"the screen leads in a circle: {magics}")

    def _next_cell(self, cell, reply):
        for payload in reply.content.get("payload", ()):
            return payload["text"]
        screen = " ".join((reply.report if reply.of("display_data") else reply.printed).split())
        if again := re.search(r"Run In\[(\d+)\] again", screen):
            return self.cells[int(again[1])]
        if "put `%%autograd_check` on the first line" in screen:
            return "%%autograd_check\n" + cell
        return re.search(r"`(%autograd_fix[^`]*)`", screen)[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("journeys")


@pytest.fixture(scope="module")
def kernel(folder):
    kernel = Kernel(folder)
    yield kernel
    kernel.stop()


@pytest.fixture
def user(kernel):
    user = User(kernel)
    user.run_all("%reload_ext inplace_magic", IMPORTS, DATA)
    return user


def save(path, text, time):
    path.write_text(text)
    os.utime(path, (time, time))


def build(user, module):
    user.run_all(f"from {module} import Net\nmodel = Net()\nweight = model.first.weight", OPTIMIZER)


def assert_trained_on(user):
    assert user.sees("losses[-1] < losses[0] and model.first.weight is weight")


def test_a_model_in_a_file(user, folder):
    save(folder / "in_file.py", FAULTY, 10**9)
    build(user, "in_file")
    assert user.follows_the_screen(TRAIN) == ["%autograd_fix --write"]
    assert_trained_on(user)
    assert (folder / "in_file.py").read_text() == MENDED


def test_a_layer_that_a_constructor_in_a_file_made_in_place(user, folder):
    layers = "nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ELU(inplace=True))"
    text = FAULTY.replace("h += 1", "h = self.body(h)").replace(
        "    def forward", f"        self.body = {layers}\n    def forward"
    )
    save(folder / "built.py", text, 10**9)
    build(user, "built")
    assert user.follows_the_screen(TRAIN) == ["%autograd_fix --write"]
    assert_trained_on(user)
    assert "inplace" not in (folder / "built.py").read_text()


def test_a_fault_that_autoreload_has_loaded(user, folder):
    if user.run("%load_ext autoreload\n%autoreload 2").content["status"] != "ok":
        pytest.skip("IPython 7's autoreload needs Python 3.11")
    path = folder / "reloaded.py"
    save(path, MENDED, 10**9)
    build(user, "reloaded")
    user.run_all(TRAIN)
    save(path, FAULTY, 10**9 + 5)
    assert user.follows_the_screen("%%autograd_check --verify\n" + TRAIN) == [
        "%autograd_fix --write"
    ]
    user.run_all(TRAIN, "%autoreload 0")
    assert_trained_on(user)
    assert path.read_text() == MENDED


@pytest.mark.parametrize("mode", ["off", "on --light", "on"])
def test_a_fault_over_three_cells(user, mode):
    if "light" in mode and not READS_SLOTS:
        pytest.skip("the light check needs torch 2.11")
    forward = "w = torch.ones(2, requires_grad=True)\nh = torch.tanh(w)"
    user.run_all(f"%autograd_check {mode}", forward, "h[0] = 0")
    assert len(user.follows_the_screen("h.sum().backward()")) == (1 if mode == "on" else 2)
    assert user.sees("[round(slope, 2) for slope in w.grad.tolist()] == [0, 0.42]")
