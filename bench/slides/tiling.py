"""`bench.tile_slides()`."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from bench.errors import BenchError, some
from bench.progress import note
from bench.slides.folder import SlideFile, TileFolder, same_scale
from bench.slides.job import NORMAL, Job, SlideResult, Tiling
from bench.slides.pool import cut_slides
from bench.tiles.folders import entries, files_in

Place = str | os.PathLike[str]
SLIDE_SUFFIXES = (
    ".bif",
    ".czi",
    ".mrxs",
    ".ndpi",
    ".scn",
    ".svs",
    ".svslide",
    ".tif",
    ".tiff",
    ".vms",
    ".vmu",
)
ANNOTATION_SUFFIXES = (".xml", ".geojson", ".json")


def tile_slides(
    slides: Place | Iterable[Place],
    out: Place,
    tiling: Tiling | None = None,
    *,
    annotations: Place | None = None,
    unannotated_normal: bool = False,
    partial: Collection[str] = (),
    workers: int | None = None,
) -> list[SlideResult]:
    """Cuts slides, or folders of them, into `out`, which `add_dataset` takes. A second call resumes.

    `annotations` is a folder with a file of each slide's name. A slide without one gives unlabelled tiles,
    or with `unannotated_normal` normal ones. `partial` names the slides, or is `["all"]`, whose tumours are
    not all outlined. A slide that fails does not stop the others: see each result's `failed`.
    """
    tiling, folder = tiling or Tiling(), TileFolder(Path(out).expanduser())
    if tiling.override_mpp and not tiling.slide_mpp:
        raise BenchError("--override-mpp needs the value to use. Add --slide-mpp.")
    if annotations is None and (
        partial or tiling.max_tumor or (tiling.max_normal and not unannotated_normal)
    ):
        raise BenchError("--partial, --max-tumor and --max-normal need labels. Add --annotations.")
    paths = _slide_files([slides] if isinstance(slides, str | os.PathLike) else slides)
    files = (
        _annotation_files(Path(annotations).expanduser(), paths, unannotated_normal) if annotations else {}
    )
    incomplete = _partial_slides([partial] if isinstance(partial, str) else partial, paths)
    jobs = []
    for path in paths:
        known = path not in incomplete and (path in files or unannotated_normal)
        jobs.append(Job(path, path.stem, tiling, files.get(path), NORMAL if known else None))
    _check_folder(folder, jobs)
    with folder.changing(tiling):
        return cut_slides(jobs, folder, workers)


def _slide_files(places: Iterable[Place]) -> list[Path]:
    by_name: dict[str, Path] = {}
    for place in (Path(place).expanduser() for place in places):
        inside = (
            [file for file in entries(place) if file.suffix.lower() in SLIDE_SUFFIXES]
            if place.is_dir()
            else [place]
        )
        if not inside:
            raise BenchError(f"{place} holds no slides ({', '.join(SLIDE_SUFFIXES)}). Name the files.")
        for path in inside:
            if not path.stem.strip("."):
                raise BenchError(f"{path} has no name for its tiles' folder. Rename it.")
            if (first := by_name.setdefault(path.stem.casefold(), path)).resolve() != path.resolve():
                raise BenchError(f"{first} and {path} would share the slide id {path.stem}. Rename one.")
    if not by_name:
        raise BenchError("No slide is given. Name one.")
    return list(by_name.values())


def _annotation_files(place: Path, slides: Sequence[Path], unannotated_normal: bool) -> dict[Path, Path]:
    if not place.is_dir():
        raise BenchError(f"{place} is not a folder. Give --annotations the folder that holds the files.")
    by_name = defaultdict(list)
    for file in files_in(place):
        if file.suffix.lower() in ANNOTATION_SUFFIXES:
            by_name[file.stem.casefold()].append(file)
    found = {}
    for slide in slides:
        files = [file for name in {slide.stem, slide.name} for file in by_name.pop(name.casefold(), [])]
        if len(files) > 1:
            raise BenchError(f"{some(sorted(files))} all annotate {slide.name}. Keep one.")
        if files:
            found[slide] = files[0]
    bare = [slide for slide in slides if slide not in found]
    for slide in bare:  # else a tumour slide would pass for a normal one
        pattern = re.escape(slide.stem.casefold()) + r"[\W_]"
        if alike := [files[0] for name, files in by_name.items() if re.match(pattern, name)]:
            raise BenchError(
                f"{alike[0]} may annotate {slide.name}. If so, name it {slide.stem}{alike[0].suffix}; "
                "if not, tile its own slide in this run or move it away."
            )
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


def _partial_slides(names: Collection[str], slides: Sequence[Path]) -> set[Path]:
    known = {name.casefold(): {slide} for slide in slides for name in (slide.stem, slide.name, str(slide))}
    known["all"] = set(slides)
    if strange := [name for name in names if name.casefold() not in known]:
        raise BenchError(f"--partial names {some(strange)}, which is not among the slides. Check the name.")
    return {slide for name in names for slide in known[name.casefold()]}


def _check_folder(folder: TileFolder, jobs: Sequence[Job]) -> None:
    """Earlier tiles are replaced only by those of the same slide, and all are of one scale."""
    if folder.root.exists() and not folder.root.is_dir():
        raise BenchError(f"{folder.root} is a file. Choose another --out.")
    if not folder.is_ours and (taken := [job.name for job in jobs if folder.tiles(job.name).exists()]):
        raise BenchError(f"{folder.tiles(taken[0])} was not made by this command. Choose another --out.")
    by_name = {job.name.casefold(): job for job in jobs}
    for record in folder.records():
        name, before = record.result.slide, record.tiling
        job = by_name.get(name.casefold())
        if not same_scale(before, jobs[0].tiling) and not (job and job.slide.is_file()):
            raise BenchError(
                f"{folder.root} holds tiles of {name} with --size {before.size} "
                f"--mpp {before.mpp or 'full'}. Use those values, or another --out."
            )
        if job and job.slide.is_file():
            now = SlideFile.of(job.slide)
            if job.name != name or (now.path != record.file.path and now.size != record.file.size):
                raise BenchError(
                    f"{folder.root} holds tiles of another slide {name}, {record.file.path}. "
                    f"Rename {job.slide}, or choose another --out."
                )
