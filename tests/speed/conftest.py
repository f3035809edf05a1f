"""Benchmarks of our code against a baseline, and the table of their ratios."""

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
def compare(benchmark, report):
    """Times the baseline and each of `ours` in turn, round after round, so that a busy host slows all alike.

    A candidate is a function, with its arguments, that prepares and returns the work. Each has a process of
    its own, since ours tune the allocator for good. `ours` go by the title of their row. Returns what each
    gave, the baseline first.
    """

    def run(baseline, ours, goal, rounds=3, warm=True):
        with ExitStack() as stack:
            pools = []
            for candidate in (baseline, *ours.values()):
                pools.append(
                    stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                )
                pools[-1].submit(runners.prepare, *candidate, warm=warm).result()
            seconds, outcomes = [[] for _ in pools], [None for _ in pools]

            def take_turns(*numbers):
                for number in numbers:
                    started = time.perf_counter()
                    outcomes[number] = pools[number].submit(runners.work).result()
                    seconds[number].append(time.perf_counter() - started)

            others = partial(take_turns, *range(2, len(pools)), 0)
            benchmark.pedantic(partial(take_turns, 1), setup=others, rounds=rounds)
        benchmark.extra_info["seconds"] = seconds
        for title, own in zip(ours, seconds[1:], strict=True):
            ratios = [theirs / taken for theirs, taken in zip(seconds[0], own, strict=True)]
            low, high = np.quantile(ratios, [0.25, 0.75])
            quartiles = f" ({low:.2f} to {high:.2f})" if rounds > 1 else ""
            times = (f"{median(timings):.3g} s" for timings in (seconds[0], own))
            report(title, *times, f"{median(ratios):.2f}x{quartiles}", goal)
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
