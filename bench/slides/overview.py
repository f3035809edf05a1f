"""A picture of a slide with its tissue mask, its annotations and the tiles that were kept."""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from bench.slides.reader import Box, Thumbnail
from bench.slides.regions import Regions

LEGEND = {
    "outside the mask": "#b9c6d2",
    "tumour outline": "#ffd500",
    "excluded outline": "#000000",
    "tumor tile": "#d55e00",
    "normal tile": "#0060df",
    "unlabelled tile": "#009e73",
}
LINE, COLUMN = 24, 170


def draw_overview(
    thumbnail: Thumbnail,
    mask: NDArray[np.bool_],
    bounds: Box,
    regions: Regions | None,
    tiles: Sequence[tuple[int, int, str | None]],
    span: int,
) -> Image.Image:
    picture = Image.fromarray(thumbnail.pixels)
    picture.paste(LEGEND["outside the mask"], mask=Image.fromarray(np.where(mask, 0, 170).astype(np.uint8)))
    pen, side = ImageDraw.Draw(picture), span / thumbnail.scale

    def placed(points: object) -> list[float]:
        return list(((np.asarray(points) - bounds[:2]) / thumbnail.scale).ravel())

    for x, y, label in tiles:
        colour = LEGEND[f"{label or 'unlabelled'} tile"]
        inset = span / 10  # else a tile that was left out would look boxed by its neighbours
        corners = [(x + inset, y + inset), (x + span - inset, y + span - inset)]
        pen.rectangle(placed(corners), outline=colour, width=2 if side > 24 else 1)
    for region, name in [(regions.tumor, "tumour"), (regions.excluded, "excluded")] if regions else []:
        for ring in shapely.get_rings(shapely.get_parts(region)):
            pen.line(placed(ring.coords), fill=LEGEND[f"{name} outline"], width=3)
    return _with_legend(picture)


def _with_legend(picture: Image.Image) -> Image.Image:
    columns = max(3, picture.width // COLUMN)
    rows = -(-len(LEGEND) // columns)
    page = Image.new("RGB", (max(picture.width, columns * COLUMN), picture.height + rows * LINE + 6), "white")
    page.paste(picture)
    pen = ImageDraw.Draw(page)
    for place, (name, colour) in enumerate(LEGEND.items()):
        left, top = 6 + place % columns * COLUMN, picture.height + 6 + place // columns * LINE
        pen.rectangle((left, top, left + 16, top + 16), fill=colour)
        pen.text((left + 22, top), name, fill="black", font_size=15)
    return page
