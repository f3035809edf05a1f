"""Figures, made without pyplot so that no display or global state is involved."""

from io import BytesIO
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

from bench.outputs import Outputs
from bench.tiles.drawn import MAKER, is_drawn

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHARACTERS_PER_INCH = 11
COLOURS = (  # Okabe and Ito's, which the colour-blind can tell apart, then Tol's
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#332288", "#882255", "#999933", "#117733", "#aa4499", "#44aa99"),
)


def plain(text: str) -> str:
    """Keeps a name from being read as a formula."""
    return text.replace("$", r"\$")


def new_figure(title: str, width: float, height: float, synthetic: bool = False) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure((width, height), dpi=120, layout="constrained")
    heading = fill(f"SYNTHETIC. {title}" if synthetic else title, int(CHARACTERS_PER_INCH * width))
    figure.suptitle(plain(heading), fontsize=11)
    return figure


def png(figure: "Figure") -> bytes:
    figure.savefig(file := BytesIO(), format="png", metadata={"Software": MAKER})
    return file.getvalue()


def save_png(picture: bytes, path: Path) -> Path:
    """A run's plot. If somebody's file has that name, it gets another, which is returned."""
    outputs = Outputs("run", recognises=is_drawn)
    outputs.write(place := outputs.place_for(path), picture)
    return place
