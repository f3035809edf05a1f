"""Races between our code and a baseline, and the table of their ratios."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median

import numpy as np
import pytest
import torch

import runners
from bench.training.hardware import choose_hardware

ROWS = pytest.StashKey[list]()


@pytest.fixture
def report(request):
    """Adds a row to the table."""
    return lambda *cells: request.config.stash.setdefault(ROWS, []).append(cells)


@pytest.fixture
def race(benchmark, report):
    """Times the baseline and each of `ours` in turn, round after round, so that a busy host slows all alike.

    A contender is a function, with its arguments, that prepares and returns the work. Each has a process of
    its own, since ours tune the allocator for good. `ours` go by the title of their row. Returns what each
    gave, the baseline first.
    """

    def run(baseline, ours, goal, rounds=3, warm=True):
        with ExitStack() as stack:
            lanes = []
            for contender in (baseline, *ours.values()):
                lanes.append(
                    stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                )
                lanes[-1].submit(runners.prepare, *contender, warm=warm).result()
            seconds, outcomes = [[] for _ in lanes], [None for _ in lanes]

            def take_turns(*numbers):
                for number in numbers:
                    started = time.perf_counter()
                    outcomes[number] = lanes[number].submit(runners.work).result()
                    seconds[number].append(time.perf_counter() - started)

            others = partial(take_turns, *range(2, len(lanes)), 0)
            benchmark.pedantic(partial(take_turns, 1), setup=others, rounds=rounds)
        benchmark.extra_info["seconds"] = seconds
        for title, own in zip(ours, seconds[1:], strict=True):
            ratios = [theirs / taken for theirs, taken in zip(seconds[0], own, strict=True)]
            spread = " ({:.2f} to {:.2f})".format(*np.quantile(ratios, [0.25, 0.75])) * (rounds > 1)
            times = (f"{median(lane):.3g} s" for lane in (seconds[0], own))
            report(title, *times, f"{median(ratios):.2f}x{spread}", goal)
        return outcomes

    return run


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash.get(ROWS, []):
        hardware = choose_hardware()
        terminalreporter.section("for docs/performance.md")
        terminalreporter.line(f"{hardware.description}, {hardware.precision}, torch {torch.__version__}\n")
        for row in [
            ("Work", "Baseline", "Ours", "Ratio", "Goal"),
            ("---", "--:", "--:", "--:", "---"),
            *rows,
        ]:
            terminalreporter.line(f"| {' | '.join(row)} |")
