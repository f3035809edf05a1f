"""The leaderboard's plots, as small files that tell what they were drawn from."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from bench.cache import digest
from bench.results.boards import Board, assignments
from bench.results.files import file_stem
from bench.results.plots import cost_plot, plot
from bench.results.ranking import Rankings
from bench.results.tables import custom_layout
from bench.tiles.drawn import MAKER

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STAMP = "Records"


@dataclass(frozen=True)
class Picture:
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
        pictures.append(Picture(f"{stem}.png", f"Scores with intervals ({setting})", title, part, plot))
        if not number and any(record.cost.flops for record in part):
            pictures.append(Picture(f"{stem}_cost.png", "Score against cost", title, part, cost_plot))
    return pictures


def stamp_of(path: Path) -> str | None:
    with suppress(OSError), Image.open(path) as picture:
        return picture.info.get(STAMP)
    return None
