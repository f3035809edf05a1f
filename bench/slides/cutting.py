"""Cutting one slide into labelled files, with an overview of what was kept."""

import struct
import zlib
from collections import Counter, deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import imagecodecs
import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image

from bench.errors import BenchError
from bench.progress import progress
from bench.slides.folder import OUTPUTS, SlideFile, SlideRecord, TileFolder, channel_sums
from bench.slides.job import NORMAL, TUMOR, Job, Origin, SlideResult
from bench.slides.outlines import is_asap
from bench.slides.overview import overview
from bench.slides.reader import Box, Slide
from bench.slides.regions import LeftOut, Regions, read_regions
from bench.slides.survey import (
    UNREADABLE,
    Survey,
    count_by_reason,
    read_tissue,
    slide_scale,
    survey,
    tile_span,
)
from bench.storage import write_text, writing_in
from bench.tiles.drawn import MAKER

PNG_HEADER = 33
"""The bytes of the signature and the first chunk."""
TILES_AHEAD = 4
"""For each thread."""


def cut_slide(job: Job, folder: TileFolder, quiet: bool = False, threads: int = 1) -> SlideResult:
    """A slide that cannot be cut is a result too. Tiles that it gave before leave the manifest."""
    if not job.slide.is_file():
        kept = ("Its tiles from an earlier run stay in the manifest.",) if folder.record(job.name) else ()
        error = f"There is no file {job.slide}. Check the path."
        return SlideResult(slide=job.name, error=error, failed=True, notes=kept)
    folder.retire(job.name)
    try:
        with writing_in(folder.root), closing(Slide(job.slide)) as slide:
            return _cut(slide, job, folder, quiet, threads)
    except BenchError as problem:
        return SlideResult(slide=job.name, error=str(problem), failed=True)


def _cut(slide: Slide, job: Job, folder: TileFolder, quiet: bool, threads: int) -> SlideResult:
    tiling, bounds = job.tiling, slide.bounds
    mpp, notes = slide_scale(slide, tiling)
    notes += slide.notes
    span = tile_span(mpp, tiling)
    regions, told = _regions(job, bounds)
    notes += told
    found = survey(slide, job, mpp, span, quiet)

    with folder.filling(job.name) as staged:
        deleted = folder.edits(job.name).deleted

        def keep(x: int, y: int, label: str | None, png: bytes) -> None:
            if (x, y, span) not in deleted:
                (staged / folder.tile(job.name, x, y, label).name).write_bytes(png)

        cutter = Cutter(slide, job, keep, found, regions, tiling.mpp or mpp)
        with progress(f"Tiling {job.name}", len(found.corners), quiet=quiet) as advance:
            cutter.cut(threads, advance)
        skipped = count_by_reason(cutter.left_out)
        if not cutter.tiles and UNREADABLE in skipped:
            raise BenchError(
                f"It gave no tile, and {skipped[UNREADABLE]:,} are corrupt. Copy the file again."
            )
    picture = overview(found, cutter.tiles, cutter.left_out, regions)
    with OUTPUTS.writing(OUTPUTS.place_for(folder.overview(job.name))) as temporary:
        picture.save(temporary, "JPEG", quality=90, comment=MAKER)

    result = SlideResult(
        slide=job.name,
        tiles=len(cutter.tiles),
        mpp=mpp,
        error=None if cutter.tiles else _why_empty(found, skipped),
        labels={label: count for label, count in sorted(cutter.labels.items()) if label},
        skipped=skipped,
        notes=notes,
    )
    record = SlideRecord(
        key=job.key(),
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


class Pending(NamedTuple):
    x: int
    y: int
    label: str | LeftOut | None
    reading: Future[Encoded | str] | None


@dataclass
class Cutter:
    slide: Slide
    job: Job
    keep: Callable[[int, int, str | None, bytes], None]
    survey: Survey
    regions: Regions | None
    mpp: float | None
    """Of the tiles. Each file states it, so that it is known wherever the file is copied."""
    tiles: list[tuple[int, int, str | None]] = field(default_factory=list)
    labels: Counter[str] = field(default_factory=Counter)
    left_out: dict[tuple[int, int], str] = field(default_factory=dict)
    sums: NDArray[np.int64] = field(default_factory=lambda: np.zeros((2, 3), np.int64))

    def cut(self, threads: int, advance: Callable[[], None]) -> None:
        """Threads read and encode ahead. Tiles are then kept in order, so the caps keep the same ones."""
        waiting: deque[Pending] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for x, y in self.survey.corners.tolist():
                if len(self.tiles) == self.job.tiling.max_tiles:
                    break
                label = self._label(x, y)
                wanted = not isinstance(label, LeftOut) and not self._is_full(label)
                waiting.append(Pending(x, y, label, pool.submit(self._encoded, x, y) if wanted else None))
                if len(waiting) > threads * TILES_AHEAD:
                    self.visit(waiting.popleft())
                advance()
            for pending in waiting:
                self.visit(pending)

    def visit(self, pending: Pending) -> None:
        x, y, label, reading = pending
        if len(self.tiles) == self.job.tiling.max_tiles:
            return
        if isinstance(label, LeftOut):
            self.left_out[x, y] = label.value
            return
        tile = reading.result() if reading and not self._is_full(label) else None
        if isinstance(tile, str):
            self.left_out[x, y] = tile
        elif tile:
            self.keep(x, y, label, tile.png)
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

    def _encoded(self, x: int, y: int) -> Encoded | str:
        image = read_tissue(self.slide, self.survey, self.job.tiling, x, y)
        if not isinstance(image, Image.Image):
            return image
        return Encoded(_png(image, self.mpp), channel_sums(image))


def _png(image: Image.Image, mpp: float | None) -> bytes:
    """Tissue repeats nothing, so a search for repeats or for each row's best filter would save no byte."""
    kinds = imagecodecs.PNG
    file = imagecodecs.png_encode(
        np.asarray(image), level=1, strategy=kinds.STRATEGY.HUFFMAN_ONLY, filter=kinds.FILTER.PAETH
    )
    if not mpp:
        return bytes(file)
    chunk = b"pHYs" + struct.pack(">IIB", *[round(1e6 / mpp)] * 2, 1)  # pixels per metre
    scale = struct.pack(">I", 9) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return bytes(file[:PNG_HEADER] + scale + file[PNG_HEADER:])


def _regions(job: Job, bounds: Box) -> tuple[Regions | None, tuple[str, ...]]:
    """With notes for the user."""
    if job.annotation is None:
        return None, ()
    regions, notes = read_regions(job.annotation, job.tiling), []
    scanned = shapely.box(bounds.x, bounds.y, bounds.x + bounds.width, bounds.y + bounds.height)
    if regions.tumor.is_empty:
        notes.append("Its annotation file outlines no tumour.")
    if (bounds.x or bounds.y) and not regions.outlined.is_empty:
        origin = (
            "level0" if is_asap(job.annotation) else job.tiling.origin or _evident_origin(regions, scanned)
        )
        if origin is None:
            raise BenchError(
                f"Its scanned bounds start at ({bounds.x}, {bounds.y}), and {job.annotation} does not tell "
                "where it counts from. Add --origin bounds if it is from QuPath, which by default crops a "
                "slide to its bounds, or --origin level0 if it holds OpenSlide's coordinates."
            )
        x, y = (bounds.x, bounds.y) if origin == "bounds" else (0, 0)
        regions = regions.moved(x, y)
        notes.append(f"The origin of its outlines is {origin}: they count from ({x}, {y}) of level 0.")
    if regions.tumor.difference(scanned).area > regions.tumor.area / 2:
        raise BenchError(
            f"Most of the tumour in {job.annotation} lies outside the slide. "
            "Check that the file is this slide's, in level-0 pixels."
        )
    return regions, tuple(notes)


def _evident_origin(regions: Regions, scanned: shapely.Polygon) -> Origin | None:
    """The reading that puts the outlines on the scanned area, if the other puts most of them off it."""
    level0, bounds = (
        outlined.intersection(scanned).area / outlined.area
        for outlined in (regions.outlined, regions.moved(*scanned.bounds[:2]).outlined)
    )
    if max(level0, bounds) < 0.95 or min(level0, bounds) > 0.5:
        return None
    return "level0" if level0 > bounds else "bounds"


def _why_empty(found: Survey, skipped: Collection[str]) -> str:
    if min(found.bounds.width, found.bounds.height) < found.span:
        return "No tiles: the slide is smaller than one. Lower --size or --mpp."
    if skipped:
        return f"No tiles: its tissue was left out ({', '.join(skipped)})."
    return "No tiles: it shows only glass or ink, or less H&E tissue in each tile than --min-tissue."
