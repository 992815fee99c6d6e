"""Measures what `keep_going` costs: in a healthy loop, with a fault in each step, in a recurrence.

python benchmarks/keep_going.py

Times are CPU times. Memory is the resident size just before each backward, where a step peaks.
"""

import gc
import multiprocessing
import os
import statistics
import time

import psutil
import torch
import torch._dynamo  # optimizers import it, which is no part of the job
from torch import nn

from inplace_magic.check import Check
from inplace_magic.model.lending import KEPT_PASSES
from inplace_magic.words import in_bytes

WARM_UP = 5  # steps, in which graphs are kept in case they are needed again
ROUNDS = 9


def checked(program, *, keep_going):
    """Return what the program returns, and the trace of its check."""
    torch.manual_seed(0)
    gc.collect()
    check = Check("", keep_going=keep_going)
    check.start()
    result = program()
    assert check.finish(None, {}).complete
    return result, check.tracer.trace


def train(forward, parameters, steps):
    """Return the time of each step after the warm-up, and the memory in each."""
    optimizer = torch.optim.Adam(parameters)
    process, times, sizes = psutil.Process(), [], []
    for _ in range(WARM_UP + steps):
        began = time.process_time()
        optimizer.zero_grad()
        loss = forward()
        sizes.append(process.memory_info().rss)
        loss.backward()
        optimizer.step()
        times.append(time.process_time() - began)
    return times[WARM_UP:], sizes[WARM_UP:]


def mlp(steps=30, width=64, rows=32, is_faulty=False):
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU(inplace=True))]
    model, inputs = nn.Sequential(*layers), torch.randn(rows, width)

    def forward():
        output = model(inputs).sigmoid()
        if is_faulty:
            output += 1
        return output.mean()

    return train(forward, model.parameters(), steps)


def transformer():
    model, inputs = nn.TransformerEncoderLayer(64, 4, 128), torch.randn(16, 8, 64)
    return train(lambda: model(inputs).mean(), model.parameters(), 12)


def recurrence(read=lambda states, i: states[i - 1].clone(), rows=100, steps=4):
    weight = nn.Parameter(torch.randn(64, 64) / 64)

    def forward():
        states = torch.zeros(rows + 1, 64)
        for i in range(1, rows + 1):
            states[i] = torch.tanh(weight @ read(states, i) + 1)
        return states.sum()

    return train(forward, [weight], steps)


def healthy_loops():
    print("healthy loop: time with keep_going, against the full check")
    for workload in (mlp, transformer, recurrence):
        ratios = []
        for _ in range(ROUNDS):
            full, kept = (checked(workload, keep_going=flag)[0][0] for flag in (False, True))
            ratios.append(statistics.median(kept) / statistics.median(full))
        print(f"  {workload.__name__:12} {statistics.median(ratios):.2f}×")

    print("healthy loop: peak memory after the warm-up")
    for flag in (False, True):
        (_, sizes), _ = checked(lambda: mlp(4, 1024, 2048), keep_going=flag)
        print(f"  {'keep_going' if flag else 'full check':12} {in_bytes(max(sizes))}")


def fault_in_each_step():
    print("a fault in each step")
    for steps in (200, 2000):
        (times, sizes), trace = checked(lambda n=steps: mlp(n, 128, 256, True), keep_going=True)
        print(
            f"  {steps:5} steps  {sum(times):5.1f} s  peak {in_bytes(max(sizes))}"
            f"  {len(trace.failures)} fault"
        )


def rows_of_a_recurrence():
    print("a recurrence that writes T rows of one tensor: rows copied in each step")
    reads = {
        "saves the last row": lambda states, i: states[i - 1],
        "saves every row": lambda states, i: torch.ones(len(states), requires_grad=True) @ states,
    }
    for name, read in reads.items():
        for rows in (50, 500):
            _, trace = checked(lambda r=read, n=rows: recurrence(r, n, 0), keep_going=True)
            # In the warm-up, each step also copies the weight for the graph that is kept.
            copied = trace.lending.copied_bytes / (64 * 4) - 64 * KEPT_PASSES
            print(f"  {name:20} T = {rows:3}  {copied / WARM_UP:.0f}")


def main():
    torch.set_num_threads(1)
    healthy_loops()
    fault_in_each_step()
    rows_of_a_recurrence()


if __name__ == "__main__":
    # In a new process, this makes glibc give each large tensor's memory back at once.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 16)
    process = multiprocessing.get_context("spawn").Process(target=main)
    process.start()
    process.join()
    raise SystemExit(process.exitcode)
