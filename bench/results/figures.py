"""Figures, made without pyplot so that no display or global state is involved."""

from contextlib import suppress
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

from PIL import Image

from bench.storage import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHARACTERS_PER_INCH = 11
MAKER = "gcmae-bench"


def plain(text: str) -> str:
    """Keeps a name from being read as a formula."""
    return text.replace("$", r"\$")


def new_figure(title: str, width: float, height: float, synthetic: bool = False) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure((width, height), dpi=120, layout="constrained")
    heading = fill("SYNTHETIC. " * synthetic + title, int(CHARACTERS_PER_INCH * width))
    figure.suptitle(plain(heading), fontsize=11)
    return figure


def save_figure(figure: "Figure", path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png", metadata={"Software": MAKER})


def is_replaceable(path: Path) -> bool:
    """There is no such file, or it is a figure of ours."""
    return not path.exists() or tag_of(path, "Software") == MAKER


def tag_of(path: Path, key: str) -> str | None:
    with suppress(OSError), Image.open(path) as picture:
        return picture.info.get(key)
    return None
