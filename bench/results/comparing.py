"""`bench.compare()`: the paired difference of two methods in each cell."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path

from bench.errors import BenchError, unknown
from bench.interfaces.settings import Settings
from bench.results.boards import Board, assignments, titled
from bench.results.files import read_results
from bench.results.legend import BELOW_FLOOR, OUTSIDE
from bench.results.pooling import row_name, short_name, with_labels
from bench.results.ranking import Ranking, Rankings, difference
from bench.results.record import RANKED_BY, Record, cell_of, differences, experiment_of, fingerprints_of
from bench.results.versions import CODE_DIGITS, labels_of, row_of
from bench.storage import Place

USUAL_FOLDERS = (Path("results"), Path("leaderboard", "records"))
MARKS = re.compile(rf"(\((floor|labels|notswept)\)|collapsed|{BELOW_FLOOR}|{OUTSIDE})+$", re.IGNORECASE)
"""What a table adds to a row's name, without its spaces."""


class Comparison(Settings):
    """Scores are fractions."""

    board: str
    setting: str
    source: str | None
    target: str | None
    """`None` for a mean over cells. That has a `source` only if the board's mean leaves that one out."""
    design: str | None
    """How the cell's test tiles were chosen, where its records say."""
    a: str
    b: str
    metric: str = RANKED_BY
    """The main metric of the cell, which the scores are of."""
    score_a: float
    score_b: float
    difference: float
    """A less B."""
    low: float
    high: float
    """Its 95% interval over test groups and seeds."""
    optimistic: bool
    """The interval is over tiles, or a class lies in one group."""
    p: float
    """Below 0.05 exactly if the interval lies on one side of zero."""
    seeded: bool
    """False if a row that a seed could change has only one, so that the interval leaves its seeds out."""
    better: str | None
    """`None` if the interval holds zero."""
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
    labelled = [record for board in boards.values() for record in board]
    records_a, records_b = _where_they_meet(_matching(a, labelled), _matching(b, labelled), boards.values())
    _require_one_row(a, records_a)
    _require_one_row(b, records_b)
    ours, theirs = sorted(set(map(row_name, records_a))), sorted(set(map(row_name, records_b)))
    pairs = [(x, y) for x, y in product(ours, theirs) if x < y or x not in theirs or y not in ours]
    if not pairs:
        raise BenchError(f"Both names stand for {ours[0]}. Give two methods.")
    found: list[Comparison] = []
    for title, board in boards.items():
        # One name can stand for other code on another board, so only the named records count.
        here = set(map(id, board))
        rows_a, rows_b = ({row_name(r) for r in side if id(r) in here} for side in (records_a, records_b))
        for x, y in pairs:
            if (protocol or board[0].is_ranked) and x in rows_a and y in rows_b:
                found += _on_board(x, y, title, board)
    if not found:
        raise BenchError(
            f"{a} and {b} share no cell that can be compared. {_why(records_a, records_b, protocol)}"
        )
    return found


def _gathered(results: Place | Sequence[Place] | Sequence[Record] | None) -> list[Record]:
    if results is None:
        results = [folder for folder in USUAL_FOLDERS if folder.is_dir()] or USUAL_FOLDERS[:1]
    items = [results] if isinstance(results, str | os.PathLike) else results
    found = list({item.identity: item for item in reversed(items) if isinstance(item, Record)}.values())
    for folder in (item for item in items if not isinstance(item, Record)):
        cells, rows, done = (set(map(key, found)) for key in (cell_of, row_of, experiment_of))
        for record in read_results(folder):
            if cell_of(record) not in cells or (row_of(record) in rows and experiment_of(record) not in done):
                found.append(record)
    return found


def _where_they_meet(
    ours: list[Record], theirs: list[Record], boards: Iterable[Board]
) -> tuple[list[Record], list[Record]]:
    """Those on a board that has both, so that a namesake elsewhere is no rival. If there is none, all."""
    shared: set[int] = set()
    for board in boards:
        here = set(map(id, board))
        if here.intersection(map(id, ours)) and here.intersection(map(id, theirs)):
            shared |= here
    if not shared:
        return ours, theirs
    return [one for one in ours if id(one) in shared], [one for one in theirs if id(one) in shared]


def named(name: str, records: Sequence[Record]) -> list[Record]:
    """Those of the one row with that name, or of its versions."""
    found = _matching(name, records)
    _require_one_row(name, found)
    return found


def _require_one_row(name: str, records: Sequence[Record]) -> None:
    if len(rows := sorted(set(map(_plain, records)))) > 1:
        raise BenchError(f"{name} has several rows. Give one of them, in quotes: {'; '.join(rows)}.")


def _plain(record: Record) -> str:
    return with_labels(record.method, assignments(record.variant))


def _matching(name: str, records: Sequence[Record]) -> list[Record]:
    """A terminal may have folded the name."""

    def bare(text: str) -> str:
        return MARKS.sub("", re.sub(r"[\s\\]", "", text))

    def with_code(record: Record) -> str:
        """As a table names it that has other versions of its code."""
        labels = assignments(labels_of(record) | {"code": record.provenance.code[:CODE_DIGITS]})
        return with_labels(record.method, assignments(record.variant), labels)

    wanted, variants = bare(name), defaultdict(list)
    for record in {_plain(record): record for record in records}.values():
        variants[record.method].append(record.variant)
    names = [(r, {bare(naming(r)) for naming in (_plain, row_name, with_code)}) for r in records]
    found = (
        [record for record, known in names if wanted in known]
        or [record for record, known in names if wanted.lower() in map(str.lower, known)]
        or [r for r in records if bare(short_name(r, variants[r.method])).lower() == wanted.lower()]
        or [record for record in records if record.method.lower() == wanted.lower()]
    )
    if not found:
        raise unknown("method among the records:", name, {*map(_plain, records), *map(row_name, records)})
    return found


def _why(ours: Sequence[Record], theirs: Sequence[Record], protocol: str | None) -> str:
    """What keeps apart the two records that are most alike."""

    def apart(a: Record, b: Record) -> dict[str, tuple[object, object]]:
        cell = {"target": (a.target, b.target)}
        found: dict[str, tuple[object, object]] = differences(a, b) | cell
        if a.source and b.source:
            found["source"] = a.source, b.source
        if a.target == b.target:
            found["the test design"] = a.design or "not recorded", b.design or "not recorded"
        data_a, data_b = fingerprints_of(a), fingerprints_of(b)
        for name in sorted(data_a.keys() & data_b.keys()):
            found[f"the fingerprint of {name}"] = data_a[name][:8], data_b[name][:8]
        found |= {key: (a.setting.get(key), b.setting.get(key)) for key in a.setting | b.setting}
        return {key: pair for key, pair in found.items() if pair[0] != pair[1]}

    cells_a, cells_b = ({(cell_of(r), row_name(r)): r for r in side}.values() for side in (ours, theirs))
    pairs = ((apart(a, b), a) for a, b in product(cells_a, cells_b) if row_name(a) != row_name(b))
    keys, a = min(pairs, key=lambda pair: (len(pair[0]), not pair[1].is_ranked))
    if keys:
        told = [f"{key} is {x} for the first and {y} for the second" for key, (x, y) in keys.items()]
        if len(told) > 4:
            told[3:] = [f"and {len(told) - 3} more keys differ"]
        return (
            f"In their closest records, {'; '.join(told)}. Run both alike, and give that folder as --results."
        )
    if not (protocol or a.is_ranked):
        return f"They meet only under {a.protocol}, which does not rank. Add --protocol {a.protocol}."
    return "Their records lack the predictions. Give the run's own folder as --results."


def _on_board(a: str, b: str, title: str, board: Board) -> Iterator[Comparison]:
    rankings = Rankings(board)
    places: list[tuple[str, str | None, str | None, str | None, Ranking]] = [
        *((*cell, ranking) for cell, ranking in rankings.cells.items()),
        *((one.setting, one.source, None, None, one.ranking) for one in rankings.overall_ending_on_own),
    ]
    for setting, source, target, design, ranking in places:
        rows = {row.name: row for row in ranking.rows}
        ours, theirs = rows.get(a), rows.get(b)
        if not (ours and theirs and ours.effects and theirs.effects and (gap := difference(ours, theirs))):
            continue
        low, high = gap.bounds(-1)
        yield Comparison(
            board=title,
            setting=setting,
            source=source,
            target=target,
            design=design,
            a=a,
            b=b,
            metric=ours.results[0].first.main_metric,
            score_a=ours.effects.score,
            score_b=theirs.effects.score,
            difference=gap.score,
            low=low,
            high=high,
            optimistic=gap.optimistic,
            p=gap.p,
            seeded=gap.seeded,
            better={1: a, -1: b, 0: None}[gap.sign],
            synthetic=any(result.first.synthetic for result in (*ours.results, *theirs.results)),
            mixed_code=tuple(row.name for row in (ours, theirs) if "code" in labels_of(row.results[0].first)),
        )
