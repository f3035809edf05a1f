"""A board's rows as numbers, for JSON and CSV."""

import shlex
from collections.abc import Iterable, Iterator
from statistics import fmean

from bench.evaluation.metrics import METRICS
from bench.results.boards import Board, assignments
from bench.results.pooling import Pooled, pool_seeds, records_of, row_label, row_name
from bench.results.ranking import RankedRow, Ranking, Rankings
from bench.results.record import Record


def score_rows(board: Board) -> Iterator[dict[str, object]]:
    """A row of a ranking has a line for each table that it stands in."""
    if not board[0].is_ranked:
        yield from (_row(RankedRow((result,))) | _cell(result) for result in pool_seeds(board))
        return
    rankings = Rankings(board)
    for overall in rankings.overall:
        for row in overall.ranking.rows:
            yield _row(row) | _standing(row, overall.ranking) | {"table": overall.titled("overall")}
    for cell, ranking in rankings.cells.items():
        table = " to ".join(filter(None, [cell.source, cell.target]))
        for row in ranking.rows:
            yield _row(row) | _cell(row.results[0]) | _standing(row, ranking) | {"table": table}


def _row(row: RankedRow) -> dict[str, object]:
    records, estimate = records_of(row.results), row.estimate
    first, (low, high) = records[0], estimate.bounds() if estimate else (None, None)
    plain = {
        "suite",
        "protocol",
        "protocol_version",
        "method",
        "floor",
        "supervised",
        "outside_data",
        "licence",
    }
    return first.model_dump(include=plain) | {
        **dict.fromkeys(["table", "rank", "source", "target", "design"]),
        "variant": row_label(first),
        "setting": assignments(first.setting),
        "name": row_name(first),
        "main_metric": first.main_metric,
        "score": row.score,
        first.main_metric: row.score,
        "low": low,
        "high": high,
        "optimistic": bool(estimate and estimate.optimistic),
        "seeded": bool(estimate and estimate.seeded),
        "seed_std": row.seed_std,
        "collapsed": any(record.collapsed for record in records),
        "parameters": first.cost.parameters,
        "commands": "; ".join(commands_of(records)),
    }


def _standing(row: RankedRow, ranking: Ranking) -> dict[str, object]:
    gap = ranking.over_floor.get(row)
    low, high = gap.bounds(-1) if gap else (None, None)
    return {
        "rank": ranking.ranks.get(row),
        "ties": ranking.letters.get(row),
        "best_floor": floor.name if (floor := ranking.floor_of(row)) else None,
        "over_floor": gap.score if gap else None,
        "over_floor_low": low,
        "over_floor_high": high,
        "over_floor_p": gap.p if gap else None,
        "beats_floor": ranking.beats_floor(row),
    }


def _cell(result: Pooled) -> dict[str, object]:
    first, metric = result.first, result.main
    searches = [record.provenance.search for record in result.records]
    names = dict.fromkeys([*METRICS, *first.metrics])
    return {name if name in METRICS else f"metric_{name}": result.metric(name).mean for name in names} | {
        "source": first.source,
        "target": first.target,
        "design": first.design,
        "repeats": len(metric.values),
        "repeat_std": metric.std,
        "seeds": len(result.records),
        "rate_factors": "; ".join(f"{search.chosen:g}" for search in searches if search),
        "sampled": bool(first.rounding and first.rounding.sampled),
        "flops": first.cost.flops,
        "seconds": round(fmean(record.cost.seconds for record in result.records)),
    }


def commands_of(records: Iterable[Record]) -> list[str]:
    """A record's own command omits its machine's default precision, and a reader's may be another."""
    commands = set()
    for made in (record.provenance for record in records if record.provenance.command):
        flag = "" if " --precision " in made.command else f" --precision {shlex.quote(made.precision)}"
        commands.add(made.command + flag)
    return sorted(commands)
