"""The tiles of a folder, a table or slides, one after the other."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from math import sqrt
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from bench.deployment.bundle import Model, Scale
from bench.deployment.scales import KnownMpp, OutOfScale, crops
from bench.errors import BenchError, counted, some
from bench.interfaces.dataset import Sample
from bench.progress import note, progress
from bench.slides.dicom import series_in
from bench.slides.job import Job, Tiling
from bench.slides.matching import SlideFiles, find_slides, has_slide_format
from bench.suites.overrides import validated
from bench.tiles.custom.listing import Listing
from bench.tiles.custom.locating import read_listing
from bench.tiles.custom.tables import kind_of, values
from bench.tiles.drawn import is_drawn
from bench.tiles.folders import IMAGE_SUFFIXES, MANIFEST, entries, is_home, is_tile_folder
from bench.tiles.ids import id_key, usual_spellings
from bench.tiles.images import decode_samples, pixel_hash
from bench.tiles.scale import MOST_SCALE_RATIO, alike, described_mpp, is_plausible
from bench.tiles.sheets import TABLE_SUFFIXES

if TYPE_CHECKING:
    from bench.slides.survey import Survey

LARGEST_TILE = 2048
"""An image with a longer side is never taken for a tile on trust."""


class Cut(NamedTuple):
    """How a slide gave its tiles."""

    dimensions: tuple[int, int]
    survey: "Survey"
    mpp: float
    """Of the slide."""
    size: int
    corners: NDArray[np.int64]
    """(N, 2): the level-0 x and y of each tile."""
    left_out: dict[tuple[int, int], str]


@dataclass(eq=False)
class Reading:
    """One slide, or some images. `tiles` fills `crops`, `pixels`, and a slide's `columns` and `cut`."""

    files: list[Path]
    slide: str | None = None
    """Its name, if it is one."""
    tiles: Iterator[Tensor] = field(default_factory=lambda: iter(()))
    crops: list[int] = field(default_factory=list)
    """How many of the `tiles` make up each row."""
    pixels: list[str] = field(default_factory=list)
    """Each row's hash."""
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """What names each row: `path`, or `slide` and the level-0 `x`, `y` and `span`."""
    told: dict[str, list[str]] = field(default_factory=dict)
    """What else is known of the images, such as their `slide`."""
    cut: Cut | None = None


def read(path: Path, model: Model, given: Mapping[str, float], *, only_slides: bool) -> list[Reading]:
    """`given` has options of `bench tile`. Without them, a slide is cut as the model's own tiles were."""
    if not path.exists():
        raise BenchError(f"There is no folder or file {path}. Check the path.")
    if only_slides and (is_tile_folder(path) or path.suffix.lower() in TABLE_SUFFIXES):
        raise BenchError(f"{path} lists tiles, and --format h5 takes slides. Give their folder.")
    if only_slides:
        files, slides = [], find_slides([path])
    else:
        files = list(_files(path)) if path.is_dir() else [path]
        slides = _slides(path, files, model.about.scale, bool(given))
    if slides:
        tiling, readings = _tiling(model, given), [Reading(list(one.files), one.name) for one in slides]
        for slide, reading in zip(slides, readings, strict=True):
            reading.tiles = _slide_tiles(slide, model, tiling, reading)
        return readings
    if "min_tissue" in given:
        raise BenchError(f"--min-tissue is for slides, and {path} is none. Leave it out.")
    is_table = path.is_file() and path.suffix.lower() in TABLE_SUFFIXES
    listing = read_listing(path) if is_table else _listed(path, files)
    reading = Reading(
        [listing.folder / origin for origin in listing.origins], columns={"path": listing.origins}
    )
    if is_tile_folder(path):
        reading.files.append(path / MANIFEST)
    reading.told = _slide_ids(listing) | {
        name: cells for name, cells in listing.columns.items() if name != "slide"
    }
    reading.tiles = _image_tiles(path, model, given, reading)
    return [reading]


def _listed(path: Path, files: list[Path]) -> Listing:
    root = path if path.is_dir() else path.parent
    origins = [file.relative_to(root).as_posix() for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    if not origins:
        raise BenchError(f"{path} has no images. Give a folder or table of tiles, an image, or slides.")
    return Listing(root, origins, {})


def _slide_ids(listing: Listing) -> dict[str, list[str]]:
    """Each tile's slide or else its patient, where that is plain."""
    if listing.lines is None:
        slides = [Path(origin).parent for origin in listing.origins]
        are_cut = all(
            one.parent.name == "tiles" and is_tile_folder(listing.root / one.parent.parent)
            for one in set(slides)
        )
        if are_cut and len(set(slides)) == len({one.name for one in slides}):
            return {"slide": [one.name for one in slides]}
        return {}
    slide, patient = (
        next((values(listing, name) for name in listing.columns if kind_of(name) in kinds), [])
        for kinds in (("slide",), ("patient", "group"))
    )
    if not (ids := slide or patient) or not all(ids):
        return {}
    owners = {(name, owner) for name, owner in zip(slide, patient, strict=False) if owner}
    if len(owners) > len(dict(owners)):  # numbered anew for each patient
        ids = [f"{owner}/{name}" for owner, name in zip(patient, slide, strict=True)]
    spelling = usual_spellings(ids, id_key)
    return {"slide": [spelling[name] for name in ids]}


def _files(folder: Path) -> Iterator[Path]:
    """With the tiles that `bench tile` cut anywhere below, but not its overviews."""
    for path in [folder / "tiles"] if is_tile_folder(folder) else entries(folder):
        if not path.is_dir():
            if not is_drawn(path):
                yield path
        elif not is_home(path):
            yield from _files(path)


def _slides(path: Path, files: list[Path], scale: Scale, has_options: bool) -> list[SlideFiles]:
    """None, if `path` stands for images."""
    if not path.is_dir():
        return (
            find_slides([path]) if _is_slide(path, scale, 0 if has_options else 2 * _largest(scale)) else []
        )
    if (series := series_in(path)) and len(series[0]) == sum(map(has_slide_format, files)):
        return find_slides(series[0])
    if not (slides := {file for file in files if _is_slide(file, scale, LARGEST_TILE + 1)}):
        return []
    if images := [
        file.name for file in files if file.suffix.lower() in IMAGE_SUFFIXES and file not in slides
    ]:
        raise BenchError(
            f"{path} holds the slides {some(sorted(file.name for file in slides))} beside images such as "
            f"{images[0]}. Give one slide, only slides, or only tiles."
        )
    return find_slides([path])


def _is_slide(path: Path, scale: Scale, smallest: int) -> bool:
    """A tile too may be saved as a tiled TIFF. It then has one level, and is not twice the model's size.

    `smallest` is the side of the smallest slide, for a file whose um/px is unknown.
    """
    if path.suffix.lower() not in (".tif", ".tiff"):
        return path.suffix.lower() not in IMAGE_SUFFIXES and has_slide_format(path)
    import openslide

    if openslide.OpenSlide.detect_format(path) not in (None, "generic-tiff"):
        return True
    with suppress(openslide.OpenSlideError), openslide.OpenSlide(path) as slide:
        longest, mpp = max(slide.dimensions), float(slide.properties.get("openslide.mpp-x", 0))
        if slide.level_count > 1:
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
            raise BenchError(f"{name} is too large for a tile of this model. Cut it with `bench tile` first.")
        return (
            f"differ in size from the model's {trained.size} px, and are taken to show as much tissue. "
            "If they do not, give their um/px with --slide-mpp and the model's with --mpp."
        ), [image]

    def decoded(image: Image.Image, sample: Sample) -> tuple[str, str, list[Tensor]]:
        assert isinstance(sample.image, Path)
        done, found = rescaled(sample.origin, sample.image, image)
        return done, pixel_hash(image), list(map(model.tile, found))

    samples, told = list(map(Sample, reading.columns["path"], reading.files)), Counter[str]()
    for done, pixels, tiles in decode_samples(f"Reading {path.name}", samples, decoded):
        told[done] += 1
        reading.crops.append(len(tiles))
        reading.pixels.append(pixels)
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
    scale, classifies = model.about.scale, model.head or model.pooling
    for key, what in {"mpp": "um/px", "size": "size"}.items():
        if classifies and key not in given and getattr(scale, key) is None:
            raise BenchError(
                f"The {what} of the tiles that this model was trained on is unknown. Give it with --{key}."
            )
    defaults = {}
    if classifies or (scale.mpp and scale.size):
        defaults = scale.model_dump(include={"size", "mpp"}, exclude_none=True)
    tiling = validated(Tiling, defaults | dict(given), "in the options")
    assert tiling.mpp
    note(f"Tiles of {tiling.size} px at {tiling.mpp:g} um/px.")
    _warn_of_another_scale(Scale(size=tiling.size, mpp=tiling.mpp), scale)
    return tiling


def _slide_tiles(files: SlideFiles, model: Model, tiling: Tiling, reading: Reading) -> Iterator[Tensor]:
    from bench.slides.formats import require_no_crash
    from bench.slides.reader import Slide
    from bench.slides.survey import count_by_reason, read_tissue, slide_scale, survey, tile_span

    path, corners, left_out = files.files[0], [], {}
    try:
        require_no_crash(path)
        with closing(Slide(path)) as slide:
            mpp, notes = slide_scale(slide, tiling)
            notes += slide.notes
            span = tile_span(mpp, tiling)
            note(f"{path.name}: scanned at {mpp:.3f} um/px.")
            found = survey(slide, Job(path, files.name, tiling), mpp, span)
            with progress(f"Reading {files.name}", len(found.corners)) as advance:
                for x, y in found.corners.tolist():
                    image = read_tissue(slide, found, tiling, x, y)
                    if isinstance(image, Image.Image):
                        corners.append((x, y))
                        reading.pixels.append(pixel_hash(image))
                        yield model.tile(image)
                    else:
                        left_out[x, y] = image
                    advance()
    except BenchError as error:
        raise BenchError(f"{path}: {error}") from error
    lost = (f"Left out {counted(n, 'tile')} {reason}." for reason, n in count_by_reason(left_out).items())
    for text in (*notes, *lost):
        note(f"{path.name}: {text}")
    if not corners:
        raise BenchError(f"{path} gave no tile of H&E tissue. Check the slide, or lower --min-tissue.")
    (xs, ys), count = zip(*corners, strict=True), len(corners)
    reading.columns = {"slide": [files.name] * count, "x": [*xs], "y": [*ys], "span": [found.span] * count}
    assert mpp
    reading.crops = [1] * count
    reading.cut = Cut(slide.dimensions, found, mpp, tiling.size, np.array(corners, np.int64), left_out)
