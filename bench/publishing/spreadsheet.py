"""Every score of the leaderboard as CSV."""

import csv
import io
from collections.abc import Sequence

from bench.evaluation.metrics import METRICS
from bench.publishing.chapters import Chapter
from bench.results.record import RANKED_BY
from bench.results.scores import score_rows
from bench.tiles.tables import inert

OTHERS = [name for name in METRICS if name != RANKED_BY]
COLUMNS = f"""
    board suite protocol protocol_version table rank method variant source target setting
    {RANKED_BY} low high optimistic repeats repeat_std seeds seed_std {" ".join(OTHERS)}
    floor supervised outside_data collapsed sampled parameters flops seconds rate_factors commands
    name main_metric score
""".split()


def spreadsheet(chapters: Sequence[Chapter]) -> str:
    rows = [row | {"board": chapter.name} for chapter in chapters for row in score_rows(chapter.board)]
    extras = sorted({key for row in rows for key in row}.difference(COLUMNS))
    writer = csv.DictWriter(file := io.StringIO(), [*COLUMNS, *extras], lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _text(value) for key, value in row.items()} for row in rows)
    return file.getvalue()


def _text(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}"
    return inert(" ".join(value.splitlines())) if isinstance(value, str) else value
