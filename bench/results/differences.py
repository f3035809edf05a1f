"""Comparisons of two methods, in a terminal."""

from collections.abc import Sequence
from itertools import groupby

from rich.console import Console

from bench.results.cells import OPTIMISTIC, WHY_OPTIMISTIC, Row, Table, points
from bench.results.comparing import Comparison
from bench.results.standings import Cell
from bench.results.terminal import print_table

UNSEEDED = "¹"


def print_comparisons(console: Console, found: Sequence[Comparison]) -> None:
    header = ["Cell", "Better", "A", "B", "A - B", "95% CI", "p", "Seeds"]
    for (board, a, b), on_board in groupby(found, lambda c: (c.board, c.a, c.b)):
        comparisons = list(on_board)
        console.print(f"\n{board}" + ": SYNTHETIC" * any(c.synthetic for c in comparisons), style="bold")
        console.print(f"A is {a}, and B is {b}.")
        for setting in dict.fromkeys(comparison.setting for comparison in comparisons):
            rows = [
                Row(_cells(comparison), []) for comparison in comparisons if comparison.setting == setting
            ]
            print_table(console, Table(setting, header, [rows]))
    notes = [
        "Balanced accuracy in percent. One is better only if p is below 0.05, after Holm's correction for "
        "all pairs of the cell, and the gap exceeds Seeds, the most that other seeds and splits "
        "could explain."
    ]
    if not all(comparison.seeded for comparison in found):
        notes.append(
            f"{UNSEEDED} No pretrained row has several seeds, so it allows for no other pretraining."
        )
    if any(comparison.optimistic for comparison in found):
        notes.append(WHY_OPTIMISTIC)
    console.print("", *(f"- {note}" for note in notes), sep="\n", soft_wrap=not console.is_terminal)


def _cells(found: Comparison) -> list[str]:
    return [
        Cell(found.setting, found.source, found.target or "Overall").route,
        {found.a: "A", found.b: "B", None: "tie"}[found.better],
        points(found.score_a),
        points(found.score_b),
        points(found.difference, "+"),
        f"{points(found.low, '+')} to {points(found.high, '+')}" + OPTIMISTIC * found.optimistic,
        "<0.001" if found.p < 0.001 else f"{found.p:.3f}",
        points(found.by_seeds) + UNSEEDED * (not found.seeded),
    ]
