"""Finding the slides that a user names, and each one's annotation file."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bench.errors import BenchError, some
from bench.progress import note
from bench.slides.dicom import series_in, series_of
from bench.tiles.folders import IMAGE_SUFFIXES, SLIDE_SUFFIXES, entries, files_in

READ_SUFFIXES = (".xml", ".geojson", ".json")
OTHER_SUFFIXES = (".annotations", ".gz", ".ndpa", ".qpdata", ".zip")
"""Annotations that have to be exported or unpacked first."""
SIDE_SUFFIXES = (*READ_SUFFIXES, ".csv", ".md", ".tsv", ".txt", ".xlsx")
RARER_SUFFIXES = (".avs", ".btf", ".dcm", ".qptiff", ".tf2", ".tf8", ".vmu")
UNREAD_SUFFIXES = (".i2syntax", ".ims", ".isyntax", ".kfb", ".lif", ".mds", ".mdsx", ".nd2", ".sdpc", ".vsi")
"""Slides that OpenSlide does not read. Each fails by name, since a dataset without it is incomplete."""


@dataclass(frozen=True)
class SlideFiles:
    name: str
    files: tuple[Path, ...]
    """The first is the one to open. Only a DICOM slide has more."""


def find_slides(places: Iterable[Path]) -> list[SlideFiles]:
    """Each once, however many of its files are named."""
    by_name: dict[str, SlideFiles] = {}
    seen, dicom_in = set(), cache(_dicom_slides)
    for place in places:
        for path in _slides_in(place) if place.is_dir() else [place]:
            slide = dicom_in(path.parent).get(path) if series_of(path) else None
            slide = slide or SlideFiles(path.stem, (path,))
            if not slide.name.strip("."):
                raise BenchError(f"{path} has no name for its tiles' folder. Rename it.")
            if (real := slide.files[0].resolve()) not in seen:
                seen.add(real)
                other = by_name.get(key := slide.name.casefold())
                by_name[key] = _readable_one(other, slide) if other else slide
    if not by_name:
        raise BenchError("No slide is given. Name one.")
    return list(by_name.values())


def has_slide_format(path: Path) -> bool:
    return path.suffix.lower() in SLIDE_SUFFIXES + RARER_SUFFIXES + UNREAD_SUFFIXES or bool(series_of(path))


def _dicom_slides(folder: Path) -> dict[Path, SlideFiles]:
    """By each of their files. A slide that has the folder to itself takes its name."""
    series = series_in(folder)
    found: dict[Path, SlideFiles] = {}
    for files in series:
        is_alone = len(series) == 1 < len(files) == sum(map(has_slide_format, entries(folder)))
        first = files[0].stem if files[0].suffix[1:].isalpha() else files[0].name
        name = folder.resolve().name if is_alone else first
        found |= dict.fromkeys(files, SlideFiles(name, tuple(files)))
    return found


def _readable_one(first: SlideFiles, second: SlideFiles) -> SlideFiles:
    """Of two with one name, as a slide beside its thumbnail or beside the file it was converted from."""
    readable = [slide for slide in (first, second) if _is_readable(slide.files[0])]
    if len(readable) != 1:
        raise BenchError(
            f"{first.files[0]} and {second.files[0]} would share the slide id {second.name}. "
            "Rename one or, if they are the same slide, give only one."
        )
    other = second if readable[0] is first else first
    note(f"Left out {other.files[0]}, which OpenSlide cannot read. {readable[0].files[0]} is cut.")
    return readable[0]


def _is_readable(path: Path) -> bool:
    from openslide import OpenSlide

    return OpenSlide.detect_format(path) is not None


def _slides_in(folder: Path) -> list[Path]:
    """Those in the folder itself and every DICOM slide. If the folder has none of its own, all below it."""
    files = list(files_in(folder))
    slides = [
        file
        for file in files
        if has_slide_format(file) or (file.suffix.lower() not in IMAGE_SUFFIXES and _is_readable(file))
    ]
    if not slides:  # beside a scanner's files, these are previews
        slides = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    if not slides:
        raise BenchError(f"{folder} holds no slides or images in a format that can be read. Check the path.")
    if any(file.parent == folder for file in slides):
        if deeper := dict.fromkeys(file for file in slides if file.parent != folder and not series_of(file)):
            note(f"Left out {some(deeper)}, since {folder} has slides of its own. Name the subfolders too.")
        slides = [file for file in slides if file not in deeper]
    others = [file for file in files if file.parent == folder and file.suffix.lower() not in SIDE_SUFFIXES]
    if others := sorted(set(others) - set(slides)):
        note(f"Left out what OpenSlide does not read as a slide: {some((file.name for file in others), 50)}.")
    return slides


def annotation_files(place: Path, slides: Mapping[Path, str], unannotated_normal: bool) -> dict[Path, Path]:
    """`slides` has the name of each."""
    if not place.is_dir():
        raise BenchError(f"{place} is not a folder. Give --annotations the folder that holds the files.")
    candidates = [file for file in files_in(place) if file.suffix.lower() in READ_SUFFIXES + OTHER_SUFFIXES]
    by_name = defaultdict(list)
    for file in candidates:
        if file.suffix.lower() in READ_SUFFIXES:
            by_name[file.stem.casefold()].append(file)
    found = {}
    for slide in slides:
        files = [file for name in {slides[slide], slide.name} for file in by_name[name.casefold()]]
        if len(files) > 1:
            raise BenchError(f"{some(sorted(files))} all annotate {slide.name}. Keep one.")
        if files:
            found[slide] = files[0]
    bare, taken = [slide for slide in slides if slide not in found], {file.stem for file in found.values()}
    spare = [file for file in candidates if file.stem not in taken]
    for slide in bare:  # else a tumour slide would pass for a normal one
        if alike := next((file for file in spare if _alike(file.stem, slides[slide])), None):
            raise BenchError(
                f"{alike} may annotate {slide.name}. If so, save it as {slides[slide]}.xml or "
                ".geojson; if not, tile its own slide in this run or move it away."
            )
    if bare and spare:
        note(f"These annotation files match no slide of this run: {some(file.name for file in spare)}.")
    if not found and not unannotated_normal:
        first = next(iter(slides.values()))
        raise BenchError(f"{place} has no file such as {first}.xml or .geojson. Name each like its slide.")
    if bare:
        outcome = (
            "normal" if unannotated_normal else "unlabelled; if they have no tumour, add --unannotated-normal"
        )
        note(f"No annotation file for {some(slide.name for slide in bare)}. Their tiles are {outcome}.")
    return found


def _alike(one: str, other: str) -> bool:
    """One name is the other, or its first words."""
    shorter, longer = sorted((re.findall(r"[^\W_]+", name.casefold()) for name in (one, other)), key=len)
    return longer[: len(shorter)] == shorter


def partial_slides(names: Collection[str], slides: Mapping[Path, str]) -> set[Path]:
    known = {name.casefold(): {slide} for slide in slides for name in (slides[slide], slide.name, str(slide))}
    known["all"] = set(slides)
    if strange := [name for name in names if name.casefold() not in known]:
        raise BenchError(f"--partial names {some(strange)}, which is not among the slides. Check the name.")
    return {slide for name in names for slide in known[name.casefold()]}
