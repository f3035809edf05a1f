"""The tables and the plot of the `hospital` protocol."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from scipy import special

from bench.evaluation.estimate import Estimate
from bench.results.boards import Board, assignments
from bench.results.figures import COLOURS, new_figure, plain
from bench.results.legend import OPTIMISTIC
from bench.results.plots import FLOOR, name_lines
from bench.results.pooling import records_of, several_seeds
from bench.results.ranking import Cell, RankedRow, Ranking, Rankings, difference
from bench.results.record import Record
from bench.results.tables import (
    METRIC_NAMES,
    Layout,
    Row,
    Table,
    gap_text,
    optimism_mark,
    outside_apart,
    points,
    rank_and_name,
    seed_mark,
    seeds,
    table_title,
    tagged,
    verdicts,
)

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

KEY, NEW, KNOWN = "hospitals", "new", "known"
FEW_HOSPITALS = 5
"""Below it, Drop varies much with who is learnt from, which no interval over test patients covers."""
NOTES = (
    "New is the score on each hospital in turn, learnt from the others, and gives the rank. Known is that on "
    "new patients of the hospitals that were learnt from, and Drop is how far New lies below it. Only New "
    "is reweighted.",
    "Index is near 1 if a tile's nearest neighbours share its class, and near 0 if they share its hospital. "
    "Noise gets about 0.5, so read it beside k-NN, the accuracy of those neighbours' vote between two "
    "classes. Both need two classes that have two patients in each of two hospitals. An index of 0 or 1 "
    "has no interval, and that of a record of version 5 is too narrow to be shown.",
    "A hospital's own score is over the classes that it has, and may rest on a single patient.",
)


@dataclass(frozen=True)
class Line:
    """One row's results on one target."""

    new: RankedRow
    known: RankedRow | None

    @property
    def records(self) -> list[Record]:
        return records_of([*self.new.results, *(self.known.results if self.known else ())])

    @property
    def drop(self) -> Estimate | None:
        return difference(self.known, self.new) if self.known else None

    @property
    def hospitals(self) -> dict[str, float | None]:
        records = records_of(self.new.results)
        return {name: _mean(r.hospitals[name].mean for r in records) for name in records[0].hospitals}

    @property
    def index(self) -> Estimate | None:
        return self.new.results[0].robustness_index

    def robustness(self, field: str) -> float | None:
        """The mean of the seeds."""
        return _mean(getattr(r.robustness, field, None) for r in records_of(self.new.results))


@dataclass(frozen=True)
class Section:
    route: str
    setting: str
    ranking: Ranking
    lines: Sequence[Line]

    @property
    def title(self) -> str:
        return table_title(self.route, self.setting, records_of(self.ranking.results))


def lay_out(board: Board) -> Layout:
    tables = [table for section in _sections(board) for table in (_summary(section), _by_hospital(section))]
    return Layout(tables, NOTES, _plot)


def _sections(board: Board) -> Iterator[Section]:
    cells, known = Rankings(board).cells, {}

    def place(cell: Cell) -> tuple[str, str]:
        setting = cells[cell].results[0].first.setting
        return cell.route, assignments({key: value for key, value in setting.items() if key != KEY})

    for cell, ranking in cells.items():
        if ranking.results[0].first.setting[KEY] == KNOWN:
            known[place(cell)] = {row.name: row for row in ranking.rows}
    for cell, ranking in cells.items():
        if ranking.results[0].first.setting[KEY] == NEW:
            lines = [Line(row, known.get(place(cell), {}).get(row.name)) for row in ranking.rows]
            yield Section(*place(cell), ranking, lines)


def _summary(section: Section) -> Table:
    ranking, mark = section.ranking, optimism_mark(section.ranking.results)
    has_few_hospitals = len(section.lines[0].hospitals) < FEW_HOSPITALS
    drop_mark = OPTIMISTIC if has_few_hospitals else mark

    def columns(line: Line) -> Iterator[tuple[str, str]]:
        yield from zip(("Rank", "Method"), rank_and_name(line.new, ranking), strict=True)
        yield "New", points(line.new.score)
        yield from verdicts(line.new, ranking, mark)
        yield "Known", points(line.known.score if line.known else None)
        yield f"Drop (95% CI){drop_mark}", gap_text(line.drop) if line.drop else "n/a"
        text = "n/a" if (index := line.robustness("index")) is None else f"{index:.2f}"
        if line.index:
            low, high = index_bounds(line.index)
            text += f" ({low:.2f}-{high:.2f}){seed_mark([line.index])}"
        yield "Index (95% CI)", text
        yield "k-NN", points(line.robustness("knn"))
        if several_seeds(ranking.results):
            yield "Seeds", seeds(line.new.results)

    rows = [Row([text for _, text in columns(line)], line.records) for line in section.lines]
    chance = section.lines[0].robustness("chance")
    note = "" if chance is None else f"Here noise would get an index of {chance:.2f}."
    header = [name for name, _ in columns(section.lines[0])]
    return Table(section.title, header, outside_apart(rows), note=note, scores=["New", "Known"])


def index_bounds(index: Estimate) -> tuple[float, float]:
    """On the logit scale, since an index near 0 or 1 errs mostly towards the middle."""
    centre, margin = special.logit(index.score), index.margin / (index.score * (1 - index.score))
    return special.expit(centre - margin), special.expit(centre + margin)


def _by_hospital(section: Section) -> Table:
    names, rows = list(section.lines[0].hospitals), []
    for line in section.lines:
        scores = [line.hospitals.get(name) for name in names]
        rows.append(Row([tagged(line.new.results[0]), *map(points, [_mean(scores), *scores])], line.records))
    header = ["Method", "Mean", *(f"Hospital {name}" if name.isdigit() else name for name in names)]
    return Table(f"{section.title}, on each new hospital", header, outside_apart(rows), text_columns=1)


def _plot(title: str, board: Board) -> "Figure":
    sections = list(_sections(board))
    heights = [1.3 + 0.32 * len(section.lines) for section in sections] or [1]
    figure = new_figure(title, 11, 1 + sum(heights), any(record.synthetic for record in board))
    grid = figure.subplots(len(heights), 2, squeeze=False, height_ratios=heights, width_ratios=[3, 2])
    for (left, right), section in zip(grid, sections, strict=False):
        _draw_scores(left, section)
        _draw_index(right, section)
    named: dict[str, Artist] = {}
    for axes in grid.flat:
        handles, labels = axes.get_legend_handles_labels()
        named |= dict(zip(labels, handles, strict=True))
    figure.legend(
        named.values(), named.keys(), loc="outside lower center", ncols=6, frameon=False, fontsize=9
    )
    return figure


def _draw_scores(axes: "Axes", section: Section) -> None:
    for place, line in enumerate(section.lines):
        each = [100 * score for score in line.hospitals.values() if score is not None]
        axes.plot(
            each, [place] * len(each), "|", color=FLOOR, alpha=0.6, markersize=11, label="One new hospital"
        )
        if line.new.score is None:
            continue
        if line.known and line.known.score is not None:
            axes.plot([100 * line.known.score, 100 * line.new.score], [place, place], color=COLOURS[1])
            axes.plot(
                100 * line.known.score, place, "o", color=COLOURS[0], mfc="white", label="Known hospitals"
            )
        axes.plot(100 * line.new.score, place, "o", color=COLOURS[1], label="New hospitals")
    name_lines(axes, [plain(tagged(line.new.results[0])) for line in section.lines])
    metric = METRIC_NAMES[section.lines[0].records[0].main_metric]
    axes.set(
        title=plain(f"{section.route} ({section.setting.replace('evaluation=', '')})"), xlabel=f"{metric} (%)"
    )


def _draw_index(axes: "Axes", section: Section) -> None:
    if (chance := section.lines[0].robustness("chance")) is None:
        axes.set_axis_off()
        return
    for place, line in enumerate(section.lines):
        if (index := line.robustness("index")) is not None:
            axes.plot(index, place, "s", color=COLOURS[2], label="Index")
        if line.index:
            label = "95% CI" if line.index.seeded else "95% CI of one seed"
            style = "-" if line.index.seeded else "--"
            axes.plot(index_bounds(line.index), [place, place], style, color=COLOURS[2], label=label)
        if (knn := line.robustness("knn")) is not None:
            axes.plot(knn, place, "x", color="black", label="k-NN accuracy")
    axes.axvline(chance, color=FLOOR, linestyle=":", label="Index of noise")
    name_lines(axes, [""] * len(section.lines))
    axes.set(
        xlim=(-0.03, 1.03),
        title="Nearest neighbours",
        xlabel="0: same hospital    1: same class",
    )


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None
