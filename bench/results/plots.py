"""A picture of each board."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bench.cache import digest
from bench.interfaces.protocol import Sweep, Value
from bench.results.boards import Board, sources, titled
from bench.results.cells import is_optimistic, tagged
from bench.results.entries import Entry, row_name, several_seeds
from bench.results.figures import new_figure, plain, save_figure
from bench.results.files import file_stem
from bench.results.looks import COLOURS, FLOOR, styles
from bench.results.record import Record
from bench.results.roundings import by_target, pass_name
from bench.results.standings import Cell, Standings
from bench.results.sweeps import Panel, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SCORE = "Balanced accuracy (%)"


def write_plots(folder: Path, records: Iterable[Record]) -> list[Path]:
    """A plot replaces that of an earlier run on the same board."""
    paths = []
    for title, board in titled(records).items():
        first, data = board[0], sorted({item for record in board for item in record.data.items()})
        stem = file_stem(first.suite, first.protocol, digest([first.conditions, data])[:6])
        paths.append(save_figure(plot(title, board), folder / f"{stem}.png"))
    return paths


def plot(title: str, board: Board) -> "Figure":
    if sweep := board[0].sweep:
        return _curves(title, board, sweep)
    return _roundings(title, board) if all(record.rounding for record in board) else _ranking(title, board)


def cost_plot(title: str, board: Board) -> "Figure":
    """Score against the operations of pretraining. What the suite did not train is a line."""
    cells, looks = Standings(board).cells, styles(board)
    legend: dict[str, tuple[Any, str]] = {}
    figure, places = _grid(f"{title}: score against cost", board, len(cells), 4.2, 3.4, legend=len(looks))
    for axes, (cell, ranking) in zip(places, cells.items(), strict=True):
        for entry in ranking.entries:
            (score, margin), style = _score(entry), looks[entry.name]
            if not entry.first.source:
                legend[entry.name] = _level(axes, score, style), tagged(entry)
            elif flops := entry.first.cost.flops:
                drawn = axes.errorbar(flops / 1e12, score, margin, capsize=2, linestyle="", **style)
                legend[entry.name] = drawn[0], tagged(entry)
        axes.set(title=_cell_title(cell), xlabel="Pretraining (TFLOP)", ylabel=SCORE, xlim=(0, None))
        axes.grid(alpha=0.3)
    _legend(figure, [legend[name] for name in looks if name in legend])
    return figure


def _ranking(title: str, board: Board) -> "Figure":
    cells, looks = Standings(board).cells, styles(board)
    height = 1.1 + 0.22 * max(len(ranking.contenders) for ranking in cells.values())
    figure, places = _grid(title, board, len(cells), 5.8, height)
    for axes, (cell, ranking) in zip(places, cells.items(), strict=True):
        entries = ranking.entries
        for line, entry in enumerate(entries):
            (score, margin), colour = _score(entry), looks[entry.name]["color"]
            axes.errorbar(score, line, xerr=margin, fmt="o", capsize=3, color=colour)
            if len(scores := [100 * score for score in entry.by_seed.values()]) > 1:
                axes.plot(scores, [line] * len(scores), "x", color="black", markersize=4, zorder=3)
        if floors := [_score(entry)[0] for entry in entries if entry.first.floor]:
            axes.axvline(max(floors), color=FLOOR, linestyle=":")
        _name_lines(axes, [plain(tagged(entry)) for entry in entries])
        seeds = "; crosses: seeds" * several_seeds(entries)
        axes.set(title=_cell_title(cell), xlabel=f"{SCORE}\ndotted: best floor{seeds}")
    return figure


def _curves(title: str, board: Board, sweep: Sweep) -> "Figure":
    """Each source has its own axes, with the rows that have none."""
    shown = [
        (
            source,
            replace(panel, rows=[row for row in panel.rows if row[0].first.source in (source, None)]),
            kind,
        )
        for panel in panels(board, sweep)
        for source in sources(panel.records)
        for kind in panel.kinds
    ]
    looks = styles(board)
    legend: dict[str, tuple[Any, str]] = {}
    columns, width = (len(shown[0][1].kinds), 2.4) if sweep.within else (2, 4.4)
    figure, places = _grid(title, board, len(shown), width, 3.2, columns, legend=len(looks))
    for number, (axes, (source, panel, kind)) in enumerate(zip(places, shown, strict=True)):
        legend |= _draw_panel(axes, panel, kind, looks)
        about = _cell_title(Cell(panel.setting, source, panel.target))
        axes.set_title(about if kind is None else plain(str(kind)))
        if not number % columns:
            axes.set_ylabel(f"{about}\n" * (kind is not None) + SCORE)
        elif kind is not None:
            axes.sharey(places[number - 1])
            axes.autoscale(axis="y")
    _legend(figure, [legend[name] for name in looks if name in legend])
    return figure


def _draw_panel(
    axes: "Axes", panel: Panel, kind: Value, looks: dict[str, dict[str, Any]]
) -> dict[str, tuple[Any, str]]:
    """Returns the legend's entries."""
    values, legend = panel.values, {}
    numbers = [value for value in values if isinstance(value, int | float)]
    places = np.array(numbers if len(numbers) == len(values) else range(len(values)), dtype=float)
    for row in panel.rows:
        style = looks[row[0].name]
        if panel.is_reference(row):
            drawn: Any = _level(axes, _score(row[0])[0], style)
        else:
            means, margins = zip(*(_score(panel.cell(row, kind, value)) for value in values), strict=True)
            drawn = axes.errorbar(places, means, margins, capsize=2, markersize=4, elinewidth=0.7, **style)[0]
        legend[row[0].name] = drawn, tagged(row[0])
    if len(places) > 1 and 0 < 20 * places.min() < places.max():
        axes.set_xscale("log")
        axes.minorticks_off()
        axes.tick_params(axis="x", labelrotation=90)
    axes.set_xticks(places, [plain(panel.caption(value)) for value in values])
    axes.set_xlabel(plain(panel.sweep.across))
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


def _grid(
    title: str, board: Board, count: int, width: float, height: float, columns: int = 2, legend: int = 0
) -> tuple["Figure", list["Axes"]]:
    """So many axes of that size, and room for a `legend` of so many lines."""
    columns = min(count, columns)
    lines = -(-count // columns)
    size = columns * width + 3 * bool(legend), max(0.6 + lines * height, 1.2 + 0.25 * legend)
    bars = "Bars: 95% intervals" + ", over tiles and so optimistic" * is_optimistic(board)
    figure = _figure(f"{title}. {bars}.", board, *size)
    return figure, [figure.add_subplot(lines, columns, number + 1) for number in range(count)]


def _level(axes: "Axes", score: float, style: dict[str, Any]) -> Any:
    return axes.axhline(score, **{key: value for key, value in style.items() if key != "marker"})


def _legend(figure: "Figure", entries: Sequence[tuple[Any, str]]) -> None:
    lines, labels = [line for line, _ in entries], [plain(label) for _, label in entries]
    figure.legend(lines, labels, loc="outside right center", fontsize=9, frameon=False)


def _name_lines(axes: "Axes", names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(alpha=0.3)


def _cell_title(cell: Cell) -> str:
    return plain(f"{cell.route} ({cell.setting.replace('evaluation=', '')})")


def _label(record: Record, board: Board) -> str:
    name = row_name(record, seeds=any(other.provenance.seed for other in board))
    return plain(name + (f" from {record.source}" if record.source else " (floor)" * record.floor))


def _score(entry: Entry | None) -> tuple[float, float]:
    """With half its interval."""
    return (np.nan, 0) if not entry or entry.score is None else (100 * entry.score, 100 * (entry.margin or 0))
