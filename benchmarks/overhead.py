"""Times four workloads untraced, under an empty mode, under detect_anomaly and under a check.

python benchmarks/overhead.py [--rounds N] [--only NAME] [--no-kernel]
"""

import argparse
import contextlib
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

    return step


def training(model, inputs, loss_of):
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        loss_of(model(inputs)).backward()
        optimizer.step()

    return step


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


# Each with the steps in one timed run.
WORKLOADS = {recurrence: 50, mlp: 100, cnn: 5, transformer: 5}
TOOLS = {
    "untraced": contextlib.nullcontext,
    "empty mode": EmptyMode,
    "detect_anomaly": torch.autograd.detect_anomaly,
    "check": lambda: autograd_check(show=False),
}


def seconds(tool, step, steps):
    began = time.perf_counter()
    with tool() as report:
        for _ in range(steps):
            step()
    if hasattr(report, "findings"):
        assert report.ok and report.complete and str(report)  # drawing it is part of the cost
    return time.perf_counter() - began


def measure(rounds, only):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # else the time depends on how far training has come
    print("| workload | untraced step | empty mode | detect_anomaly | check | check / empty mode |")
    print("|---|---|---|---|---|---|")
    for workload, steps in WORKLOADS.items():
        if only not in workload.__name__:
            continue
        torch.manual_seed(0)
        step = workload()
        best = dict.fromkeys(TOOLS, float("inf"))
        for _ in range(rounds):
            for name, tool in TOOLS.items():
                best[name] = min(best[name], seconds(tool, step, steps))
        plain = best.pop("untraced")
        multiples = " | ".join(f"{value / plain:.2f}×" for value in best.values())
        print(
            f"| {workload.__name__} | {1000 * plain / steps:.1f} ms | {multiples} "
            f"| {best['check'] / best['empty mode']:.2f}× |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="")
    parser.add_argument("--no-kernel", action="store_true", help="run in this process instead")
    options = parser.parse_args()
    if options.no_kernel:
        return measure(options.rounds, options.only)
    # Where users run it. The cost of detect_anomaly depends on the frames above the code.
    with run_kernel(cwd=Path(__file__).parent) as kernel:
        cell = f"import overhead; overhead.measure({options.rounds}, {options.only!r})"
        kernel.execute_interactive(cell)


if __name__ == "__main__":
    main()
