"""A board as rows of plain text, for any renderer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING

from bench.errors import counted
from bench.evaluation.estimate import Estimate
from bench.evaluation.metrics import METRICS
from bench.grouping import grouped
from bench.interfaces.protocol import Value
from bench.registry import PROTOCOLS
from bench.results.boards import Board, sources
from bench.results.legend import BELOW_FLOOR, ONE_SEED, OPTIMISTIC, OUTSIDE, UNDER_FLOOR, full_key
from bench.results.pooling import Pooled, pool_seeds, records_of, several_seeds
from bench.results.ranking import Cell, Overall, RankedRow, Ranking, Rankings
from bench.results.record import RANKED_BY, REWEIGHTED, Metric, Record, is_tuning, kept_the_probe, tested_on
from bench.results.sweeps import Change, Curve, Panel, panels
from bench.results.versions import labels_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OVER_FLOOR = "Over floor (95% CI)"
HELPED = {1: "yes", 0: "cannot tell", -1: "no, it harmed"}
ROW_HEADER = ("Method", "Pretrained on")
METRIC_NAMES = {
    "balanced_accuracy": "Balanced accuracy",
    "accuracy": "Accuracy",
    "macro_f1": "Macro F1",
    "auc": "AUC",
}


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    records: Sequence[Record]
    """Those that it shows."""


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    sections: Sequence[Sequence[Row]]
    text_columns: int = len(ROW_HEADER)
    """The rest hold numbers."""
    note: str = ""
    """It stands under the table."""
    scores: Sequence[str] = ()
    """The headings of the columns in which the highest number is the best."""

    @property
    def rows(self) -> list[Row]:
        return [row for section in self.sections for row in section]

    def with_columns(self, places: Sequence[int]) -> "Table":
        sections = [[Row([r.cells[n] for n in places], r.records) for r in rows] for rows in self.sections]
        return replace(self, header=[self.header[n] for n in places], sections=sections)


@dataclass(frozen=True)
class Layout:
    """What a protocol shows of its board, in place of the ordinary tables."""

    tables: Sequence[Table]
    """Each needs a column named Method, by which the web page filters."""
    notes: Sequence[str] = ()
    plot: "Callable[[str, Board], Figure] | None" = None
    """From the board's title and records. Without one, the ordinary plot is drawn."""


def custom_layout(board: Board) -> Layout | None:
    protocol = PROTOCOLS.defining(board[0].protocol, "lay_out")
    return protocol.lay_out(board) if protocol else None


def origin(record: Record) -> str:
    parts = [f"{record.outside_data} {OUTSIDE}"] if record.outside_data else []
    if record.source:
        parts += [f"{record.source} labels" if record.supervised else record.source, str(record.relation)]
    return ", ".join(parts) or ("floor" if record.floor else "frozen")


def most_trained(curve: Sequence[Pooled]) -> Pooled:
    """It tells what kind of row the curve is. At epoch 0, a supervised method has met no label."""
    return max(curve, key=lambda result: result.first.cost.steps)


def tagged(result: Pooled) -> str:
    """Its name with its kind, where no column tells its origin."""
    record = result.first
    kinds = {" (floor)": record.floor, " (labels)": record.supervised, f" {OUTSIDE}": record.outside_data}
    return result.name + "".join(tag for tag, applies in kinds.items() if applies)


def table_title(subject: str, setting: str, records: Sequence[Record]) -> str:
    first = records[0]
    repeats = len(first.metrics[first.main_metric].values)
    if repeats != first.provenance.config["suite"]["repeats"]:
        setting += ", 1 repeat" if repeats == 1 else f", {repeats} repeats"
    title = f"{subject} ({about_metric(setting, first.main_metric)})"
    return f"{title}: SYNTHETIC" if any(record.synthetic for record in records) else title


def about_metric(setting: str, metric: str) -> str:
    """A title names its metric unless that is the usual one."""
    return setting if metric == RANKED_BY else f"{setting}, scored by {METRIC_NAMES[metric]}"


def collapse_mark(results: Sequence[Pooled]) -> str:
    return " COLLAPSED" if any(record.collapsed for record in records_of(results)) else ""


def percent(metric: Metric | None) -> str:
    if metric is None or metric.mean is None:
        return "n/a"
    return f"{100 * metric.mean:.1f}" + ("" if metric.std is None else f"±{100 * metric.std:.1f}")


def about_spread(tables: Iterable[Table]) -> str:
    """What their ± is over, if they have one."""
    rows = (row for table in tables for row in table.rows)
    if any("±" in cell for row in rows for cell in row.cells):
        return "± is the standard deviation over the repeated splits"
    return ""


def points(difference: float | None, sign: str = "") -> str:
    return "n/a" if difference is None else f"{100 * difference:{sign}z.1f}"


def interval(estimate: Estimate | None) -> str:
    """Of a score."""
    return "-".join(map(points, estimate.bounds())) + seed_mark([estimate]) if estimate else "n/a"


def gap_interval(low: float, high: float) -> str:
    """Of a difference. An end is never rounded to zero, since its sign is the verdict."""

    def end(value: float) -> str:
        if 0 < abs(value) < 0.0005:
            return f"{100 * value:+.1g}"
        return points(value, "+") if value else "0.0"

    return f"{end(low)} to {end(high)}"


def seed_mark(estimates: Iterable[Estimate | None]) -> str:
    return ONE_SEED if any(estimate and not estimate.seeded for estimate in estimates) else ""


def optimism_mark(results: Iterable[Pooled]) -> str:
    return OPTIMISTIC if any(result.estimate and result.estimate.optimistic for result in results) else ""


def design_note(cells: Sequence[Cell]) -> str:
    """Each design once, with its targets. A target that has two is named by its cells."""
    designs = Counter(target for target, _ in {(cell.target, cell.design) for cell in cells})
    parts = []
    for design, alike in grouped((cell for cell in cells if cell.design), lambda cell: cell.design).items():
        names = dict.fromkeys(cell.route if designs[cell.target] > 1 else cell.target for cell in alike)
        parts.append(f"{design} ({', '.join(names)})")
    return f"Test design: {'; '.join(parts)}." if parts else ""


def seeds(results: Sequence[Pooled], mean: RankedRow | None = None) -> str:
    """Their number, and the standard deviation of the mean or else the largest of a cell."""
    counts = sorted(len(result.records) for result in results)
    spreads = [mean.seed_std] if mean else [result.seed_std for result in results]
    stds = [std for std in spreads if std is not None]
    number = "-".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    return f"{number} (sd {points(max(stds))})" if stds else number


@dataclass(frozen=True)
class Page:
    title: str
    tables: Sequence[Table]
    notes: Sequence[str]
    summaries: int
    """So many of the first tables sum the others up."""


def lay_out(title: str, board: Board, *, wide: bool = False) -> Page:
    """`wide` adds what a terminal has no room for: transfer matrices, a sweep's means and the operations."""
    summaries: list[Table] = []
    if custom := custom_layout(board):
        tables = list(custom.tables)
    elif sweep := board[0].sweep:
        found = panels(board, sweep)
        if wide and not sweep.within:
            summaries = list(sweep_means(found))
        tables = summaries + [table for panel in found for table in sweep_tables(panel)]
    else:
        rankings = Rankings(board)
        if wide and board[0].is_ranked:
            summaries = list(map(overall_table, rankings.overall))
        apart = {cell for overall in rankings.overall if overall.source for cell in overall.cells}
        cells = sorted(rankings.cells, key=lambda cell: cell in apart)
        tables = summaries + [cell_table(cell, rankings.cells[cell], wide) for cell in cells]
        if board[0].is_ranked and not wide:  # last, so that it stays on the screen
            tables += (_without_matrix(one) for one in rankings.overall_ending_on_own if one.ranking.rows)
        tables += continued_tables(rankings)
    notes = sorted({note for record in board for note in record.notes})
    return Page(title, tables, [*_legend(board, tables, custom), *_warnings(board), *notes], len(summaries))


def _legend(board: Board, tables: Sequence[Table], custom: Layout | None) -> Iterator[str]:
    if any(record.synthetic for record in board):
        yield "SYNTHETIC: generated tiles. These scores test the pipeline and say nothing about real tissue."
    suite, tiles = board[0].provenance.config["suite"], "tuning" if is_tuning(board[0]) else "test"
    pretrained = [record.provenance for record in board if record.source]
    machines = sorted({f"{provenance.device}, {provenance.precision}" for provenance in pretrained})
    repeats = f"as a mean of {suite['repeats']} repeated splits" if suite["repeats"] > 1 else "of one repeat"
    pretraining = f"pretraining (epochs: {suite['epochs']}) on: {'; '.join(machines)}."
    rows = pool_seeds(board)
    if board[0].is_ranked and not custom:
        text = (
            f"Percent on {tiles} tiles, {repeats}. Balanced is balanced accuracy. Params counts the encoder."
        )
        yield f"{text} Time, which grows on a busy machine, is its {pretraining}" if pretrained else text
        yield (
            "Rank is the place by score. 95% CI is of a row's own score, and decides nothing: a hard slide "
            "is hard for all rows, so two of these can overlap where the difference is clear."
        )
    else:
        text = f"Balanced accuracy in percent on {tiles} tiles, {repeats}"
        yield f"{text}, after {pretraining}" if pretrained else f"{text}."
    if any(record.main_metric != RANKED_BY for record in board):
        yield 'Where a title says "scored by", the scores, intervals and ranks are of that metric.'
    if any(record.unit == "slide" for record in board):
        yield 'Where a title says "slides", each slide counts once, whatever the number of its tiles.'
    if any(labels_of(row.first) for row in rows):
        yield "Runs with other code or precision, or of one seed on two devices, have rows of their own."
    if custom:
        yield from custom.notes
    else:
        if any(record.rounding for record in board):
            yield "Its protocol is not installed, so verdicts are not shown, and a score may be of a sample."
        if board[0].sweep:
            yield (
                "Margin is half the widest 95% interval of the row's scores, over test groups and seeds. "
                "It decides nothing about a difference."
            )
        if board[0].sweep and board[0].sweep.baseline is not None:
            yield (
                "A change or a drop is over the seeds that both sides have. "
                "It has a paired 95% interval unless its records lack their predictions."
            )
        if several_seeds(rows):
            yield (
                "Each score is the mean of the number of seeds under Seeds, and sd is their standard "
                "deviation. In a row of several scores it is that of the Mean, or else the largest."
            )
    if spread := about_spread(tables):
        yield f"{spread}."
    yield from full_key(tables)
    if outside := sorted({record.outside_data for record in board if record.outside_data}):
        yield (
            f"{OUTSIDE}: The suite does not limit its size or budget, and its data could not be checked for "
            f"test tiles: {'; '.join(outside)}."
        )


def _warnings(board: Board) -> Iterator[str]:
    if unfloored := {*map(tested_on, board)} - {tested_on(record) for record in board if record.floor}:
        yield f"The floors are missing for {'; '.join(sorted(unfloored))}. Any run on it adds them."
    if bare := sorted({record.method for record in board if record.is_ranked and not record.predictions}):
        yield f"Some records of {', '.join(bare)} lack the predictions beside them, and so have no rank."
    # Only a record with each hospital's score comes from a protocol that holds it out of pretraining too.
    held_out = (r for r in board if r.source and (r.design or "").endswith(REWEIGHTED) and not r.hospitals)
    if targets := sorted({record.target for record in held_out}):
        yield (
            f"{', '.join(targets)}: a held-out hospital is new to the classifier. The source may hold other "
            "patients of it, whose labels a supervised row has then learnt."
        )
    tuned = [record for record in board if record.setting.get("evaluation") == "finetune"]
    if kept := sum(map(kept_the_probe, tuned)):
        yield f"{kept} of the {len(tuned)} fine-tunings kept the probe, since no epoch beat it on validation."


def cell_table(cell: Cell, ranking: Ranking, wide: bool) -> Table:
    records, seeded = records_of(ranking.results), several_seeds(ranking.results)
    main, headings = records[0].main_metric, METRIC_NAMES | {RANKED_BY: "Balanced"}
    extras = sorted({name for record in records for name in record.metrics}.difference(METRICS))
    others = [name for name in (RANKED_BY, "accuracy", "auc", *extras) if name != main]
    for name in extras:
        metric, _, unit = name.partition("_by_")
        if metric in headings:
            headings[name] = f"{headings[metric]} by {unit}"
    mark = optimism_mark(ranking.results)

    def columns(row: RankedRow) -> Iterator[tuple[str, str]]:
        [result] = row.results
        yield from zip(("Rank", "Method"), rank_and_name(row, ranking), strict=True)
        yield headings[main], percent(result.main)
        yield f"95% CI{mark}", interval(row.estimate)
        yield from verdicts(row, ranking, mark)
        if seeded:
            yield "Seeds", seeds([result])
        yield from ((headings.get(name, name), percent(result.metric(name))) for name in others)
        cost = result.first.cost
        yield "Params", _count(cost.parameters)
        yield from _origins(result.first, records)
        if not result.first.provenance.config["suite"].get("pretraining", True):
            return
        if wide:
            yield "TFLOP", f"{cost.flops / 1e12:,.1f}" if cost.flops else "-"
        yield "Time", _time(fmean(r.cost.seconds for r in result.records)) if result.first.source else "-"

    relations = sorted({record.relation for record in records if record.relation})
    subject = ", ".join(filter(None, [cell.route, *relations, cell.design]))
    header = [heading for heading, _ in columns(ranking.rows[0])]
    rows = [Row([text for _, text in columns(row)], records_of(row.results)) for row in ranking.rows]
    scores = [headings[name] for name in (main, *others) if name in headings and name not in extras]
    return Table(table_title(subject, cell.setting, records), header, outside_apart(rows), scores=scores)


def overall_table(overall: Overall) -> Table:
    ranking, rows = overall.ranking, []
    ranked, mark = {row.name: row for row in ranking.rows}, optimism_mark(ranking.results)

    def columns(row: RankedRow) -> Iterator[tuple[str, str]]:
        yield from zip(("Rank", "Method"), rank_and_name(row, ranking), strict=True)
        yield "Mean", points(row.score)
        if not ranking.over_floor:
            yield f"95% CI{mark}", interval(row.estimate)
        yield from verdicts(row, ranking, mark)
        if origins := list(_origins(row.results[0].first, records_of(ranking.results))):
            yield from [("Params", _count(row.results[0].first.cost.parameters)), *origins]

    header = [heading for heading, _ in columns(ranking.rows[0])] if ranked else ["Rank", "Method", "Mean"]
    for name in (*ranked, *sorted(overall.rows.keys() - ranked.keys())):
        by_cell = overall.rows[name]
        results = list(dict.fromkeys(by_cell.values()))
        start = ["-", tagged(results[0]) + collapse_mark(results), *["-"] * (len(header) - 2)]
        in_the_mean: Sequence[Pooled] = results
        if row := ranked.get(name):
            start, in_the_mean = [text for _, text in columns(row)], row.results
        matrix = [points(by_cell[cell].score) if cell in by_cell else "-" for cell in overall.cells]
        rows.append(Row([*start, *matrix, seeds(in_the_mean, row)], records_of(results)))

    named, note = {cell.source for cell in overall.cells if cell.source}, design_note(overall.cells)
    names = [cell.route if len(named) > 1 else cell.target for cell in overall.cells]
    if len(named) == 1:
        note = f"Source: {min(named)}. {note}".strip()
    if len(overall.counted) < len(overall.cells):
        note = f"{note} Seeds are those of the mean: another cell may have fewer.".strip()
    scores = ["Mean"]
    for cell, name in zip(overall.cells, names, strict=True):
        heading = f"{name}, {cell.design}" if names.count(name) > 1 and cell.design else name
        scores.append(heading if cell in overall.counted else f"{heading} (not in the mean)")
    subject = overall.titled("Overall ranking and matrix")
    title = table_title(subject, overall.setting, [record for row in rows for record in row.records])
    return Table(title, [*header, *scores[1:], "Seeds"], outside_apart(rows), note=note, scores=scores)


def _without_matrix(overall: Overall) -> Table:
    whole = overall_table(overall)
    kept = [place for place, heading in enumerate(whole.header) if heading not in whole.scores[1:]]
    subject = overall.titled(f"Mean of {counted(len(overall.counted), 'cell')}")
    title = table_title(subject, overall.setting, records_of(overall.ranking.results))
    return replace(whole.with_columns(kept), title=title, note="")


def continued_tables(rankings: Rankings) -> Iterator[Table]:
    """For each setting, every continued pretraining against its start: in the mean, then in each cell."""
    for setting, cells in grouped(rankings.cells, lambda cell: cell.setting).items():
        places = [(one.titled("Mean"), one.ranking) for one in rankings.overall if one.setting == setting]
        places += [(cell.route, rankings.cells[cell]) for cell in cells]
        sections, results = defaultdict(list), list[Pooled]()
        for place, ranking in places:
            for row in (row for row in ranking.rows if row.results[0].first.init):
                if (start := ranking.floor_of(row)) and (gap := ranking.over_floor.get(row)):
                    scores = [points(start.score), points(row.score), gap_text(gap), HELPED[gap.sign]]
                    sections[row.name].append(Row([row.name, place, *scores], records_of(row.results)))
                    results += row.results
        if sections:
            change = f"Change (95% CI){optimism_mark(results)}"
            title = table_title("Did continued pretraining help?", setting, records_of(results))
            yield Table(
                title, ["Method", "Cell", "Start", "After", change, "Helped"], list(sections.values())
            )


def sweep_means(found: Sequence[Panel]) -> Iterator[Table]:
    """One for each setting and source that has several targets, each in one design."""
    for alike in grouped(found, lambda panel: panel.setting).values():
        for source in sources(record for panel in alike for record in panel.records):
            own = [panel for panel in alike if source in sources(panel.records)]
            if len(own) > 1 and len({panel.target for panel in own}) == len(own):
                yield _mean_table(own, source)


def _mean_table(own: Sequence[Panel], source: str | None) -> Table:
    curves = [row for panel in own for row in panel.rows if row[0].first.source in (source, None)]
    whole = replace(own[0], rows=curves)
    rows = []
    for name, by_target in grouped(curves, whole.name).items():
        results = [result for curve in by_target for result in curve]
        if results[0].first.floor:
            name += " (floor)"
        means = []
        for value in whole.values:
            cells = tuple(cell for curve in by_target if (cell := whole.cell(curve, None, value)))
            if len(cells) == len(own):
                means.append(points(RankedRow(cells).score) + collapse_mark(cells))
            else:
                means.append("-")
        rows.append(Row([name, *means], records_of(results)))
    subject = f"Mean of {counted(len(own), 'target')}" + (f" from {source}" if source else "")
    title = f"{table_title(subject, whole.setting, whole.records)}, by {whole.sweep.across}"
    captions = list(map(whole.caption, whole.values))
    return Table(title, ["Method", *captions], [rows], text_columns=1, scores=captions)


def sweep_tables(panel: Panel) -> Iterator[Table]:
    sweep, values, kinds = panel.sweep, panel.values, panel.kinds
    floors = [row for row in panel.rows if row[0].first.floor]
    compared = [] if sweep.baseline is None else [value for value in values if value != sweep.baseline]
    seeded = any(map(several_seeds, panel.rows))
    mark = optimism_mark(result for row in panel.rows for result in row)
    changes = (panel.change(row, [kind], [v]) for row in panel.rows for kind in kinds for v in compared)
    ci = f" (95% CI){mark}" if any(change and change.estimate for change in changes) else ""
    ending = [f"Margin{mark}"]
    if seeded:
        ending.append("Seeds")

    def text(row: Curve, kind: Value, value: Value) -> str:
        if (cell := panel.cell(row, kind, value)) is None:
            return "-"
        its_floors = floors
        if init := cell.first.init:
            its_floors = [other for other in panel.rows if any(map(init.is_of, records_of(other)))]
        beside = filter(None, (panel.cell(floor, kind, value) for floor in its_floors))
        shown = percent(cell.main) + collapse_mark([cell])
        if not cell.first.floor and any((cell.score or 0) <= (floor.score or 0) for floor in beside):
            return f"{shown} {UNDER_FLOOR}"
        return shown

    def change(row: Curve, value: Value) -> str:
        return _change_text(panel.change(row, kinds, [value]), sign="+")

    def drop(row: Curve, kinds: Sequence[Value]) -> str:
        gain = panel.change(row, kinds, compared)
        return _change_text(-gain if gain else None)

    def line(row: Curve, scores: Sequence[str], kind: Value = None) -> Row:
        shown = row if kind is None else list(filter(None, (panel.cell(row, kind, v) for v in values))) or row
        estimates = [result.estimate for result in shown if result.estimate]
        margin = max((min(1, estimate.margin) for estimate in estimates), default=None)
        cells = [panel.name(row), origin(most_trained(row).first), *scores]
        cells.append(points(margin) + seed_mark(estimates))
        if seeded:
            cells.append(seeds(shown))
        return Row(cells if kind is None else [str(kind), *cells], records_of(shown))

    def curve(row: Curve, kind: Value) -> list[str]:
        return [text(row, kind, value) for value in values]

    title = table_title(f"Target {tested_on(panel.records[0])}", panel.setting, panel.records)
    captions, by = list(map(panel.caption, values)), f"{title}, by {sweep.across}"
    if not sweep.within or kinds == [None]:
        sections = defaultdict(list)
        for row in panel.rows:
            scores = [*curve(row, None), *(change(row, value) for value in compared)]
            sections[row[0].first.source].append(line(row, scores))
        changed = [f"Change with {panel.caption(value)}{ci}" for value in compared]
        yield Table(by, [*ROW_HEADER, *captions, *changed, *ending], list(sections.values()), scores=captions)
        return
    summary = []
    for row in panel.rows:
        means = [points(panel.mean(row, [kind], compared)) for kind in kinds]
        summary.append(line(row, [text(row, None, sweep.baseline), *means, drop(row, kinds)]))
    scores = ["Clean", *map(str, kinds)]
    header = [*ROW_HEADER, *scores, f"Mean drop{ci}", *ending]
    yield Table(f"{title}, mean over {sweep.across}", header, [summary], scores=scores)
    detail = [
        [line(row, [*curve(row, kind), drop(row, [kind])], kind) for row in panel.rows] for kind in kinds
    ]
    header = [sweep.within.capitalize(), *ROW_HEADER, *captions, f"Mean drop{ci}", *ending]
    yield Table(by, header, detail, text_columns=3, scores=captions)


def rank_and_name(row: RankedRow, ranking: Ranking) -> tuple[str, str]:
    name = tagged(row.results[0]) + collapse_mark(row.results)
    if ranking.beats_floor(row) is False:
        name += f" {BELOW_FLOOR}"
    if (rank := ranking.ranks.get(row)) is None:
        return "-", name
    return f"{OUTSIDE}{rank}" if row.is_outside else str(rank), name


def verdicts(row: RankedRow, ranking: Ranking, mark: str) -> Iterator[tuple[str, str]]:
    yield "Ties", ranking.letters.get(row, "-")
    if gap := ranking.over_floor.get(row):
        yield OVER_FLOOR + mark, gap_text(gap)
    elif ranking.over_floor:
        yield OVER_FLOOR + mark, "-"


def gap_text(gap: Estimate) -> str:
    return _change_text(Change(gap.score, gap), sign="+")


def _change_text(change: Change | None, sign: str = "") -> str:
    if change is None:
        return points(None)
    text = points(change.score, sign)
    if gap := change.estimate:
        text += f" ({gap_interval(*gap.bounds(-1))}){seed_mark([gap])}"
    if change.shared_seeds:
        text += f" on {counted(change.shared_seeds, 'seed')}"
    return text


def _origins(record: Record, beside: Iterable[Record]) -> Iterator[tuple[str, str]]:
    if any(other.licence for other in beside):
        yield "Trained on", ", ".join(filter(None, [record.outside_data, record.source])) or "-"
        yield "Licence", record.licence or "-"


def outside_apart(rows: Sequence[Row]) -> list[list[Row]]:
    sections = grouped(rows, lambda row: bool(row.records[0].outside_data))
    return [sections[outside] for outside in sorted(sections)]


def _count(parameters: int) -> str:
    return f"{parameters / 1e6:.{1 if parameters >= 1e7 else 2}f}M" if parameters else "0"


def _time(seconds: float) -> str:
    return f"{seconds:.0f}s" if seconds < 1000 else f"{seconds / 3600:.1f}h"
