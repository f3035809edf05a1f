"""Rankings as tables."""

from statistics import fmean

from bench.results.cells import (
    Row,
    Table,
    interval,
    interval_header,
    marks,
    percent,
    points,
    records_of,
    seeds,
    table_title,
    tagged,
)
from bench.results.entries import several_seeds
from bench.results.ranking import Contender, Ranking
from bench.results.record import RANKED_BY
from bench.results.standings import Cell, Overall


def cell_table(cell: Cell, ranking: Ranking, wide: bool) -> Table:
    records, seeded = records_of(ranking.entries), several_seeds(ranking.entries)

    def line(row: Contender) -> Row:
        [entry] = row.entries
        time = _time(fmean(record.cost.seconds for record in entry.records)) if entry.first.source else "-"
        cells = [
            *_rank_and_name(row, ranking),
            percent(entry.metric(RANKED_BY)),
            interval(row.score, row.margin),
            *[seeds([entry])] * seeded,
            *(percent(entry.metric(name)) for name in ("accuracy", "auc")),
            _count(entry.first.cost.parameters),
            *[_operations(entry.first.cost.flops)] * wide,
            time,
        ]
        return Row(cells, entry.records)

    subject = ", ".join([cell.route, *sorted({record.relation for record in records if record.relation})])
    scores = ["Balanced", interval_header(records), *["Seeds"] * seeded, "Accuracy", "AUC"]
    header = ["Rank", "Method", *scores, "Params", *["TFLOP"] * wide, "Time"]
    return Table(table_title(subject, cell.setting, records), header, [list(map(line, ranking.contenders))])


def overall_table(overall: Overall) -> Table:
    ranking, rows = overall.ranking, []
    ranked = {row.name: row for row in ranking.contenders}
    for name in (*ranked, *sorted(overall.rows.keys() - ranked.keys())):
        own = overall.rows[name]
        entries = list(dict.fromkeys(own.values()))
        start = ["-", tagged(entries[0]) + marks(entries, None, []), "-", "-"]
        if row := ranked.get(name):
            start = [*_rank_and_name(row, ranking), points(row.score), interval(row.score, row.margin)]
        matrix = [points(own[cell].score) if cell in own else "-" for cell in overall.cells]
        rows.append(Row([*start, *matrix, seeds(entries)], records_of(entries)))
    records = [record for row in rows for record in row.records]
    routes = [cell.route + " (not in the mean)" * (cell not in overall.counted) for cell in overall.cells]
    header = ["Rank", "Method", "Mean", interval_header(records), *routes, "Seeds"]
    return Table(table_title("Overall ranking and matrix", overall.setting, records), header, [rows])


def _rank_and_name(row: Contender, ranking: Ranking) -> tuple[str, str]:
    rank = ranking.ranks.get(row)
    shared = list(ranking.ranks.values()).count(rank or 0) > 1
    floors = [other.score for other in ranking.contenders if other.entries[0].first.floor]
    return f"{rank or '-'}{'=' * shared}", tagged(row.entries[0]) + marks(row.entries, row.score, floors)


def _count(parameters: int) -> str:
    return f"{parameters / 1e6:.{1 if parameters >= 1e7 else 2}f}M" if parameters else "0"


def _operations(flops: int | None) -> str:
    return f"{flops / 1e12:,.1f}" if flops else "-"


def _time(seconds: float) -> str:
    return f"{seconds:.0f}s" if seconds < 1000 else f"{seconds / 3600:.1f}h"
