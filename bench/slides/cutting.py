"""Cutting one slide. The thumbnail's mask nominates tiles, and each tile's own pixels decide."""

import math
import shutil
import zlib
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image

from bench.errors import BenchError
from bench.progress import progress
from bench.slides.folder import SlideFile, SlideRecord, TileFolder
from bench.slides.job import NORMAL, TUMOR, Job, SlideResult, Tiling
from bench.slides.overview import draw_overview
from bench.slides.reader import TOLERANCE, Box, Slide
from bench.slides.regions import LeftOut, Regions, read_regions
from bench.slides.tissue import colours, stain_threshold
from bench.storage import replacing, write_text

JUDGED_AT = 16
"""A tile is judged at up to this many pixels a side, where single nuclei and gaps have blurred."""
THUMBNAIL_SIDES = 1024, 4096
MOST_INK = 0.02
MOST_ENLARGEMENT = 1.15
UNREADABLE, INK = "unreadable", "with ink"


def cut_slide(job: Job, folder: TileFolder, quiet: bool = False) -> SlideResult:
    """A slide that cannot be cut is a result too. Tiles that it gave before leave the manifest."""
    if not job.slide.is_file():
        kept = ("Its tiles from an earlier run stay in the manifest.",) if folder.record(job.name) else ()
        error = f"There is no file {job.slide}. Check the path."
        return SlideResult(slide=job.name, error=error, failed=True, notes=kept)
    folder.record_file(job.name).unlink(missing_ok=True)
    try:
        with closing(Slide(job.slide)) as slide:
            return _cut(slide, job, folder, quiet)
    except BenchError as problem:
        return SlideResult(slide=job.name, error=str(problem), failed=True)


def _cut(slide: Slide, job: Job, folder: TileFolder, quiet: bool) -> SlideResult:
    tiling, bounds = job.tiling, slide.bounds
    mpp, notes = _mpp(slide, tiling)
    span = _span(mpp, tiling)
    regions = _regions(job, bounds)
    if regions and regions.tumor.is_empty:
        notes += ("Its annotation file outlines no tumour.",)
    longest = max(bounds.width, bounds.height)
    scale = max(min(span / JUDGED_AT, longest / THUMBNAIL_SIDES[0]), longest / THUMBNAIL_SIDES[1])
    with progress(f"Surveying {job.name}", bounds.width * bounds.height, quiet=quiet) as advance:
        thumbnail = slide.thumbnail(min(math.ceil(scale), bounds.width, bounds.height), advance)
    as_judged = Image.fromarray(thumbnail.pixels).reduce(max(1, span // JUDGED_AT // thumbnail.scale))
    threshold = stain_threshold(np.asarray(as_judged))
    mask = colours(thumbnail.pixels).tissue(threshold)
    corners = _nominated(mask | thumbnail.unreadable, thumbnail.scale, bounds, span, job)

    shutil.rmtree(folder.tiles(job.name), ignore_errors=True)
    folder.tiles(job.name).mkdir(parents=True)
    cutter = Cutter(slide, job, folder, span, threshold, regions)
    with progress(f"Tiling {job.name}", len(corners), quiet=quiet) as advance:
        for x, y in corners:
            if len(cutter.tiles) == tiling.max_tiles:
                break
            cutter.visit(int(x), int(y))
            advance()
    with replacing(folder.overview(job.name)) as temporary:
        draw_overview(thumbnail, mask, bounds, regions, cutter.tiles, span).save(
            temporary, "JPEG", quality=90
        )

    if not cutter.tiles and cutter.skipped[UNREADABLE]:
        raise BenchError(
            f"It gave no tile, and {cutter.skipped[UNREADABLE]:,} are corrupt. Copy the file again."
        )
    result = SlideResult(
        slide=job.name,
        tiles=len(cutter.tiles),
        error=None if cutter.tiles else _why_empty(cutter, bounds),
        labels={label: count for label, count in sorted(cutter.labels.items()) if label},
        skipped=dict(sorted(cutter.skipped.items())),
        notes=notes,
    )
    record = SlideRecord(
        key=job.key,
        tiling=tiling,
        file=SlideFile.of(job.slide),
        slide_mpp=mpp,
        span=span,
        result=result,
        tiles=cutter.tiles,
        sums=cutter.sums.tolist(),
    )
    write_text(folder.record_file(job.name), record.model_dump_json())
    return result


@dataclass
class Cutter:
    slide: Slide
    job: Job
    folder: TileFolder
    span: int
    threshold: float
    regions: Regions | None
    tiles: list[tuple[int, int, str | None]] = field(default_factory=list)
    labels: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    sums: NDArray[np.int64] = field(default_factory=lambda: np.zeros((2, 3), np.int64))

    def visit(self, x: int, y: int) -> None:
        tiling = self.job.tiling
        label: str | LeftOut | None = self.job.elsewhere
        if self.regions:
            square = shapely.box(x, y, x + self.span, y + self.span)
            label = self.regions.label(square, tiling.min_tumor, self.job.elsewhere)
        if isinstance(label, LeftOut):
            self.skipped[label.value] += 1
            return
        if label and self.labels[label] == {TUMOR: tiling.max_tumor, NORMAL: tiling.max_normal}[label]:
            return
        if (image := self.slide.read(Box(x, y, self.span, self.span), (tiling.size, tiling.size))) is None:
            self.skipped[UNREADABLE] += 1
            return
        side = min(JUDGED_AT, max(JUDGED_AT // 2, tiling.size // 8))
        found = colours(np.asarray(image.resize((side, side), Image.Resampling.BOX)))
        if found.tissue(self.threshold).mean() < tiling.min_tissue:
            return
        if found.ink.mean() > MOST_INK:
            self.skipped[INK] += 1
            return
        image.save(self.folder.tile(self.job.name, x, y, label), compress_level=1)
        self.tiles.append((x, y, label))
        self.labels[label or ""] += 1
        self.sums += np.arange(256) ** np.array([[1], [2]]) @ np.reshape(image.histogram(), (3, 256)).T


def _mpp(slide: Slide, tiling: Tiling) -> tuple[float | None, tuple[str, ...]]:
    given = tiling.slide_mpp
    if tiling.override_mpp or (stated := slide.mpp) is None:
        return given, ()
    if given and max(given, stated) > TOLERANCE * min(given, stated):
        return stated, (
            f"Its own {stated:.3f} um/px was used; --override-mpp would use --slide-mpp instead.",
        )
    return stated, ()


def _span(mpp: float | None, tiling: Tiling) -> int:
    if tiling.mpp is None:
        return tiling.size
    if mpp is None:
        raise BenchError("It states no plausible um/px. Give its scanner's with --slide-mpp, such as 0.25.")
    if mpp > MOST_ENLARGEMENT * tiling.mpp:
        raise BenchError(f"It was scanned at {mpp:.3f} um/px and cannot give {tiling.mpp:g}. Raise --mpp.")
    return round(tiling.size * tiling.mpp / mpp)


def _regions(job: Job, bounds: Box) -> Regions | None:
    if job.annotation is None:
        return None
    regions = read_regions(job.annotation, job.tiling, (bounds.x, bounds.y))
    scanned = shapely.box(bounds.x, bounds.y, bounds.x + bounds.width, bounds.y + bounds.height)
    if regions.tumor.difference(scanned).area > regions.tumor.area / 2:
        raise BenchError(
            f"Most of the tumour in {job.annotation} lies outside the slide. "
            "Check that the file is this slide's, in level-0 pixels."
        )
    return regions


def _nominated(mask: NDArray[np.bool_], scale: int, bounds: Box, span: int, job: Job) -> NDArray[np.int64]:
    """(N, 2): x and y on a grid from the bounds' corner, row by row or, under a cap, in a seeded order."""
    columns, rows, tiling = bounds.width // span, bounds.height // span, job.tiling
    if not columns or not rows:
        return np.empty((0, 2), np.int64)
    box = (0, 0, min(columns * span / scale, mask.shape[1]), min(rows * span / scale, mask.shape[0]))
    shares = Image.fromarray(mask).convert("L").resize((columns, rows), Image.Resampling.BOX, box)
    cells = np.flatnonzero(
        np.asarray(shares) > 255 * tiling.min_tissue / 4
    )  # lenient, since the mask is coarse
    if tiling.max_tiles or tiling.max_tumor or tiling.max_normal:
        cells = np.random.default_rng([tiling.seed, zlib.crc32(job.name.encode())]).permutation(cells)
    return np.column_stack([bounds.x + cells % columns * span, bounds.y + cells // columns * span])


def _why_empty(cutter: Cutter, bounds: Box) -> str:
    if min(bounds.width, bounds.height) < cutter.span:
        return "No tiles: the slide is smaller than one. Lower --size or --mpp."
    if cutter.skipped:
        return f"No tiles: its tissue was left out ({', '.join(sorted(cutter.skipped))})."
    return "No tiles: it shows only glass or ink, or less H&E tissue in each tile than --min-tissue."
