"""Cutting one slide into labelled files."""

import io
import shutil
import zlib
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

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
from bench.storage import replacing, write_text, writing_in

TILES_AHEAD = 4
"""For each thread."""


def cut_slide(job: Job, folder: TileFolder, quiet: bool = False, threads: int = 1) -> SlideResult:
    """A slide that cannot be cut is a result too. Tiles that it gave before leave the manifest."""
    if not job.slide.is_file():
        kept = ("Its tiles from an earlier run stay in the manifest.",) if folder.record(job.name) else ()
        error = f"There is no file {job.slide}. Check the path."
        return SlideResult(slide=job.name, error=error, failed=True, notes=kept)
    folder.record_file(job.name).unlink(missing_ok=True)
    try:
        with writing_in(folder.root), closing(Slide(job.slide)) as slide:
            return _cut(slide, job, folder, quiet, threads)
    except BenchError as problem:
        return SlideResult(slide=job.name, error=str(problem), failed=True)


def _cut(slide: Slide, job: Job, folder: TileFolder, quiet: bool, threads: int) -> SlideResult:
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
        cutter.cut(threads, advance)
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


class Encoded(NamedTuple):
    png: bytes
    sums: NDArray[np.int64]
    """(2, 3): of each channel's levels, and of their squares."""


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

    def cut(self, threads: int, advance: Callable[[], None]) -> None:
        """Threads read and encode ahead. Tiles are then kept in order, so the caps keep the same ones."""
        waiting: deque[tuple[int, int, str | LeftOut | None, Future[Encoded | str | None] | None]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for x, y in self.survey.corners.tolist():
                if len(self.tiles) == self.job.tiling.max_tiles:
                    break
                label = self._label(x, y)
                wanted = not isinstance(label, LeftOut) and not self._is_full(label)
                waiting.append((x, y, label, pool.submit(self._encoded, x, y) if wanted else None))
                if len(waiting) > threads * TILES_AHEAD:
                    self.visit(*waiting.popleft())
                advance()
            for place in waiting:
                self.visit(*place)

    def visit(
        self, x: int, y: int, label: str | LeftOut | None, reading: Future[Encoded | str | None] | None
    ) -> None:
        if len(self.tiles) == self.job.tiling.max_tiles:
            return
        if isinstance(label, LeftOut):
            self.skipped[label.value] += 1
            return
        tile = reading.result() if reading and not self._is_full(label) else None
        if isinstance(tile, str):
            self.skipped[tile] += 1
        elif tile:
            self.folder.tile(self.job.name, x, y, label).write_bytes(tile.png)
            self.tiles.append((x, y, label))
            self.labels[label or ""] += 1
            self.sums += tile.sums

    def _label(self, x: int, y: int) -> str | LeftOut | None:
        if not self.regions:
            return self.job.elsewhere
        square = shapely.box(x, y, x + self.survey.span, y + self.survey.span)
        return self.regions.label(square, self.job.tiling.min_tumor, self.job.elsewhere)

    def _is_full(self, label: str | None) -> bool:
        caps = {TUMOR: self.job.tiling.max_tumor, NORMAL: self.job.tiling.max_normal}
        return label is not None and self.labels[label] == caps[label]

    def _encoded(self, x: int, y: int) -> Encoded | str | None:
        image = read_tissue(self.slide, self.survey, self.job.tiling, x, y)
        if not isinstance(image, Image.Image):
            return image
        # Tissue repeats nothing, so a search for repeats takes half the time and saves no byte.
        image.save(png := io.BytesIO(), "PNG", compress_level=1, compress_type=zlib.Z_HUFFMAN_ONLY)
        counts = np.reshape(image.histogram(), (3, 256))
        return Encoded(png.getvalue(), np.arange(256) ** np.array([[1], [2]]) @ counts.T)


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
