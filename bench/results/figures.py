"""Figures, made without pyplot so that no display or global state is involved."""

from contextlib import suppress
from io import BytesIO
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

from PIL import Image

from bench.outputs import Outputs
from bench.tiles.drawn import MAKER, is_drawn

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHARACTERS_PER_INCH = 11


def plain(text: str) -> str:
    """Keeps a name from being read as a formula."""
    return text.replace("$", r"\$")


def new_figure(title: str, width: float, height: float, synthetic: bool = False) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure((width, height), dpi=120, layout="constrained")
    heading = fill("SYNTHETIC. " * synthetic + title, int(CHARACTERS_PER_INCH * width))
    figure.suptitle(plain(heading), fontsize=11)
    return figure


def png(figure: "Figure") -> bytes:
    figure.savefig(file := BytesIO(), format="png", metadata={"Software": MAKER})
    return file.getvalue()


def save_figure(figure: "Figure", path: Path) -> Path:
    """A run's plot. If somebody's file has that name, it gets another, which is returned."""
    outputs = Outputs("run", recognises=is_drawn)
    outputs.write(place := outputs.place_for(path), png(figure))
    return place


def tag_of(path: Path, key: str) -> str | None:
    with suppress(OSError), Image.open(path) as picture:
        return picture.info.get(key)
    return None
