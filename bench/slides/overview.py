"""A slide's thumbnail with what was kept, and what was left out and why."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import shapely
from PIL import Image, ImageDraw
from scipy import ndimage

from bench.slides.regions import Regions
from bench.slides.survey import INK, LITTLE_TISSUE, UNREADABLE, Survey

GLASS_AREA, INK_AREA, REASON = "#b9c6d2", "#00e5ff", "#444444"
REASONS = {LITTLE_TISSUE: "#7f8c99", INK: "#008b9b", UNREADABLE: "#e0001b"}
"""A tile that is left out for its label has the colour `REASON`."""
KEPT = {"tumor": "#d55e00", "normal": "#0060df", "unlabelled": "#009e73"}
OUTLINES = {"tumour outline": "#ffd500", "excluded outline": "#000000"}
LINE, COLUMN = 24, 250
Place = tuple[int, int]


def left_out_picture(found: Survey, left_out: Mapping[Place, str]) -> tuple[Image.Image, dict[str, str]]:
    """Glass and ink are painted over, and other tiles crossed out. It comes with its legend's colours."""
    picture, legend = Image.fromarray(found.thumbnail.pixels), {}
    ink = ndimage.binary_opening(found.ink)  # single nuclei may be as dark
    for name, colour, area in [("glass", GLASS_AREA, ~found.mask & ~found.ink), ("ink", INK_AREA, ink)]:
        if area.any():
            picture.paste(colour, mask=Image.fromarray(np.where(area, 170, 0).astype(np.uint8)))
            legend[name] = colour
    pen, counts = ImageDraw.Draw(picture), Counter(left_out.values())
    for place, reason in left_out.items():
        left, top, right, bottom = _inset(found, place)
        for line in [(left, top, right, bottom), (left, bottom, right, top)]:
            pen.line(line, fill=REASONS.get(reason, REASON), width=_thickness(found))
    for reason in sorted(counts):
        legend[f"{counts[reason]:,} {reason}, crossed"] = REASONS.get(reason, REASON)
    return picture, legend


def overview(
    found: Survey,
    kept: Sequence[tuple[int, int, str | None]],
    left_out: Mapping[Place, str],
    regions: Regions | None,
) -> Image.Image:
    picture, legend = left_out_picture(found, left_out)
    pen = ImageDraw.Draw(picture)
    for x, y, label in kept:
        pen.rectangle(_inset(found, (x, y)), outline=KEPT[label or "unlabelled"], width=_thickness(found))
    for label, count in Counter(label or "unlabelled" for _, _, label in kept).items():
        legend[f"{count:,} {label} tiles, kept"] = KEPT[label]
    if regions:
        for region, (name, colour) in zip((regions.tumor, regions.excluded), OUTLINES.items(), strict=True):
            for ring in shapely.get_rings(shapely.get_parts(region)):
                pen.line(_placed(found, ring.coords), fill=colour, width=3)
                legend[name] = colour
    return _with_legend(picture, legend)


def _placed(found: Survey, points: object) -> list[float]:
    return list(((np.asarray(points) - found.bounds[:2]) / found.thumbnail.scale).ravel())


def _inset(found: Survey, place: Place) -> list[float]:
    """Else a tile that was left out would look boxed by its neighbours."""
    return _placed(found, np.add(place, [[0.1 * found.span], [0.9 * found.span]]))


def _thickness(found: Survey) -> int:
    return 2 if found.span / found.thumbnail.scale > 24 else 1


def _with_legend(picture: Image.Image, legend: Mapping[str, str]) -> Image.Image:
    columns = max(2, picture.width // COLUMN)
    rows = -(-len(legend) // columns)
    page = Image.new("RGB", (max(picture.width, columns * COLUMN), picture.height + rows * LINE + 6), "white")
    page.paste(picture)
    pen = ImageDraw.Draw(page)
    for place, (name, colour) in enumerate(legend.items()):
        left, top = 6 + place % columns * COLUMN, picture.height + 6 + place // columns * LINE
        pen.rectangle((left, top, left + 16, top + 16), fill=colour)
        pen.text((left + 22, top), name, fill="black", font_size=15)
    return page
