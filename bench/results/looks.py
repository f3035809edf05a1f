"""How each row of a board is drawn."""

from itertools import cycle
from typing import Any

from bench.results.boards import Board
from bench.results.entries import row_name

COLOURS = (  # Okabe and Ito's, which the colour-blind can tell apart, then Tol's
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#332288", "#882255", "#999933", "#117733", "#aa4499", "#44aa99"),
)
FLOOR, FLOOR_LINES, MARKERS = "#666666", (":", "-.", "--"), "os^Dv"


def styles(board: Board) -> dict[str, dict[str, Any]]:
    """By row, in the order of a legend. Floors are grey."""
    methods, floors = (sorted({row_name(r) for r in board if r.floor == floor}) for floor in (False, True))
    coloured = zip(methods, cycle(COLOURS), cycle(MARKERS))
    found: dict[str, dict[str, Any]] = {name: {"color": c, "marker": marker} for name, c, marker in coloured}
    for name, line in zip(floors, cycle(FLOOR_LINES)):
        found[name] = {"color": FLOOR, "linestyle": line, "linewidth": 1.2}
    return found
