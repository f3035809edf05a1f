"""The tiles of a folder or a slide, one after the other."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image
from torch import Tensor

from bench.deployment.bundle import Model
from bench.errors import BenchError, some
from bench.interfaces.dataset import Sample
from bench.progress import note, progress
from bench.slides.job import MOST_SCALE_RATIO, Job, Tiling
from bench.suites.overrides import validated
from bench.tiles.folders import IMAGE_SUFFIXES, SLIDE_SUFFIXES, files_in
from bench.tiles.images import decode_all
from bench.tiles.own_reading import SUMMARY

if TYPE_CHECKING:
    from bench.slides.reader import Box
    from bench.slides.survey import Survey

LARGEST_TILE = 2048
"""A TIFF with a longer side is a slide, if OpenSlide opens it."""


@dataclass(eq=False)
class Reading:
    """`tiles` fills the rest as it is consumed."""

    tiles: Iterator[Tensor] = field(default_factory=lambda: iter(()))
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """What names each tile: `path`, or `slide` and the level-0 `x`, `y` and `span`."""
    slide: "tuple[Box, Survey] | None" = None


def read(path: Path, model: Model, options: Mapping[str, Any]) -> Reading:
    """`options` are those of `bench tile`. Without them, a slide is cut as the model's own tiles were."""
    if not path.exists():
        raise BenchError(f"There is no folder or file {path}. Check the path.")
    given, reading = {key: value for key, value in options.items() if value is not None}, Reading()
    if path.is_file() and is_slide(path, smallest=0 if given else LARGEST_TILE):
        reading.tiles = _slide_tiles(path, model, _tiling(model, given), reading)
    elif given:
        raise BenchError(
            f"--{next(iter(given)).replace('_', '-')} is for slides, and {path} is none. Leave it out."
        )
    else:
        reading.tiles = _folder_tiles(path, model, reading)
    return reading


def is_slide(path: Path, smallest: int = LARGEST_TILE) -> bool:
    suffix = path.suffix.lower()
    if suffix not in SLIDE_SUFFIXES or suffix not in IMAGE_SUFFIXES:
        return suffix in SLIDE_SUFFIXES
    import openslide

    try:
        with openslide.OpenSlide(path) as slide:
            return max(slide.dimensions) > smallest
    except openslide.OpenSlideError:
        return False


def _folder_tiles(path: Path, model: Model, reading: Reading) -> Iterator[Tensor]:
    root = path if path.is_dir() else path.parent
    inside = root / "tiles" if (root / SUMMARY).is_file() else root  # without the overviews of `bench tile`
    files = list(files_in(inside)) if path.is_dir() else [path]
    if slides := [file.name for file in files if is_slide(file)]:
        raise BenchError(f"{path} holds the slides {some(slides)}. Give one slide at a time, or only tiles.")
    samples = [Sample(f.relative_to(root).as_posix(), f) for f in files if f.suffix.lower() in IMAGE_SUFFIXES]
    if not samples:
        raise BenchError(f"{path} has no images. Give a folder of tiles, an image or a slide.")
    reading.columns = {"path": [sample.origin for sample in samples]}
    usual, odd = model.about.scale.size, 0
    for area, tile in decode_all(
        f"Reading {path.name}", samples, lambda i: (i.width * i.height, model.tile(i))
    ):
        odd += bool(usual and not _alike(area**0.5, usual))
        yield tile
    if odd:
        note(
            f"Warning: {odd:,} images differ in size from the {usual} px that the model was fitted on. "
            "Each is resized whole, so check that it shows as much tissue."
        )


def _tiling(model: Model, given: dict[str, float]) -> Tiling:
    scale = model.about.scale
    if model.head and "mpp" not in given and scale.mpp is None:
        raise BenchError(
            "The um/px of the tiles that this model was fitted on is unknown. Give it with --mpp."
        )
    if model.head and "size" not in given and scale.size is None:
        raise BenchError(
            "The size of the tiles that this model was fitted on is unknown. Give it with --size."
        )
    own = scale.model_dump(exclude_none=True) if model.head or (scale.mpp and scale.size) else {}
    tiling = validated(Tiling, own | given, "in the options")
    assert tiling.mpp
    note(f"Tiles of {tiling.size} px at {tiling.mpp:g} um/px.")
    if scale.mpp and scale.size and not _alike(tiling.size * tiling.mpp, scale.size * scale.mpp):
        note(f"Warning: the model was fitted on tiles of {scale.size} px at {scale.mpp:g} um/px.")
    return tiling


def _slide_tiles(path: Path, model: Model, tiling: Tiling, reading: Reading) -> Iterator[Tensor]:
    from bench.slides.reader import Slide
    from bench.slides.survey import read_tissue, slide_scale, survey, tile_span

    corners, skipped = [], Counter[str]()
    try:
        with closing(Slide(path)) as slide:
            mpp, notes = slide_scale(slide, tiling)
            found = survey(slide, Job(path, path.stem, tiling), tile_span(mpp, tiling))
            with progress(f"Reading {path.stem}", len(found.corners)) as advance:
                for x, y in found.corners.tolist():
                    image = read_tissue(slide, found, tiling, x, y)
                    if isinstance(image, Image.Image):
                        corners.append((x, y))
                        yield model.tile(image)
                    elif image:
                        skipped[image] += 1
                    advance()
    except BenchError as error:
        raise BenchError(f"{path}: {error}") from error
    for text in (*notes, *(f"Left out {count:,} tiles {reason}." for reason, count in skipped.items())):
        note(f"{path.name}: {text}")
    if not corners:
        raise BenchError(f"{path} gave no tile of H&E tissue. Check the slide, or lower --min-tissue.")
    xs, ys = zip(*corners, strict=True)
    reading.columns = {"slide": [path.stem] * len(xs), "x": [*xs], "y": [*ys], "span": [found.span] * len(xs)}
    reading.slide = slide.bounds, found


def _alike(one: float, other: float) -> bool:
    return max(one, other) <= MOST_SCALE_RATIO * min(one, other)
