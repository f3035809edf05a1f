"""The tiles of a folder or a slide, one after the other."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from math import sqrt
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image
from torch import Tensor

from bench.deployment.bundle import Model, Scale
from bench.deployment.scales import KnownMpp, OutOfScale, alike, crops, described_mpp
from bench.errors import BenchError, some
from bench.interfaces.dataset import Sample
from bench.progress import note, progress
from bench.slides.dicom import series_in
from bench.slides.job import MOST_SCALE_RATIO, Job, Tiling, is_plausible
from bench.slides.matching import SlideFiles, find_slides, has_slide_format
from bench.suites.overrides import validated
from bench.tiles.drawn import is_drawn
from bench.tiles.folders import IMAGE_SUFFIXES, MANIFEST, entries, is_home, is_tile_folder
from bench.tiles.images import decode_samples

if TYPE_CHECKING:
    from bench.slides.reader import Box
    from bench.slides.survey import Survey

LARGEST_TILE = 2048
"""An image with a longer side is never taken for a tile on trust."""


@dataclass(eq=False)
class Reading:
    """`tiles` fills `crops`, and a slide's `columns` and `survey`, as it is consumed."""

    files: list[Path]
    is_slide: bool
    tiles: Iterator[Tensor] = field(default_factory=lambda: iter(()))
    crops: list[int] = field(default_factory=list)
    """How many of the `tiles` make up each row."""
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """What names each row: `path`, or `slide` and the level-0 `x`, `y` and `span`."""
    survey: "tuple[Box, Survey] | None" = None


def read(path: Path, model: Model, given: Mapping[str, float]) -> Reading:
    """`given` has options of `bench tile`. Without them, a slide is cut as the model's own tiles were."""
    if not path.exists():
        raise BenchError(f"There is no folder or file {path}. Check the path.")
    if slide := _the_slide(path, model.about.scale, has_options=bool(given)):
        reading = Reading(list(slide.files), is_slide=True)
        reading.tiles = _slide_tiles(slide, model, _tiling(model, given), reading)
        return reading
    if "min_tissue" in given:
        raise BenchError(f"--min-tissue is for slides, and {path} is none. Leave it out.")
    root, files = (path, list(_files(path))) if path.is_dir() else (path.parent, [path])
    if slides := [file.name for file in files if _is_slide(file, model.about.scale, LARGEST_TILE + 1)]:
        raise BenchError(f"{path} holds the slides {some(slides)}. Give one slide at a time, or only tiles.")
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise BenchError(f"{path} has no images. Give a folder of tiles, an image or a slide.")
    reading = Reading([*images, root / MANIFEST] if is_tile_folder(root) else images, is_slide=False)
    reading.columns = {"path": [file.relative_to(root).as_posix() for file in images]}
    reading.tiles = _image_tiles(path, model, given, reading)
    return reading


def _files(folder: Path) -> Iterator[Path]:
    """With the tiles that `bench tile` cut anywhere below, but not its overviews."""
    for path in [folder / "tiles"] if is_tile_folder(folder) else entries(folder):
        if not path.is_dir():
            if not is_drawn(path):
                yield path
        elif not is_home(path):
            yield from _files(path)


def _the_slide(path: Path, scale: Scale, has_options: bool) -> SlideFiles | None:
    """If `path` is a slide's file, or the folder of one DICOM slide."""
    if path.is_dir():
        series = series_in(path)
        if not series or len(series[0]) != sum(map(has_slide_format, _files(path))):
            return None
        return find_slides(series[0])[0]
    if _is_slide(path, scale, 0 if has_options else 2 * _largest(scale)):
        return find_slides([path])[0]
    return None


def _is_slide(path: Path, scale: Scale, smallest: int) -> bool:
    """A tile too may be saved as a tiled TIFF. It then has one level, and is not twice the model's size.

    `smallest` is the side of the smallest slide, for a file whose um/px is unknown.
    """
    if path.suffix.lower() not in (".tif", ".tiff"):
        return path.suffix.lower() not in IMAGE_SUFFIXES and has_slide_format(path)
    import openslide

    with suppress(openslide.OpenSlideError), openslide.OpenSlide(path) as slide:
        longest, mpp = max(slide.dimensions), float(slide.properties.get("openslide.mpp-x", 0))
        if slide.level_count > 1 or slide.properties["openslide.vendor"] != "generic-tiff":
            return True
        if described := described_mpp(path):
            mpp = described[0]
        if is_plausible(mpp):
            return longest * mpp >= 2 * _largest(scale) * (scale.mpp or mpp)
        return longest >= smallest
    return False


def _largest(scale: Scale) -> int:
    return scale.size_range[1] if scale.size_range else scale.size or Tiling().size


def _image_tiles(path: Path, model: Model, given: Mapping[str, float], reading: Reading) -> Iterator[Tensor]:
    options, trained = validated(Tiling, dict(given), "in the options"), model.about.scale
    scale = trained
    if is_asked := bool(given.keys() & {"size", "mpp"}):
        size = options.size if "size" in given else trained.size
        scale = Scale(size=size, mpp=options.mpp if "mpp" in given else trained.mpp)
        _warn_of_another_scale(scale, trained)
    known = KnownMpp(options.slide_mpp)
    low, high = trained.size_range or (trained.size or 0, trained.size or 0)

    def rescaled(name: str, file: Path, image: Image.Image) -> tuple[str, list[Image.Image]]:
        """What was done to it, if that is worth telling, and its crops."""
        side = round(sqrt(image.width * image.height)) if model.about.format == 1 else min(image.size)
        is_usual = not trained.size or low / MOST_SCALE_RATIO <= side <= high * MOST_SCALE_RATIO
        mpp = known.of(file)
        if mpp and scale.mpp and scale.size:
            if is_usual and scale is trained and alike(mpp, scale.mpp):
                return "", [image]
            try:
                found = crops(image, mpp, scale, model.about.tile_size)
            except OutOfScale as cause:
                raise BenchError(
                    f"{name}, of {side} px at {mpp:g} um/px, {cause} the model's tiles of {scale.size} px at "
                    f"{scale.mpp:g} um/px. Give the slide itself, or cut it again at that scale. To run the "
                    f"model at a scale that it was not trained on, add --size {side} --mpp {mpp:g}."
                ) from None
            if found[0] is image:
                return "", found
            return f"at {mpp:g} um/px were cropped to the model's {scale.size * scale.mpp:.0f} um.", found
        if is_asked:
            raise BenchError(
                "--size and --mpp need the um/px of the images and of the model. Give the images' with "
                "--slide-mpp and the model's with --mpp, or leave these options out."
            )
        if is_usual:
            return "", [image]
        if max(image.size) > LARGEST_TILE:
            raise BenchError(
                f"{name} is too large for a tile of this model. Save it as a tiled TIFF, to have it cut."
            )
        return (
            f"differ in size from the model's {trained.size} px, and are taken to show as much tissue. "
            "If they do not, give their um/px with --slide-mpp and the model's with --mpp."
        ), [image]

    def decoded(image: Image.Image, sample: Sample) -> tuple[str, list[Tensor]]:
        assert isinstance(sample.image, Path)
        done, found = rescaled(sample.origin, sample.image, image)
        return done, list(map(model.tile, found))

    samples, told = list(map(Sample, reading.columns["path"], reading.files)), Counter[str]()
    for done, tiles in decode_samples(f"Reading {path.name}", samples, decoded):
        told[done] += 1
        reading.crops.append(len(tiles))
        yield from tiles
    for done, count in told.items():
        if done:
            note(f"{count:,} images {done}")


def _warn_of_another_scale(asked: Scale, trained: Scale) -> None:
    if not (trained.mpp and trained.size and asked.mpp and asked.size):
        return
    if not alike(asked.size * asked.mpp, trained.size * trained.mpp):
        note(f"Warning: the model was trained on tiles of {trained.size} px at {trained.mpp:g} um/px.")


def _tiling(model: Model, given: Mapping[str, float]) -> Tiling:
    scale = model.about.scale
    for key, what in {"mpp": "um/px", "size": "size"}.items():
        if model.head and key not in given and getattr(scale, key) is None:
            raise BenchError(
                f"The {what} of the tiles that this model was trained on is unknown. Give it with --{key}."
            )
    defaults = {}
    if model.head or (scale.mpp and scale.size):
        defaults = scale.model_dump(include={"size", "mpp"}, exclude_none=True)
    tiling = validated(Tiling, defaults | dict(given), "in the options")
    assert tiling.mpp
    note(f"Tiles of {tiling.size} px at {tiling.mpp:g} um/px.")
    _warn_of_another_scale(Scale(size=tiling.size, mpp=tiling.mpp), scale)
    return tiling


def _slide_tiles(files: SlideFiles, model: Model, tiling: Tiling, reading: Reading) -> Iterator[Tensor]:
    from bench.slides.reader import Slide
    from bench.slides.survey import read_tissue, slide_scale, survey, tile_span

    path, corners, skipped = files.files[0], [], Counter[str]()
    try:
        with closing(Slide(path)) as slide:
            mpp, notes = slide_scale(slide, tiling)
            span = tile_span(mpp, tiling)
            note(f"{path.name}: scanned at {mpp:.3f} um/px.")
            found = survey(slide, Job(path, files.name, tiling), mpp, span)
            with progress(f"Reading {files.name}", len(found.corners)) as advance:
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
    (xs, ys), count = zip(*corners, strict=True), len(corners)
    reading.columns = {"slide": [files.name] * count, "x": [*xs], "y": [*ys], "span": [found.span] * count}
    reading.crops, reading.survey = [1] * count, (slide.bounds, found)
