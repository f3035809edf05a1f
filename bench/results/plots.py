"""A picture of each board."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from bench.cache import digest
from bench.evaluation.estimate import Estimate
from bench.interfaces.protocol import Sweep, Value
from bench.results.boards import Board, sources, titled
from bench.results.figures import COLOURS, new_figure, plain, png, save_png
from bench.results.files import file_stem
from bench.results.pooling import Pooled, pool_seeds, row_name, several_seeds
from bench.results.ranking import Cell, RankedRow, Ranking, Rankings
from bench.results.record import Record
from bench.results.sweeps import Panel, panels
from bench.results.tables import METRIC_NAMES, custom_layout, most_trained, optimism_mark, seed_mark, tagged

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FLOOR, MARKERS = "#666666", "os^Dv"
FLOOR_LINES = [(grey, dashes) for grey in (FLOOR, "#aaaaaa") for dashes in (":", "-.", "--")]
KINDS: dict[str, dict[str, Any]] = {
    "self-supervised": {"color": COLOURS[0], "marker": "o"},
    "with labels": {"color": COLOURS[2], "marker": "s"},
    "trained elsewhere": {"color": COLOURS[1], "marker": "D"},
    "floor": {"color": FLOOR, "marker": "v"},
}


def write_plots(folder: Path, records: Iterable[Record]) -> list[Path]:
    """A plot replaces that of an earlier run on the same board."""
    paths = []
    for title, board in titled(records).items():
        first, data = board[0], sorted({item for record in board for item in record.data.items()})
        stem = file_stem(first.suite, first.protocol, digest([first.conditions, data])[:6])
        paths.append(save_png(png(plot(title, board)), folder / f"{stem}.png"))
    return paths


def plot(title: str, board: Board) -> "Figure":
    if (layout := custom_layout(board)) and layout.plot:
        return layout.plot(title, board)
    if sweep := board[0].sweep:
        return _curves(title, board, sweep)
    return ranking_plot(title, board)


def ranking_plot(title: str, board: Board, setting: str | None = None) -> "Figure":
    """A bar crosses the mark of its floor exactly if its row cannot be told from that floor."""
    cells, style_of = _cells(board, setting), styles(board)
    height = 1.3 + 0.22 * max(len(ranking.rows) for ranking in cells.values())
    title = f"{title}. {about_bars(cells.values())} Rows that share a letter tie."
    longest = max(len(row.name) for ranking in cells.values() for row in ranking.rows)
    width = 6.2 if longest <= 45 else 5 + 0.07 * longest  # inches
    figure, places = _grid(title, board, len(cells), width, height)
    for axes, (cell, ranking) in zip(places, cells.items(), strict=True):
        names, label = [], f"{_score_label(ranking.results[0].first)}\ndotted: best floor"
        for line, row in enumerate(ranking.rows):
            [result], estimate = row.results, _deciding(row, ranking)
            (score, margin), colour = _point(result, estimate), style_of[result.name]["color"]
            axes.errorbar(score, line, xerr=margin, fmt="o", capsize=3, color=colour)
            if result.first.init and (start := ranking.floor_of(row)):
                axes.plot(_point(start.results[0])[0], line, "|", color=FLOOR, markersize=12, zorder=3)
            if len(scores := [100 * score for score in result.by_seed.values()]) > 1:
                axes.plot(scores, [line] * len(scores), "x", color="black", markersize=4, zorder=3)
            names.append(f"{tagged(result)}{seed_mark([estimate])} [{ranking.letters.get(row, '-')}]")
        if ranking.floor:
            axes.axvline(_point(ranking.floor.results[0])[0], color=FLOOR, linestyle=":")
        name_lines(axes, list(map(plain, names)))
        if any(result.first.init for result in ranking.results):
            label += "; tick: its start, which is its floor"
        if several_seeds(ranking.results):
            label += "; crosses: seeds"
        if mark := seed_mark(_deciding(row, ranking) for row in ranking.rows):
            label += f"; {mark} rests on one seed"
        axes.set(title=_cell_title(cell), xlabel=label, xlim=_possible(axes.get_xlim()))
    return figure


def summary_plot(rows: Mapping[RankedRow, str], ranking: Ranking) -> "Figure":
    """One ranking, narrow enough for a phone. `rows` gives their names."""
    figure = new_figure("", 5.2, 1.3 + 0.27 * len(rows))
    axes, legend, names = figure.add_subplot(), {}, []
    for line, (row, name) in enumerate(rows.items()):
        estimate = _deciding(row, ranking)
        (score, margin), kind = _point(row, estimate), kind_of(row)
        names.append(plain(name) + seed_mark([estimate]))
        bar = axes.errorbar(score, line, xerr=margin or None, capsize=3, linestyle="", **KINDS[kind])
        legend[kind] = bar[0]
    if ranking.floor and ranking.floor.score is not None:
        legend["best floor"] = axes.axvline(100 * ranking.floor.score, color=FLOOR, linestyle=":")
    name_lines(axes, names, size=10)
    axes.set(xlabel=_score_label(ranking.results[0].first), xlim=_possible(axes.get_xlim()))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def summary_cost_plot(rows: Mapping[RankedRow, str], ranking: Ranking) -> "Figure":
    """Of the rows that the suite trained. The best floor and the best finished encoder are lines."""
    scored = {row: 100 * row.score for row in rows if row.score is not None}
    points = [row for row in scored if row.results[0].first.cost.flops]
    figure = new_figure("", 5.2, 3 + 0.1 * len(points))
    axes = figure.add_subplot()
    for row, colour, marker in zip(points, cycle(COLOURS), cycle(MARKERS), strict=False):
        flops = fmean(result.first.cost.flops or 0 for result in row.results)
        axes.plot(flops / 1e12, scored[row], marker, color=colour, label=plain(rows[row]))
    finished = next((row for row in scored if row.is_outside and row not in points), None)
    for level, line in ((finished, "--"), (ranking.floor, ":")):
        if level:
            axes.axhline(scored[level], color=FLOOR, linestyle=line, label=plain(rows[level]))
    label = _score_label(ranking.results[0].first)
    axes.set(xlabel="Pretraining (TFLOP)", ylabel=label, xlim=(0, 1.05 * axes.get_xlim()[1]))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def kind_of(row: RankedRow) -> str:
    if row.is_floor:
        return "floor"
    if row.is_outside:
        return "trained elsewhere"
    return "with labels" if row.results[0].first.supervised else "self-supervised"


def _cells(board: Board, setting: str | None) -> dict[Cell, Ranking]:
    """A plot of one setting still takes the whole board, so that its intervals are those of the tables."""
    return {cell: one for cell, one in Rankings(board).cells.items() if setting in (None, cell.setting)}


def _deciding(row: RankedRow, ranking: Ranking) -> Estimate | None:
    """Its difference from the best floor, or its own score where there is none."""
    return ranking.over_floor.get(row) if ranking.over_floor else row.estimate


def about_bars(rankings: Collection[Ranking]) -> str:
    text, paired = "Bars: 95% intervals", [bool(ranking.over_floor) for ranking in rankings]
    if any(paired):
        text += " of the difference from the best floor"
        if any(result.first.init for ranking in rankings for result in ranking.results):
            text += " (with init=, from its start)"
        if not all(paired):
            text += ", or else of the score"
    text = _with_optimism(text, [result for ranking in rankings for result in ranking.results])
    if mark := seed_mark(_deciding(row, ranking) for ranking in rankings for row in ranking.rows):
        text += f" A bar marked {mark} is too short, since its row or the floor has one seed."
    return text


def about_curves(board: Board) -> str:
    results = pool_seeds(board)
    text = _with_optimism("Bars: 95% intervals of each score", results)
    if seed_mark(result.estimate for result in results):
        text += " Where a row has one seed, they are too short."
    return text


def _with_optimism(text: str, results: Iterable[Pooled]) -> str:
    return f"{text}; some are optimistic." if optimism_mark(results) else f"{text}."


def _possible(limits: tuple[float, float]) -> tuple[float, float]:
    """The bars of very few groups reach beyond any score."""
    return max(-2, limits[0]), min(102, limits[1])


def _curves(title: str, board: Board, sweep: Sweep) -> "Figure":
    """Each source has its own axes, with the rows that have none."""
    shown = []
    for panel in panels(board, sweep):
        for source in sources(panel.records):
            rows = [row for row in panel.rows if row[0].first.source in (source, None)]
            shown += [(source, replace(panel, rows=rows), kind) for kind in panel.kinds]
    style_of = styles(board)
    legend: dict[str, tuple[Any, str]] = {}
    columns, width = (len(shown[0][1].kinds), 2.4) if sweep.within else (2, 4.4)
    title = f"{title}. {about_curves(board)}"
    figure, places = _grid(title, board, len(shown), width, 3.2, columns, legend=len(style_of))
    for number, (axes, (source, panel, kind)) in enumerate(zip(places, shown, strict=True)):
        legend |= _draw_panel(axes, panel, kind, style_of)
        about = _cell_title(Cell(panel.setting, source, panel.target, panel.design))
        axes.set_title(about if kind is None else plain(str(kind)))
        label = _score_label(panel.records[0])
        if not number % columns or (kind is None and label != _score_label(shown[number - 1][1].records[0])):
            axes.set_ylabel(label if kind is None else f"{about}\n{label}")
        elif kind is not None:
            axes.sharey(places[number - 1])
            axes.autoscale(axis="y")
    _legend(figure, [legend[name] for name in style_of if name in legend])
    return figure


def _draw_panel(
    axes: "Axes", panel: Panel, kind: Value, style_of: dict[str, dict[str, Any]]
) -> dict[str, tuple[Any, str]]:
    """Returns the legend's lines."""
    values, legend = panel.values, {}
    places = np.arange(len(values), dtype=float)
    numbers = sorted(value for value in values if isinstance(value, int | float))
    if len(numbers) == len(values):
        values, places = list(numbers), np.array(numbers, dtype=float)
    shifts = np.zeros(len(panel.rows))
    if not numbers:  # between named values there is room to set the bars side by side
        shifts = np.linspace(-0.12, 0.12, len(panel.rows) + 2)[1:-1]
    for row, shift in zip(panel.rows, shifts, strict=True):
        style = style_of[row[0].name]
        if panel.is_reference(row):
            drawn: Any = _level(axes, _point(row[0])[0], style)
        else:
            cells = (panel.cell(row, kind, value) for value in values)
            points = np.column_stack([places, [_point(one, one.estimate if one else None) for one in cells]])
            x, y, margins = points[~np.isnan(points[:, 1])].T  # a value that the row lacks leaves no gap
            drawn = axes.errorbar(x + shift, y, margins, capsize=2, markersize=4, elinewidth=0.7, **style)[0]
        legend[row[0].name] = drawn, tagged(most_trained(row))
    # Counts, such as epochs, keep a linear axis.
    if any(isinstance(value, float) for value in numbers) and 0 < 20 * places.min() < places.max():
        axes.set_xscale("log")
        axes.minorticks_off()
        axes.tick_params(axis="x", labelrotation=90)
    crowded = len(numbers) == len(values) > 1 and 15 * np.diff(places).min() < np.ptp(places)
    if axes.get_xscale() == "log" or panel.sweep.shares or not crowded:
        axes.set_xticks(places, [plain(panel.caption(value)) for value in values])
    axes.set_xlabel(plain(panel.sweep.across))
    axes.margins(x=0.08)
    axes.grid(axis="y", alpha=0.3)
    return legend


def _grid(
    title: str, board: Board, count: int, width: float, height: float, columns: int = 2, legend: int = 0
) -> tuple["Figure", list["Axes"]]:
    """So many axes of that size, and room for a `legend` of so many lines."""
    columns = min(count, columns)
    lines = -(-count // columns)
    width, height = columns * width + (3 if legend else 0), max(0.6 + lines * height, 1.2 + 0.25 * legend)
    figure = new_figure(title, width, height, any(record.synthetic for record in board))
    return figure, [figure.add_subplot(lines, columns, number + 1) for number in range(count)]


def _level(axes: "Axes", score: float, style: dict[str, Any]) -> Any:
    return axes.axhline(score, **{key: value for key, value in style.items() if key != "marker"})


def _legend(figure: "Figure", items: Sequence[tuple[Any, str]]) -> None:
    lines, labels = [line for line, _ in items], [plain(label) for _, label in items]
    figure.legend(lines, labels, loc="outside right center", fontsize=9, frameon=False)


def name_lines(axes: "Axes", names: Sequence[str], size: int = 9) -> None:
    axes.set_yticks(range(len(names)), names, fontsize=size)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(alpha=0.3)


def _cell_title(cell: Cell) -> str:
    title = f"{cell.route} ({cell.setting.replace('evaluation=', '')})"
    return plain(f"{title}\n{cell.design}" if cell.design else title)


def _score_label(record: Record) -> str:
    return f"{METRIC_NAMES[record.main_metric]} (%)"


def _point(result: Pooled | RankedRow | None, estimate: Estimate | None = None) -> tuple[float, float]:
    """Its score, with half the estimate's interval."""
    if not result or result.score is None:
        return np.nan, 0
    return 100 * result.score, 100 * min(1, estimate.margin) if estimate else 0


def styles(board: Board) -> dict[str, dict[str, Any]]:
    """By row, in the order of a legend. Floors are grey."""
    methods, floors = (sorted({row_name(r) for r in board if r.floor == floor}) for floor in (False, True))
    coloured = zip(methods, cycle(COLOURS), cycle(MARKERS))
    found: dict[str, dict[str, Any]] = {name: {"color": c, "marker": marker} for name, c, marker in coloured}
    for name, (grey, dashes) in zip(floors, cycle(FLOOR_LINES)):
        found[name] = {"color": grey, "linestyle": dashes, "linewidth": 1.2}
    return found
