"""What the pages show of each board."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bench.cache import digest
from bench.publishing.pictures import Picture, pictures_of
from bench.results.boards import Board, titled
from bench.results.files import file_stem
from bench.results.record import Record
from bench.results.scores import commands_of
from bench.results.tables import Page, Row, Table, lay_out

MARK = "Written by `bench leaderboard`."
LONG = 40
"""A table of more rows is folded, or broken across pages."""
EMPTY = "No results on real tiles yet. Synthetic scores stay off the leaderboard."
GUIDE = (
    "Scores are balanced accuracy in percent on test tiles, unless a title or column says otherwise. "
    "Rows are comparable only within a board, and those that cannot be told apart share a rank. The floors, "
    "which have no pretraining, stand in every table; the histogram has nothing to fine-tune. Run gives the "
    "numbers of the commands that made a row."
)


@dataclass(frozen=True)
class Chapter:
    name: str
    """For anchors and files."""
    board: Board
    page: Page
    pictures: Sequence[Picture]
    commands: Sequence[str]

    def runs(self, row: Row) -> list[int]:
        """The numbers of its commands."""
        own = commands_of(row.records)
        return [number for number, command in enumerate(self.commands, start=1) if command in own]


def chapters_of(records: Sequence[Record]) -> list[Chapter]:
    def stem(board: Board) -> str:
        return file_stem(board[0].suite, board[0].protocol, f"v{board[0].protocol_version}").lower()

    boards, chapters = titled(records), []
    stems = Counter(map(stem, boards.values()))
    for title, board in boards.items():
        first = board[0]
        name = f"{stem(board)}_{digest(title)[:6]}" if stems[stem(board)] > 1 else stem(board)
        kin = [r.protocol_version for r in records if (r.suite, r.protocol) == (first.suite, first.protocol)]
        superseded = f", superseded by v{max(kin)}" if max(kin) > first.protocol_version else ""
        page = replace(lay_out(title, board, wide=True), title=title + superseded)
        chapters.append(Chapter(name, board, page, pictures_of(name, title, board), commands_of(board)))
    return chapters


def about_the_data(records: Sequence[Record]) -> Iterator[str]:
    """What every record on a target says of it."""
    for target in sorted({record.target for record in records}):
        first, *others = sorted(
            (r for r in records if r.target == target), key=lambda record: record.identity
        )
        shared = set(first.notes).intersection(*(record.notes for record in others))
        yield from (note for note in first.notes if note in shared and note.startswith(f"{target}: "))


def is_long(table: Table) -> bool:
    return len(table.rows) > LONG
