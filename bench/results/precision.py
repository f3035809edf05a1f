"""Tables of what 16 bits change."""

from collections import defaultdict
from collections.abc import Iterator

from bench.results.boards import Board
from bench.results.cells import ROW_HEADER, Row, Table, origin, percent, table_title
from bench.results.pooling import row_name
from bench.results.record import RANKED_BY, Record

SAMPLED = "§"
HEADER = (*ROW_HEADER, "Pass", "Verdict", "Balanced", "Change", "Agree", "Cosine", "Not finite")
COST_HEADER = (*ROW_HEADER, "Pass", "File MB", "Tiles", "Tiles/s", "Peak MB")


def pass_name(record: Record) -> str:
    return ", ".join(str(value) for key, value in record.setting.items() if key != "evaluation")


def by_target(board: Board) -> dict[str, list[list[Record]]]:
    """Each encoder's passes, from fp32 down."""
    found: dict[str, dict[object, list[Record]]] = defaultdict(lambda: defaultdict(list))
    ordered = sorted(board, key=pass_name, reverse=True)
    for record in sorted(
        ordered, key=lambda r: (r.target, r.source is None, r.source, r.floor, row_name(r, True))
    ):
        found[record.target][record.source, row_name(record, seeds=True)].append(record)
    return {target: list(rows.values()) for target, rows in found.items()}


def precision_tables(board: Board) -> Iterator[Table]:
    """A verdict belongs to one encoder, so seeds keep their own rows."""
    seeds = any(record.provenance.seed for record in board)

    def names(record: Record) -> list[str]:
        name = row_name(record, seeds)
        return [f"{name} COLLAPSED" if record.collapsed else name, origin(record), pass_name(record)]

    for target, encoders in by_target(board).items():
        records = [record for passes in encoders for record in passes]
        for what, header, cells, texts in [("scores", HEADER, _scores, 4), ("cost", COST_HEADER, _cost, 3)]:
            sections = [[Row(names(r) + cells(r), [r]) for r in passes] for passes in encoders]
            yield Table(table_title(f"Target {target}", what, records), header, sections, texts)


def _scores(record: Record) -> list[str]:
    found = record.rounding
    assert found
    return [
        "pass" if found.passed else f"FAIL: {', '.join(found.exceeded)}",
        _marked(percent(record.metrics.get(RANKED_BY)), found.sampled),
        "n/a" if found.score_change is None else f"{100 * found.score_change:+z.2f}",
        f"{100 * found.agreement:.2f}",
        "n/a" if found.cosine is None else f"{found.cosine:.6f}",
        f"{found.non_finite:,}",
    ]


def _cost(record: Record) -> list[str]:
    found = record.rounding
    assert found
    return [
        f"{found.file_bytes / 1e6:.3f}",
        _marked(f"{found.tiles:,}", found.sampled),
        f"{found.tiles_per_second:,.{1 if found.tiles_per_second < 100 else 0}f}",
        "-" if found.peak_bytes is None else f"{found.peak_bytes / 1e6:,.0f}",
    ]


def _marked(text: str, sampled: bool) -> str:
    return f"{SAMPLED} {text}" if sampled else text
