"""Cutting one slide into labelled files."""

import shutil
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
from bench.slides.job import NORMAL, TUMOR, Job, SlideResult
from bench.slides.overview import draw_overview
from bench.slides.reader import Box, Slide
from bench.slides.regions import LeftOut, Regions, read_regions
from bench.slides.survey import UNREADABLE, Survey, read_tissue, slide_scale, survey, tile_span
from bench.storage import replacing, write_text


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
    mpp, notes = slide_scale(slide, tiling)
    span = tile_span(mpp, tiling)
    regions = _regions(job, bounds)
    if regions and regions.tumor.is_empty:
        notes += ("Its annotation file outlines no tumour.",)
    found = survey(slide, job, span, quiet)

    shutil.rmtree(folder.tiles(job.name), ignore_errors=True)
    folder.tiles(job.name).mkdir(parents=True)
    cutter = Cutter(slide, job, folder, found, regions)
    with progress(f"Tiling {job.name}", len(found.corners), quiet=quiet) as advance:
        for x, y in found.corners:
            if len(cutter.tiles) == tiling.max_tiles:
                break
            cutter.visit(int(x), int(y))
            advance()
    with replacing(folder.overview(job.name)) as temporary:
        draw_overview(found.thumbnail, found.mask, bounds, regions, cutter.tiles, span).save(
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
    survey: Survey
    regions: Regions | None
    tiles: list[tuple[int, int, str | None]] = field(default_factory=list)
    labels: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    sums: NDArray[np.int64] = field(default_factory=lambda: np.zeros((2, 3), np.int64))

    def visit(self, x: int, y: int) -> None:
        tiling = self.job.tiling
        label: str | LeftOut | None = self.job.elsewhere
        if self.regions:
            square = shapely.box(x, y, x + self.survey.span, y + self.survey.span)
            label = self.regions.label(square, tiling.min_tumor, self.job.elsewhere)
        if isinstance(label, LeftOut):
            self.skipped[label.value] += 1
            return
        if label and self.labels[label] == {TUMOR: tiling.max_tumor, NORMAL: tiling.max_normal}[label]:
            return
        image = read_tissue(self.slide, self.survey, tiling, x, y)
        if isinstance(image, str):
            self.skipped[image] += 1
        if not isinstance(image, Image.Image):
            return
        image.save(self.folder.tile(self.job.name, x, y, label), compress_level=1)
        self.tiles.append((x, y, label))
        self.labels[label or ""] += 1
        self.sums += np.arange(256) ** np.array([[1], [2]]) @ np.reshape(image.histogram(), (3, 256)).T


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


def _why_empty(cutter: Cutter, bounds: Box) -> str:
    if min(bounds.width, bounds.height) < cutter.survey.span:
        return "No tiles: the slide is smaller than one. Lower --size or --mpp."
    if cutter.skipped:
        return f"No tiles: its tissue was left out ({', '.join(sorted(cutter.skipped))})."
    return "No tiles: it shows only glass or ink, or less H&E tissue in each tile than --min-tissue."
