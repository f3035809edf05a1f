"""The leaderboard's plots, as files that tell which records they were drawn from."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from bench.cache import digest
from bench.results.boards import Board
from bench.tiles.drawn import MAKER

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf")
STAMP = "Records"
STAMPED = re.compile(STAMP.encode() + rb"[\0 ]([0-9a-f]{32})")
STYLE = {
    "svg.hashsalt": MAKER,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
}
"""Text stays text, in the kind of font that journals accept. An SVG lists the fonts at every label."""
WIDE = 12
"""Inches. A page shrinks a wider plot to fit, so its PNG needs fewer pixels to the inch."""


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    """It stands beside the plot, which has none of its own."""
    board: Board
    figure: Callable[[], "Figure"]

    @property
    def paths(self) -> dict[str, str]:
        """By format, within the leaderboard's folder."""
        return {suffix: f"plots/{self.name}.{suffix}" for suffix in FORMATS}

    @cached_property
    def stamp(self) -> str:
        """Fonts differ between machines, so a plot is judged fresh by this and not by its bytes."""
        return digest([self.caption, [record.to_json() for record in self.board]])

    def draw(self) -> dict[str, bytes]:
        """By path."""
        from matplotlib import style

        stamp, files = f"{STAMP} {self.stamp}", {suffix: io.BytesIO() for suffix in FORMATS}
        with style.context(["default", STYLE]):
            figure = self.figure()
            figure.suptitle("")
            dpi = 100 if figure.get_figwidth() > WIDE else 144
            figure.savefig(drawn := io.BytesIO(), format="png", dpi=dpi)
            figure.set_layout_engine("none")
            figure.savefig(files["svg"], format="svg", metadata={"Description": stamp, "Date": None})
            figure.savefig(files["pdf"], format="pdf", metadata={"Subject": stamp, "CreationDate": None})
        facts = PngInfo()
        facts.add_text("Software", MAKER)
        facts.add_text(STAMP, self.stamp)
        few_colours = Image.open(drawn).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
        few_colours.save(files["png"], "png", pnginfo=facts)
        return {self.paths[suffix]: file.getvalue() for suffix, file in files.items()}

    def kept_in(self, out: Path) -> dict[str, bytes]:
        """As `draw`, from the files that are there. One that is stale counts as empty."""
        files = {path: out / path for path in self.paths.values()}
        return {
            path: file.read_bytes() if stamp_of(file) == self.stamp else b"" for path, file in files.items()
        }


def stamp_of(path: Path) -> str | None:
    with suppress(OSError):
        if path.suffix[1:] in FORMATS and (found := STAMPED.search(path.read_bytes())):
            return found[1].decode()
    return None
