"""Finding the slides that a user names, and each one's annotation file."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from bench.errors import BenchError, some
from bench.progress import note
from bench.tiles.folders import SLIDE_SUFFIXES, files_in

READ_SUFFIXES = (".xml", ".geojson", ".json")
OTHER_SUFFIXES = (".annotations", ".gz", ".ndpa", ".qpdata", ".zip")
"""Annotations that have to be exported or unpacked first."""


def slide_files(places: Iterable[Path]) -> list[Path]:
    by_name: dict[str, Path] = {}
    for place in places:
        inside = _slides_in(place) if place.is_dir() else [place]
        for path in inside:
            if not path.stem.strip("."):
                raise BenchError(f"{path} has no name for its tiles' folder. Rename it.")
            if (first := by_name.setdefault(path.stem.casefold(), path)).resolve() != path.resolve():
                raise BenchError(f"{first} and {path} would share the slide id {path.stem}. Rename one.")
    if not by_name:
        raise BenchError("No slide is given. Name one.")
    return list(by_name.values())


def _slides_in(folder: Path) -> list[Path]:
    slides = [file for file in files_in(folder) if file.suffix.lower() in SLIDE_SUFFIXES]
    if deeper := [file for file in slides if file.parent != folder]:
        note(f"Subfolders are not searched, which leaves out {some(deeper)}.")
    if len(deeper) == len(slides):
        raise BenchError(f"{folder} holds no slides ({', '.join(SLIDE_SUFFIXES)}). Name the files.")
    return [file for file in slides if file.parent == folder]


def annotation_files(place: Path, slides: Sequence[Path], unannotated_normal: bool) -> dict[Path, Path]:
    if not place.is_dir():
        raise BenchError(f"{place} is not a folder. Give --annotations the folder that holds the files.")
    candidates = [file for file in files_in(place) if file.suffix.lower() in READ_SUFFIXES + OTHER_SUFFIXES]
    by_name = defaultdict(list)
    for file in candidates:
        if file.suffix.lower() in READ_SUFFIXES:
            by_name[file.stem.casefold()].append(file)
    found = {}
    for slide in slides:
        files = [file for name in {slide.stem, slide.name} for file in by_name[name.casefold()]]
        if len(files) > 1:
            raise BenchError(f"{some(sorted(files))} all annotate {slide.name}. Keep one.")
        if files:
            found[slide] = files[0]
    bare, taken = [slide for slide in slides if slide not in found], {file.stem for file in found.values()}
    spare = [file for file in candidates if file.stem not in taken]
    for slide in bare:  # else a tumour slide would pass for a normal one
        if alike := next((file for file in spare if _alike(file.stem, slide.stem)), None):
            raise BenchError(
                f"{alike} may annotate {slide.name}. If so, save it as {slide.stem}.xml or .geojson; "
                "if not, tile its own slide in this run or move it away."
            )
    if bare and spare:
        note(f"These annotation files match no slide of this run: {some(file.name for file in spare)}.")
    if not found and not unannotated_normal:
        raise BenchError(
            f"{place} has no file such as {slides[0].stem}.xml or .geojson. Name each like its slide."
        )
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


def partial_slides(names: Collection[str], slides: Sequence[Path]) -> set[Path]:
    known = {name.casefold(): {slide} for slide in slides for name in (slide.stem, slide.name, str(slide))}
    known["all"] = set(slides)
    if strange := [name for name in names if name.casefold() not in known]:
        raise BenchError(f"--partial names {some(strange)}, which is not among the slides. Check the name.")
    return {slide for name in names for slide in known[name.casefold()]}
