"""Grows each dimension of a job tenfold, and shows what that does to a check's time and memory.

python benchmarks/scaling.py [--only NAME]
"""

import argparse
import contextlib
import functools
import multiprocessing
import resource
import runpy
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it, which is no part of the job
from torch import nn

from inplace_magic import autograd_check


def train(model, inputs, steps, faulty_step=None):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        optimizer.zero_grad()
        output = model(inputs).sigmoid()
        if step == faulty_step:
            output += 1
        output.mean().backward()
        optimizer.step()


def written_out(source, folder):
    """The function `run`, from a file of the user's own."""
    path = Path(folder, "program.py")
    path.write_text("import torch\n" + source)
    return runpy.run_path(str(path))["run"]


def steps(size, folder):
    """A training loop whose last step has a fault."""
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
    return lambda: train(model, torch.randn(8, 16), size, faulty_step=size - 1)


def stale_saves(size, folder):
    """A recurrence that writes every step into one tensor."""
    weight, states = nn.Parameter(torch.randn(8, 8)), torch.ones(size + 1, 8)

    def run():
        for step in range(size):
            states[step + 1] = torch.tanh(weight @ states[step])
        states.sum().backward()

    return run


def depth(size, folder):
    layers = [layer for _ in range(size) for layer in (nn.Linear(8, 8), nn.ReLU(inplace=True))]
    return lambda: train(nn.Sequential(*layers), torch.randn(4, 8), 2)


def variables(size, folder):
    """Tensors that lie beside a fault and have no part in it."""
    source = "def run():\n    h = torch.ones(3, requires_grad=True).exp()\n    h += 1\n"
    run = written_out(source + "    h.sum().backward()\n", folder)
    run.__globals__.update({f"tensor_{index}": torch.zeros(1) for index in range(size)})
    return run


def elements(size, folder):
    """A saved tensor that is overwritten."""
    weight = torch.ones(size, requires_grad=True)
    return lambda: weight.exp().add_(1).sum().backward()


def lines(size, folder):
    body = "    h = h * 2\n    h += 1\n" * (size // 2)
    start = "def run():\n    h = torch.ones(3, requires_grad=True)\n"
    return written_out(f"{start}{body}    h.sum().backward()\n", folder)


def cell_lines(size, folder):
    """Statements outside any function, with a fault in the last few."""
    body = "h = h * 2\nh += 1\n" * (size // 2)
    path = Path(folder, "cell.py")
    start = "import torch\nh = torch.ones(3, requires_grad=True)\n"
    path.write_text(f"{start}{body}h = h.exp()\nh += 1\nh.sum().backward()\n")
    return lambda: runpy.run_path(str(path))


def recursion(size, folder):
    weight = torch.ones(3, requires_grad=True)

    def descend(state, calls):
        return descend(torch.tanh(state * weight), calls - 1) + 1 if calls else state

    return lambda: [descend(weight, size).sum().backward() for _ in range(3)]


def findings(size, folder):
    body = "".join(f"    h{i} = w.exp()\n    h{i} += 1\n    s = s + h{i}\n" for i in range(size))
    start = "def run():\n    w, s = torch.ones(3, requires_grad=True), 0\n"
    return written_out(f"{start}{body}    s.sum().backward()\n", folder)


def inner_gradients(size, folder):
    """Calls of `autograd.grad` inside one unrolled graph."""

    def run():
        position, momentum = torch.ones(3, requires_grad=True) * 1, torch.zeros(3)
        for _ in range(size):
            (force,) = torch.autograd.grad(position.cos().sum(), position, create_graph=True)
            momentum = momentum - 0.01 * force
            position = position + 0.01 * momentum
        position.sum().backward()

    return run


SIZES = {
    steps: 300,
    stale_saves: 500,
    depth: 50,
    variables: 1_000,
    elements: 2_000_000,
    lines: 100,
    cell_lines: 160,
    recursion: 80,
    findings: 16,
    inner_gradients: 100,
}
TOOLS = {
    "untraced": contextlib.nullcontext,
    "check": functools.partial(autograd_check, show=False),
    "light": functools.partial(autograd_check, show=False, light=True),
}


def measure(dimension, size, tool):
    """CPU seconds, and the megabytes by which the peak memory rose."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for job in (steps(2, folder), dimension(size, folder)):  # the first warms up
            peak, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
            with contextlib.suppress(RuntimeError), TOOLS[tool]() as report:
                job()
            assert report is None or (report.complete and str(report))
    risen = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
    return time.process_time() - began, risen / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="")
    only = parser.parse_args().only
    print(f"| dimension | size | {' | '.join(TOOLS)} |\n|---|---|---|---|---|")
    for dimension, smaller in SIZES.items():
        for size in (smaller, 10 * smaller) if only in dimension.__name__ else ():
            cells = []
            for tool in TOOLS:
                with multiprocessing.get_context("fork").Pool(1) as fresh_process:
                    cells.append(fresh_process.apply(measure, (dimension, size, tool)))
            costs = " | ".join(f"{seconds:.2f} s, {rise:.0f} MB" for seconds, rise in cells)
            print(f"| {dimension.__name__.replace('_', ' ')} | {size:,} | {costs} |", flush=True)


if __name__ == "__main__":
    main()
