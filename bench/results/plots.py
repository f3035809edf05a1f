"""A picture of each board."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bench.cache import digest
from bench.interfaces.protocol import Sweep, Value
from bench.results.boards import Board, titled
from bench.results.cells import RANKED_BY, rank, row_name
from bench.results.figures import new_figure, plain, save_figure
from bench.results.files import file_stem
from bench.results.record import Record
from bench.results.roundings import by_target, pass_name
from bench.results.sweeps import Panel, panels
from bench.results.tables import rankings

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SCORE = "Balanced accuracy (%)"
COLOURS = (  # Okabe and Ito's, which the colour-blind can tell apart, then Tol's
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#332288", "#882255", "#999933", "#117733", "#aa4499", "#44aa99"),
)
FLOOR, FLOOR_LINES, MARKERS = "#666666", (":", "-.", "--"), "os^Dv"


def write_plots(folder: Path, records: Iterable[Record]) -> list[Path]:
    """A plot replaces that of an earlier run on the same board."""
    paths = []
    for title, board in titled(records).items():
        first, data = board[0], sorted({item for record in board for item in record.data.items()})
        paths.append(
            folder / f"{file_stem(first.suite, first.protocol, digest([first.conditions, data])[:6])}.png"
        )
        save_figure(plot(title, board), paths[-1])
    return paths


def plot(title: str, board: Board) -> "Figure":
    if sweep := board[0].sweep:
        return _curves(title, board, sweep)
    return _roundings(title, board) if all(record.rounding for record in board) else _ranking(title, board)


def _ranking(title: str, board: Board) -> "Figure":
    cells = rankings(board)
    columns = len({target for target, _ in cells})
    lines = -(-len(cells) // columns)
    height = 1.1 + 0.25 * max(map(len, cells.values()))
    figure = _figure(title, board, 5.8 * columns, 0.4 + lines * height)
    places = figure.subplots(lines, columns, squeeze=False).T.flatten()
    for axes, ((target, setting), records) in zip(places, cells.items(), strict=False):
        for line, record in enumerate(records):
            mean, deviation = _score(record)
            axes.errorbar(
                mean, line, xerr=deviation, fmt="o", capsize=3, color=_style(record, board)["color"]
            )
        if floors := [100 * rank(record) for record in records if record.floor]:
            axes.axvline(max(floors), color=FLOOR, linestyle=":")
        _name_lines(axes, [_label(record, board) for record in records])
        axes.set(title=plain(f"{target} ({setting})"), xlabel=f"{SCORE}; dotted: best floor")
    for axes in places[len(cells) :]:
        axes.remove()
    return figure


def _curves(title: str, board: Board, sweep: Sweep) -> "Figure":
    found = panels(board, sweep)
    if sweep.within:
        layout = [[(panel, kind) for kind in panel.kinds] for panel in found]
    else:
        settings = dict.fromkeys(panel.setting for panel in found)
        layout = [[(panel, None) for panel in found if panel.setting == setting] for setting in settings]
    columns, curves = max(map(len, layout)), len({_label(record, board) for record in board})
    width = 3.4 + columns * (2.6 if sweep.within else 4.6)
    figure = _figure(title, board, width, max(0.5 + 3.2 * len(layout), 1.2 + 0.25 * curves))
    grid = figure.subplots(len(layout), columns, squeeze=False, sharey="row" if sweep.within else False)
    legend: dict[str, Any] = {}
    for line, places in zip(layout, grid, strict=True):
        for axes, (panel, kind) in zip(places, line, strict=False):
            legend |= _draw_panel(axes, panel, kind, board)
        for axes in places[len(line) :]:
            axes.remove()
        about = f"{line[0][0].records[0].target} ({line[0][0].setting})\n" if sweep.within else ""
        places[0].set_ylabel(plain(about) + SCORE)
    figure.legend(legend.values(), legend.keys(), loc="outside right center", fontsize=9, frameon=False)
    return figure


def _draw_panel(axes: "Axes", panel: Panel, kind: Value, board: Board) -> dict[str, Any]:
    """Returns the legend's entries."""
    values, legend = panel.values, {}
    numbers = [value for value in values if isinstance(value, int | float)]
    places = np.array(numbers if len(numbers) == len(values) else range(len(values)), dtype=float)
    for row in panel.rows:
        style = _style(row[0], board)
        if row[0].setting[panel.sweep.across] is None:
            drawn: Any = axes.axhline(_score(row[0])[0], **style)
            drawn.set_marker("")
        else:
            means, deviations = zip(*(_score(panel.cell(row, kind, value)) for value in values), strict=True)
            drawn = axes.errorbar(
                places, means, deviations, capsize=2, markersize=4, elinewidth=0.7, **style
            )[0]
        legend[_label(row[0], board)] = drawn
    if len(places) > 1 and 0 < 20 * places.min() < places.max():
        axes.set_xscale("log")
        axes.minorticks_off()
        axes.tick_params(axis="x", labelrotation=90)
    axes.set_xticks(places, [plain(panel.caption(value)) for value in values])
    axes.set_xlabel(plain(panel.sweep.across))
    axes.set_title(plain(str(kind or f"{panel.records[0].target} ({panel.setting})")))
    axes.margins(x=0.08)
    axes.grid(axis="y", alpha=0.3)
    return legend


def _roundings(title: str, board: Board) -> "Figure":
    targets = by_target(board)
    figure = _figure(title, board, 12, 0.8 + sum(1.1 + 0.28 * len(rows) for rows in targets.values()))
    grid, legend = figure.subplots(len(targets), 3, squeeze=False, sharey="row"), {}
    for (change, differ, size), (target, encoders) in zip(grid, targets.items(), strict=True):
        for line, passes in enumerate(encoders):
            for record, colour, marker in zip(passes, (FLOOR, *COLOURS), "|os", strict=False):
                found = record.rounding
                assert found
                style = {"color": colour, "marker": marker, "linestyle": "", "fillstyle": "none"}
                change.plot(np.nan if found.score_change is None else 100 * found.score_change, line, **style)
                differ.plot(100 * (1 - found.agreement), line, **style)
                name = pass_name(record) + " (on a sample)" * found.sampled
                legend[plain(name)] = size.plot(found.file_bytes / 1e6, line, **style)[0]
        failed = [any(record.rounding and not record.rounding.passed for record in row) for row in encoders]
        _name_lines(
            change,
            ["FAIL: " * bad + _label(row[0], board) for row, bad in zip(encoders, failed, strict=True)],
        )
        change.set_xlabel("Change of balanced accuracy (points)")
        differ.set(xlabel="Predictions that differ from fp32 (%)", title=plain(target))
        size.set_xlabel("File (MB)")
        for axes in (differ, size):
            axes.grid(alpha=0.3)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _figure(title: str, board: Board, width: float, height: float) -> "Figure":
    return new_figure(title, width, height, any(record.synthetic for record in board))


def _name_lines(axes: "Axes", names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(alpha=0.3)


def _label(record: Record, board: Board) -> str:
    name = row_name(record, seeds=any(other.provenance.seed for other in board))
    return plain(name + (f" from {record.source}" if record.source else " (floor)" * record.floor))


def _style(record: Record, board: Board) -> dict[str, Any]:
    """A colour for each method and a marker for each source. Floors are grey."""
    names = sorted({row_name(other, True) for other in board if other.floor == record.floor})
    looks = dict(zip(names, cycle(FLOOR_LINES if record.floor else COLOURS), strict=False))[
        row_name(record, True)
    ]
    if record.floor:
        return {"color": FLOOR, "linestyle": looks, "linewidth": 1.2}
    source = sorted({other.source or "" for other in board if not other.floor}).index(record.source or "")
    return {
        "color": looks,
        "marker": MARKERS[source % len(MARKERS)],
        "linestyle": "--" if source % 2 else "-",
    }


def _score(record: Record | None) -> tuple[float, float]:
    metric = record and record.metrics.get(RANKED_BY)
    return (np.nan, 0) if not metric or metric.mean is None else (100 * metric.mean, 100 * (metric.std or 0))
