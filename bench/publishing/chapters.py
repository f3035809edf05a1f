"""What the pages show of each board: its tables, its plots and its commands."""

import io
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from bench.cache import digest
from bench.results.boards import Board, assignments, titled
from bench.results.files import file_stem
from bench.results.plots import cost_plot, plot, ranking_plot
from bench.results.ranking import Rankings
from bench.results.record import Record, tested_on
from bench.results.scores import commands_of
from bench.results.tables import Page, Row, Table, custom_layout, lay_out
from bench.results.versions import grouped
from bench.tiles.drawn import MAKER

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STAMP = "Records"
MARK = "Written by `bench leaderboard`."
LONG = 40
"""A table of more rows is folded, or broken across pages."""
EMPTY = "No results on real tiles yet. Synthetic scores stay off the leaderboard."
GUIDE = (
    "Scores are balanced accuracy in percent on test tiles, unless a title or column says otherwise. "
    "Rows are comparable only within a board, and those that cannot be told apart share a letter. The "
    "floors, which have no pretraining, stand in every table; the histogram has nothing to fine-tune. Run "
    "gives the numbers of the commands that made a row."
)


@dataclass(frozen=True)
class Picture:
    """A plot, as a small file that tells what it was drawn from."""

    path: str
    """Within the leaderboard's folder."""
    caption: str
    title: str
    board: Board
    figure: Callable[[str, Board], "Figure"]

    @property
    def stamp(self) -> str:
        """Fonts differ between machines, so a plot is judged fresh by this and not by its bytes."""
        return digest([self.title, [record.to_json() for record in self.board]])

    def draw(self) -> bytes:
        from matplotlib import style

        drawn, packed, facts = io.BytesIO(), io.BytesIO(), PngInfo()
        with style.context("default"):
            self.figure(self.title, self.board).savefig(drawn, format="png")
        facts.add_text("Software", MAKER)
        facts.add_text(STAMP, self.stamp)
        few_colours = Image.open(drawn).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
        few_colours.save(packed, "png", pnginfo=facts)
        return packed.getvalue()


def pictures_of(name: str, title: str, board: Board) -> list[Picture]:
    """A board that ranks has a plot for each setting, and one of the first setting's cost."""
    if not board[0].is_ranked or ((layout := custom_layout(board)) and layout.plot):
        return [Picture(f"plots/{name}.png", "Plot of the tables below", title, board, plot)]
    pictures: list[Picture] = []
    for number, setting in enumerate(dict.fromkeys(cell.setting for cell in Rankings(board).cells)):
        part = [record for record in board if assignments(record.setting) == setting]
        stem = f"plots/{name}_{file_stem(*map(str, part[0].setting.values())).lower()}"
        if any(picture.path == f"{stem}.png" for picture in pictures):
            stem += f"_{number}"
        scores, cost = partial(ranking_plot, setting=setting), partial(cost_plot, setting=setting)
        pictures.append(Picture(f"{stem}.png", f"Scores with intervals ({setting})", title, board, scores))
        if not number and any(record.cost.flops for record in part):
            pictures.append(Picture(f"{stem}_cost.png", "Score against cost", title, board, cost))
    return pictures


def stamp_of(path: Path) -> str | None:
    with suppress(OSError), Image.open(path) as picture:
        return picture.info.get(STAMP)
    return None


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
        superseded = f", superseded by v{max(kin)}" if max(kin) > first.protocol_version else ""
        page = replace(lay_out(title, board, wide=True), title=title + superseded)
        chapters.append(Chapter(name, board, page, pictures_of(name, title, board), commands_of(board)))
    return chapters


def about_the_data(records: Sequence[Record]) -> list[str]:
    """What every record on a target, under one design, says of it."""
    notes: list[str] = []
    for _, alike in sorted(grouped(records, tested_on).items()):
        first, *others = sorted(alike, key=lambda record: record.identity)
        shared = set(first.notes).intersection(*(record.notes for record in others))
        notes += [note for note in first.notes if note in shared and note.startswith(f"{first.target}: ")]
    return list(dict.fromkeys(notes))


def is_long(table: Table) -> bool:
    return len(table.rows) > LONG
