"""What the pages show of each board: its tables, its plots and its commands."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from bench.cache import digest
from bench.grouping import grouped
from bench.publishing.pictures import Picture
from bench.results.boards import Board, titled
from bench.results.files import file_stem
from bench.results.plots import about_bars, about_curves, plot, ranking_plot
from bench.results.ranking import Rankings
from bench.results.record import Record
from bench.results.scores import commands_of
from bench.results.tables import Page, Row, Table, custom_layout, lay_out

MARK = "Written by `bench leaderboard`."
LONG = 40
"""A table of more rows is folded, or broken across pages."""
EMPTY = "No results on real tiles yet. Synthetic scores stay off the leaderboard."
GUIDE = (
    "The notes under the tables explain their marks. Run gives the numbers of the commands that made a row."
)


@dataclass(frozen=True)
class Chapter:
    name: str
    """For its files."""
    board: Board
    page: Page
    pictures: Sequence[Picture]
    commands: Sequence[str]
    is_superseded: bool
    """Its protocol has records of a later version."""

    @property
    def methods(self) -> list[str]:
        """Without the floors."""
        return sorted({record.method for record in self.board if not record.floor})

    def runs(self, row: Row) -> list[int]:
        """The numbers of its commands."""
        return [1 + self.commands.index(command) for command in commands_of(row.records)]


def chapters_of(records: Sequence[Record]) -> list[Chapter]:
    def stem(board: Board) -> str:
        return file_stem(board[0].suite, board[0].protocol, f"v{board[0].protocol_version}").lower()

    boards, chapters = titled(records), []
    stems = Counter(map(stem, boards.values()))
    for title, board in boards.items():
        first = board[0]
        name = f"{stem(board)}_{digest(title)[:6]}" if stems[stem(board)] > 1 else stem(board)
        kin = [r.protocol_version for r in records if (r.suite, r.protocol) == (first.suite, first.protocol)]
        page, is_superseded = lay_out(title, board, wide=True), max(kin) > first.protocol_version
        if is_superseded:
            page = replace(page, title=f"{title}, superseded by v{max(kin)}")
        chapters.append(Chapter(name, board, page, _pictures(name, board), commands_of(board), is_superseded))
    return chapters


def _pictures(name: str, board: Board) -> list[Picture]:
    """A board that ranks has a plot for each setting."""
    layout = custom_layout(board)
    if layout and layout.plot:
        return [Picture(name, "The tables of this page as a plot.", board, partial(plot, "", board))]
    if not board[0].is_ranked:
        return [Picture(name, about_curves(board), board, partial(plot, "", board))]
    pictures: list[Picture] = []
    by_setting = grouped(Rankings(board).cells.items(), lambda item: item[0].setting)
    for number, (setting, cells) in enumerate(by_setting.items()):
        rankings = [ranking for _, ranking in cells]
        stem = f"{name}_{file_stem(*map(str, rankings[0].results[0].first.setting.values())).lower()}"
        if any(picture.name == stem for picture in pictures):
            stem += f"_{number}"
        caption = f"Scores with {setting}. {about_bars(rankings)} Rows that share a letter tie."
        pictures.append(Picture(stem, caption, board, partial(ranking_plot, "", board, setting)))
    return pictures


def about_the_data(records: Sequence[Record]) -> list[str]:
    """What every record on a target says of it. A shared ending comes once."""
    notes: list[str] = []
    for _, alike in sorted(grouped(records, lambda record: record.target).items()):
        first, *others = sorted(alike, key=lambda record: record.identity)
        common = set(first.notes).intersection(*(record.notes for record in others))
        notes += [note for note in first.notes if note in common and note.startswith(f"{first.target}: ")]
    parts = [note.partition(". ") for note in dict.fromkeys(notes)]
    endings = Counter(ending for _, _, ending in parts if ending)
    lines = [f"{start}." if endings[ending] > 1 else start + stop + ending for start, stop, ending in parts]
    for shared in (ending for ending, count in endings.items() if count > 1):
        names = (start.partition(":")[0] for start, _, ending in parts if ending == shared)
        lines.append(f"Each of {', '.join(names)}: {shared}")
    return lines


def is_long(table: Table) -> bool:
    return len(table.rows) > LONG
