"""`bench.compare()`: the paired difference of two methods in each cell."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path

from bench.errors import BenchError, unknown
from bench.interfaces.settings import Settings
from bench.results.boards import Board, assignments, titled
from bench.results.entries import row_name
from bench.results.files import read_results
from bench.results.ranking import Ranking
from bench.results.record import Record, experiment_of, precision_of
from bench.results.standings import Standings
from bench.results.versions import labels_of
from bench.storage import Place

USUAL_FOLDERS = (Path("results"), Path("leaderboard", "records"))


class Comparison(Settings):
    """Of balanced accuracy, as fractions."""

    board: str
    setting: str
    source: str | None
    target: str | None
    """`None` for the mean over the cells."""
    a: str
    b: str
    score_a: float
    score_b: float
    difference: float
    """A less B."""
    low: float
    high: float
    """Its 95% interval over test sets, for these pretrainings."""
    optimistic: bool
    """The interval is over tiles, or a class lies in one group."""
    p: float
    """After Holm's correction for all pairs of the cell's table."""
    by_seeds: float
    """The largest gap that other seeds, of the pretraining and of the splits, could explain."""
    seeded: bool
    """Some pretrained row has several seeds. If none has, `by_seeds` allows for no other pretraining."""
    better: str | None
    """`None` if they cannot be told apart."""
    synthetic: bool
    mixed_code: tuple[str, ...]
    """Those of the two whose method has a row for each of several versions of its code."""


def compare(
    a: str,
    b: str,
    results: Place | Sequence[Place] | Sequence[Record] | None = None,
    *,
    suite: str | None = None,
    protocol: str | None = None,
) -> list[Comparison]:
    """`a` and `b` are methods, or rows as a table names them. The verdicts are the leaderboard's.

    A method that has rows of several versions is compared in each. `results` are records or their folders,
    of which an earlier one takes precedence. The default is `results/` and then `leaderboard/records/`.
    Sweeps are left out unless `protocol` names one.
    """
    records = _gathered(results)
    for what, wanted in {"suite": suite, "protocol": protocol}.items():
        if wanted:
            known = {getattr(record, what) for record in records}
            if not (records := [r for r in records if getattr(r, what).lower() == wanted.lower()]):
                raise unknown(f"{what} among the records:", wanted, known)
    boards = titled(records)
    ours, theirs = (_rows(name, [r for board in boards.values() for r in board]) for name in (a, b))
    pairs = [(x, y) for x, y in product(ours, theirs) if x < y or x not in theirs or y not in ours]
    if not pairs:
        raise BenchError(f"Both names stand for {ours[0]}. Give two methods.")
    found = [
        comparison
        for title, board in boards.items()
        if protocol or board[0].is_ranked
        for pair in pairs
        if set(pair) <= set(map(row_name, board))
        for comparison in _on_board(*pair, title, board)
    ]
    if not found:
        raise BenchError(
            f"{a} and {b} share no cell that has predictions. Run both with one suite, protocol, budget, "
            "source and target, and give that run's folder as --results."
        )
    return found


def _gathered(results: Place | Sequence[Place] | Sequence[Record] | None) -> list[Record]:
    if results is None:
        results = [folder for folder in USUAL_FOLDERS if folder.is_dir()] or USUAL_FOLDERS[:1]
    items = [results] if isinstance(results, str | os.PathLike) else results
    found = list({item.identity: item for item in reversed(items) if isinstance(item, Record)}.values())
    for folder in (item for item in items if not isinstance(item, Record)):
        done, versions = set(map(experiment_of, found)), defaultdict(set)
        for record in found:
            versions[_cell(record)].add(_version(record))
        for record in read_results(folder):
            known = versions.get(_cell(record))
            if known is None or (_version(record) in known and experiment_of(record) not in done):
                found.append(record)
    return found


def _cell(record: Record) -> tuple[object, ...]:
    return record.conditions, row_name(record), assignments(record.setting), *sorted(record.data.items())


def _version(record: Record) -> tuple[str, str | None]:
    return record.provenance.code, precision_of(record)


def _rows(name: str, records: Iterable[Record]) -> list[str]:
    """The row of that name, or its versions."""
    rows: dict[str, set[str]] = defaultdict(set)
    methods = {}
    for record in records:
        plain = f"{record.method} ({assignments(record.variant)})" if record.variant else record.method
        methods[plain] = record.method
        for key in (plain, row_name(record)):
            rows[key].add(row_name(record))
    if name in rows:
        return sorted(rows[name])
    fitting = sorted(row for row in rows if row.lower() == name.lower())
    fitting = fitting or sorted(row for row, method in methods.items() if method.lower() == name.lower())
    if not fitting:
        raise unknown("method among the records:", name, rows)
    if len(fitting) > 1:
        raise BenchError(f"{name} has several rows. Give one of them, in quotes: {'; '.join(fitting)}.")
    return sorted(rows[fitting[0]])


def _on_board(a: str, b: str, title: str, board: Board) -> Iterator[Comparison]:
    standings = Standings(board)
    places: list[tuple[str, str | None, str | None, Ranking]] = [
        *((*cell, ranking) for cell, ranking in standings.cells.items()),
        *((overall.setting, None, None, overall.ranking) for overall in standings.overall),
    ]
    for setting, source, target, ranking in places:
        rows = {row.name: row for row in ranking.contenders}
        ours, theirs = rows.get(a), rows.get(b)
        if not (ours and theirs and ours.estimate and theirs.estimate):
            continue
        found = ranking.differences[ours, theirs]
        yield Comparison(
            board=title,
            setting=setting,
            source=source,
            target=target,
            a=a,
            b=b,
            score_a=ours.estimate.score,
            score_b=theirs.estimate.score,
            difference=found.gap,
            low=found.gap - found.margin,
            high=found.gap + found.margin,
            optimistic=ours.estimate.optimistic,
            p=found.p,
            by_seeds=found.by_seeds,
            seeded=ranking.is_seeded,
            better=(a if found.gap > 0 else b) if found.is_real else None,
            synthetic=any(entry.first.synthetic for entry in (*ours.entries, *theirs.entries)),
            mixed_code=tuple(row.name for row in (ours, theirs) if "code" in labels_of(row.entries[0].first)),
        )
