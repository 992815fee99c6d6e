"""Shows that time grows in step with the length of a run, and memory does not.

python benchmarks/scaling.py
"""

import contextlib
import multiprocessing
import resource
import time

import torch
from torch import nn

from inplace_magic import autograd_check


def train(steps):
    """Only the last step has a fault."""
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1), nn.Sigmoid())
    optimizer, inputs = torch.optim.Adam(model.parameters()), torch.randn(8, 16)
    for step in range(steps):
        optimizer.zero_grad()
        output = model(inputs)
        if step == steps - 1:
            output += 1
        output.mean().backward()
        optimizer.step()


def one_buffer(steps):
    weight, states = nn.Parameter(torch.randn(8, 8)), torch.ones(steps + 1, 8)
    for step in range(steps):
        states[step + 1] = torch.tanh(weight @ states[step])
    states.sum().backward()


def measure(program, steps):
    torch.set_num_threads(1)
    with contextlib.suppress(RuntimeError):
        program(2)  # imports what the optimizer needs
    began = time.perf_counter()
    with contextlib.suppress(RuntimeError), autograd_check(show=False) as report:
        program(steps)
    assert str(report)
    elapsed = time.perf_counter() - began
    return elapsed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, len(report.findings)


def main():
    print("| program | steps | time | peak memory | findings |\n|---|---|---|---|---|")
    for program in (train, one_buffer):
        for steps in (1_000, 10_000):
            with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
                elapsed, peak, findings = fresh_process.apply(measure, (program, steps))
            print(
                f"| {program.__name__} | {steps:,} | {elapsed:.2f} s | {peak:.0f} MB | {findings} |"
            )


if __name__ == "__main__":
    main()
