"""Finding a slide's tiles. The thumbnail nominates them and finds fat, and each tile's pixels decide."""

import math
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bench.errors import BenchError
from bench.progress import progress
from bench.slides.job import Job, Tiling
from bench.slides.reader import TOLERANCE, Box, Slide, Thumbnail
from bench.slides.tissue import Fat, Glass, colours, fat, glass_colour, stain_threshold

JUDGED_AT = 16
"""A tile is judged at up to this many pixels a side, where single nuclei and gaps have blurred."""
THUMBNAIL_SIDES = 1024, 4096
MOST_INK = 0.02
MOST_ENLARGEMENT = 1.15
USUAL_MPP = 0.5
"""Only for the size of fat cells, on a slide that is cut at full resolution and states no scale."""
UNREADABLE, INK, LITTLE_TISSUE = "unreadable", "with ink", "mostly glass"


class Survey(NamedTuple):
    span: int
    """A tile's side in level-0 pixels."""
    bounds: Box
    thumbnail: Thumbnail
    glass: Glass
    threshold: float
    fat: Fat
    mask: NDArray[np.bool_]
    ink: NDArray[np.bool_]
    corners: NDArray[np.int64]


def survey(slide: Slide, job: Job, mpp: float | None, span: int, quiet: bool = False) -> Survey:
    bounds = slide.bounds
    longest = max(bounds.width, bounds.height)
    scale = max(min(span / JUDGED_AT, longest / THUMBNAIL_SIDES[0]), longest / THUMBNAIL_SIDES[1])
    with progress(f"Surveying {job.name}", bounds.width * bounds.height, quiet=quiet) as advance:
        thumbnail = slide.thumbnail(min(math.ceil(scale), bounds.width, bounds.height), advance)
    as_judged = Image.fromarray(thumbnail.pixels).reduce(max(1, span // JUDGED_AT // thumbnail.scale))
    glass = glass_colour(np.asarray(as_judged))
    threshold, found = stain_threshold(np.asarray(as_judged), glass), colours(thumbnail.pixels, glass)
    adipose = fat(thumbnail.pixels, found, glass, thumbnail.scale * (mpp or USUAL_MPP))
    mask = found.tissue(threshold) | adipose.cells
    corners = _nominated(mask | thumbnail.unreadable, thumbnail.scale, bounds, span, job)
    return Survey(span, bounds, thumbnail, glass, threshold, adipose, mask, found.ink, corners)


def read_tissue(slide: Slide, found: Survey, tiling: Tiling, x: int, y: int) -> Image.Image | str:
    """The tile, or the reason for leaving it out."""
    if (image := slide.read(Box(x, y, found.span, found.span), (tiling.size, tiling.size))) is None:
        return UNREADABLE
    side = min(JUDGED_AT, max(JUDGED_AT // 2, tiling.size // 8))
    judged = colours(np.asarray(image.resize((side, side), Image.Resampling.BOX)), found.glass)
    left, top, step = x - slide.bounds.x, y - slide.bounds.y, found.thumbnail.scale
    box = left / step, top / step, (left + found.span) / step, (top + found.span) / step
    if judged.ink.mean() > MOST_INK:
        return INK
    tissue = (judged.tissue(found.threshold) | found.fat.within(box, side)) & ~judged.ink
    return image if tissue.mean() >= tiling.min_tissue else LITTLE_TISSUE


def slide_scale(slide: Slide, tiling: Tiling) -> tuple[float | None, tuple[str, ...]]:
    given = tiling.slide_mpp
    if tiling.override_mpp:
        return given, ()
    if (stated := slide.mpp) is None:
        if given is None and tiling.mpp:
            found = f", but {slide.stated_mpp}" if slide.stated_mpp else ""
            raise BenchError(
                f"It states no plausible um/px{found}. Give its scanner's with --slide-mpp, such as 0.25."
            )
        return given, ()
    if given and max(given, stated) > TOLERANCE * min(given, stated):
        return stated, (
            f"Its own {stated:.3f} um/px was used; --override-mpp would use --slide-mpp instead.",
        )
    return stated, ()


def tile_span(mpp: float | None, tiling: Tiling) -> int:
    if tiling.mpp is None:
        return tiling.size
    assert mpp
    if mpp > MOST_ENLARGEMENT * tiling.mpp:
        raise BenchError(f"It was scanned at {mpp:.3f} um/px and cannot give {tiling.mpp:g}. Raise --mpp.")
    return round(tiling.size * tiling.mpp / mpp)


def _nominated(mask: NDArray[np.bool_], scale: int, bounds: Box, span: int, job: Job) -> NDArray[np.int64]:
    """(N, 2): x and y on a grid from the bounds' corner, row by row or, under a cap, in a seeded order."""
    columns, rows, tiling = bounds.width // span, bounds.height // span, job.tiling
    if not columns or not rows:
        return np.empty((0, 2), np.int64)
    box = (0, 0, min(columns * span / scale, mask.shape[1]), min(rows * span / scale, mask.shape[0]))
    fractions = Image.fromarray(mask).convert("L").resize((columns, rows), Image.Resampling.BOX, box)
    least = 255 * tiling.min_tissue / 4  # lenient, since the mask is coarse
    cells = np.flatnonzero(np.asarray(fractions) > least)
    if tiling.max_tiles or tiling.max_tumor or tiling.max_normal:
        cells = np.random.default_rng([tiling.seed, zlib.crc32(job.name.encode())]).permutation(cells)
    return np.column_stack([bounds.x + cells % columns * span, bounds.y + cells // columns * span])


def count_by_reason(left_out: Mapping[tuple[int, int], str]) -> dict[str, int]:
    """Glass is no loss, and only that at the tissue's edge is ever looked at."""
    return dict(sorted(Counter(reason for reason in left_out.values() if reason != LITTLE_TISSUE).items()))
