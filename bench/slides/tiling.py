"""`bench.tile_slides()`."""

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from bench.errors import BenchError, some
from bench.progress import note
from bench.slides.folder import SlideFile, TileFolder, same_scale
from bench.slides.job import NORMAL, Job, SlideResult, Tiling
from bench.slides.matching import SlideFiles, annotation_files, find_slides, partial_slides
from bench.slides.pool import cut_slides
from bench.storage import Place
from bench.tiles.folders import MANIFEST, SUMMARY
from bench.tiles.registrations import registrations
from bench.tiles.scale import MOST_SCALE_RATIO


def tile_slides(
    slides: Place | Iterable[Place],
    out: Place,
    tiling: Tiling | None = None,
    *,
    annotations: Place | None = None,
    unannotated_normal: bool = False,
    partial: Collection[str] = (),
    workers: int | None = None,
    restore: bool = False,
) -> list[SlideResult]:
    """Cuts slides, or folders of them, into `out`, which `add_dataset` takes. A second call resumes.

    `annotations` is a folder with a file of each slide's name. A slide without one gives unlabelled tiles,
    or with `unannotated_normal` normal ones. `partial` names the slides, or is `["all"]`, whose tumours are
    not all outlined. A slide that fails does not stop the others: see each result's `failed`. Tiles that
    you removed from `out` stay removed, unless you `restore` them.
    """
    tiling, folder = tiling or Tiling(), TileFolder(Path(out).expanduser())
    if tiling.override_mpp and not tiling.slide_mpp:
        raise BenchError("--override-mpp needs the value to use. Add --slide-mpp.")
    if annotations is None and (
        partial or tiling.max_tumor or (tiling.max_normal and not unannotated_normal)
    ):
        raise BenchError("--partial, --max-tumor and --max-normal need labels. Add --annotations.")
    places = [slides] if isinstance(slides, str | os.PathLike) else slides
    paths = _named(find_slides(Path(place).expanduser() for place in places), folder)
    files = annotation_files(Path(annotations).expanduser(), paths, unannotated_normal) if annotations else {}
    incomplete = partial_slides([partial] if isinstance(partial, str) else partial, paths)
    jobs = []
    for path, name in paths.items():
        known = path not in incomplete and (path in files or unannotated_normal)
        jobs.append(Job(path, name, tiling, files.get(path), NORMAL if known else None))
    _check_folder(folder, jobs)
    with folder.changing(tiling, list(paths.values()) if restore else ()):
        results = list(map(folder.as_listed, cut_slides(jobs, folder, workers)))
    scales = [] if tiling.mpp else sorted(filter(None, (record.slide_mpp for record in folder.records())))
    if scales and scales[-1] > MOST_SCALE_RATIO * scales[0]:
        note(
            f"Warning: the tiles range from {scales[0]:.3f} to {scales[-1]:.3f} um/px. Give --mpp one value."
        )
    return results


def _named(slides: Sequence[SlideFiles], folder: TileFolder) -> dict[Path, str]:
    """A slide of several files keeps the name under which one of them was cut before."""
    names, earlier = {}, {record.result.slide: record.file.path for record in folder.records()}
    for slide in slides:
        files = {str(file.resolve()): file for file in slide.files}
        known = [name for name, path in earlier.items() if path in files and len(files) > 1]
        if len(known) > 1:
            raise BenchError(f"{folder.root} holds one slide as {some(known)}. Cut it into another --out.")
        if known:
            names[files[earlier[known[0]]]] = known[0]
        else:
            names[slide.files[0]] = slide.name
    return names


def _check_folder(folder: TileFolder, jobs: Sequence[Job]) -> None:
    """Earlier tiles are replaced only by those of the same slide, and all are of one scale."""
    if folder.root.exists() and not folder.root.is_dir():
        raise BenchError(f"{folder.root} is a file. Choose another --out.")
    needed = [folder.record_file(job.name) for job in jobs if not folder.is_record(job.name)]
    if folder.root.exists() and not folder.summary():
        needed += [folder.root / MANIFEST, folder.root / SUMMARY, *(folder.tiles(job.name) for job in jobs)]
        for name, saved in registrations():
            if saved.root.resolve() == folder.root.resolve():
                raise BenchError(f"{folder.root} holds the dataset {name}. Choose another --out.")
    if taken := [path for path in needed if os.path.lexists(path)]:
        raise BenchError(f"{taken[0]} was not made by this command. Move it, or choose another --out.")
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
