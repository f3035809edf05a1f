"""Every score of the leaderboard as CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from statistics import fmean

from bench.evaluation.metrics import METRICS
from bench.publishing.chapters import Chapter, commands_of
from bench.results.boards import assignments
from bench.results.cells import bounds, is_optimistic, records_of
from bench.results.entries import Entry, entries, row_label
from bench.results.ranking import Contender
from bench.results.record import RANKED_BY
from bench.results.standings import Standings
from bench.tiles.tables import inert

OTHERS = [name for name in METRICS if name != RANKED_BY]
COLUMNS = f"""
    board suite protocol protocol_version table rank method variant source target setting
    {RANKED_BY} low high optimistic repeats repeat_std seeds seed_std {" ".join(OTHERS)}
    floor supervised outside_data collapsed sampled parameters flops seconds rate_factors commands
""".split()


def spreadsheet(chapters: Sequence[Chapter]) -> str:
    file = io.StringIO()
    writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for chapter in chapters:
        for line in _lines(chapter):
            writer.writerow({key: _text(value) for key, value in line.items()} | {"board": chapter.name})
    return file.getvalue()


def _lines(chapter: Chapter) -> Iterator[dict[str, object]]:
    """A row of a ranking has a line for each table that it stands in."""
    if not chapter.board[0].is_ranked:
        yield from (_row(Contender((entry,))) | _cell(entry) for entry in entries(chapter.board))
        return
    standings = Standings(chapter.board)
    for overall in standings.overall:
        for row in overall.ranking.contenders:
            yield _row(row) | {"table": "overall", "rank": overall.ranking.ranks.get(row)}
    for cell, ranking in standings.cells.items():
        table = " to ".join(filter(None, [cell.source, cell.target]))
        for row in ranking.contenders:
            yield _row(row) | _cell(row.entries[0]) | {"table": table, "rank": ranking.ranks.get(row)}


def _row(row: Contender) -> dict[str, object]:
    records, (low, high) = records_of(row.entries), bounds(row.score, row.margin) or (None, None)
    first = records[0]
    plain = {"suite", "protocol", "protocol_version", "method", "floor", "supervised", "outside_data"}
    return first.model_dump(include=plain) | {
        "variant": row_label(first),
        "setting": assignments(first.setting),
        RANKED_BY: row.score,
        "low": low,
        "high": high,
        "optimistic": is_optimistic(records),
        "collapsed": any(record.collapsed for record in records),
        "parameters": first.cost.parameters,
        "commands": "; ".join(commands_of(records)),
    }


def _cell(entry: Entry) -> dict[str, object]:
    first, metric = entry.first, entry.metric(RANKED_BY)
    searches = [record.provenance.search for record in entry.records]
    return {name: entry.metric(name).mean for name in OTHERS} | {
        "source": first.source,
        "target": first.target,
        "repeats": len(metric.values),
        "repeat_std": metric.std,
        "seeds": len(entry.records),
        "seed_std": entry.spread,
        "rate_factors": "; ".join(f"{search.chosen:g}" for search in searches if search),
        "sampled": bool(first.rounding and first.rounding.sampled),
        "flops": first.cost.flops,
        "seconds": round(fmean(record.cost.seconds for record in entry.records)),
    }


def _text(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}"
    return inert(" ".join(value.splitlines())) if isinstance(value, str) else value
