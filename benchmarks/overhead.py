"""Times five workloads untraced, under an empty mode, under detect_anomaly and under both checks.

python benchmarks/overhead.py [--rounds N] [--only NAME] [--no-kernel]
"""

import argparse
import contextlib
import os
import time
import warnings
from pathlib import Path

import torch
from jupyter_client.manager import run_kernel
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from inplace_magic import autograd_check


class EmptyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def recurrence():
    weight, inputs = nn.Parameter(torch.randn(8, 8) / 3), torch.randn(200, 8)

    def step():
        state = torch.zeros(8)
        for index in range(200):
            state = torch.tanh(weight @ state + inputs[index])
        state.sum().backward()

    return step, lambda: weight @ inputs[0]


def writing_recurrence():
    weight = nn.Parameter(torch.randn(8, 8) / 3)

    def step():
        states = torch.zeros(201, 8)
        for index in range(1, 201):
            states[index] = torch.tanh(weight @ states[index - 1].clone() + 1)
        states.sum().backward()

    return step, lambda: weight @ torch.ones(8)


def training(model, inputs, loss_of):
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        loss_of(model(inputs)).backward()
        optimizer.step()

    return step, lambda: model(inputs)


def mlp():
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)]
    labels = torch.randint(0, 10, (128,))
    loss = nn.functional.cross_entropy
    return training(nn.Sequential(*layers), torch.randn(128, 784), lambda out: loss(out, labels))


def cnn():
    blocks = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(8)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    return training(model, torch.randn(16, 32, 32, 32), torch.mean)


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return training(nn.TransformerEncoder(layer, 4), torch.randn(8, 64, 256), torch.mean)


# Each with the steps in one timed run, and the targets for the two checks.
WORKLOADS = {
    recurrence: (50, 1.5, 3),
    writing_recurrence: (25, 1.4, 2.5),
    mlp: (100, 1.2, 1.2),
    cnn: (5, 1.1, 1.1),
    transformer: (5, 1.1, 1.1),
}
# Else glibc gives memory back in some rounds and not in others, which moves the CNN by a third.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 32), "MALLOC_MMAP_THRESHOLD_": str(10**9)}
# In the order of a round: each check runs next to what it is measured against.
TOOLS = {
    "light": lambda: autograd_check(show=False, light=True),
    "untraced": contextlib.nullcontext,
    "empty mode": EmptyMode,
    "check": lambda: autograd_check(show=False),
}
# These get rounds of their own, or a check would pay for collecting what `detect_anomaly` made.
ANOMALY_TOOLS = {
    "untraced": contextlib.nullcontext,
    "detect_anomaly": torch.autograd.detect_anomaly,
}
ANOMALY_ROUNDS = 3


def seconds(tool, step, forward, steps):
    """For the steps alone, and with the start, the end and the report."""
    with autograd_check(show=False):
        old_output = forward()  # noqa: F841  (as in a notebook, its graph stays alive)
    began = time.process_time()
    with tool() as report:
        entered = time.process_time()
        for _ in range(steps):
            step()
        for_steps = time.process_time() - entered
    if hasattr(report, "findings"):
        assert report.ok and report.complete and str(report)  # drawing it is part of the cost
    return {"steps": for_steps, "all": time.process_time() - began}


def timed(tools, rounds, *workload):
    return [{name: seconds(tool, *workload) for name, tool in tools.items()} for _ in range(rounds)]


def total(times, tool, part="all"):
    return sum(each[tool][part] for each in times)


def ratio(times, tool, baseline, part="all"):
    """Compare totals: a full garbage collection hits only some rounds, and a median may miss it."""
    return total(times, tool, part) / total(times, baseline, part)


def against(target, multiple):
    return f"{multiple:.2f}× ({'≤' if multiple <= target else 'misses'} {target})"


def measure(rounds, only):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # else the time depends on how far training has come
    heads = [
        "workload",
        "untraced step",
        "empty mode",
        "detect_anomaly",
        "check",
        "check / empty mode",
    ]
    heads += ["light, each step", "light, in all"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for workload, (steps, check_target, light_target) in WORKLOADS.items():
        if only not in workload.__name__:
            continue
        torch.manual_seed(0)
        step, forward = workload()
        timed(TOOLS, 1, step, forward, steps)  # the first round imports and fills caches
        times = timed(TOOLS, rounds, step, forward, steps)
        anomaly_times = timed(ANOMALY_TOOLS, ANOMALY_ROUNDS, step, forward, steps)
        cells = [
            workload.__name__,
            f"{1000 * total(times, 'untraced') / rounds / steps:.1f} ms",
            f"{ratio(times, 'empty mode', 'untraced'):.2f}×",
            f"{ratio(anomaly_times, 'detect_anomaly', 'untraced'):.2f}×",
            f"{ratio(times, 'check', 'untraced'):.2f}×",
            against(check_target, ratio(times, "check", "empty mode")),
            against(light_target, ratio(times, "light", "untraced", "steps")),
            f"{ratio(times, 'light', 'untraced'):.2f}×",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    if hasattr(os, "getloadavg"):
        print(f"load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--only", default="")
    parser.add_argument("--no-kernel", action="store_true", help="run in this process instead")
    options = parser.parse_args()
    if options.no_kernel:
        return measure(options.rounds, options.only)
    # Where users run it. The cost of detect_anomaly depends on the frames above the code.
    with run_kernel(cwd=Path(__file__).parent, env=os.environ | STEADY_HEAP) as kernel:
        cell = f"import overhead; overhead.measure({options.rounds}, {options.only!r})"
        kernel.execute_interactive(cell)


if __name__ == "__main__":
    main()
