"""Camelyon16 as the GCMAE paper uses it: 270,000 tiles of 224 px, cut from its slides at full resolution."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

import numpy as np

from bench import Archive, BenchError, Dataset, DatasetInfo, Sample, SlideResult, Tiling, register
from bench.errors import some
from bench.interfaces.dataset import Fetcher, Part
from bench.progress import note
from bench.slides.folder import TileFolder
from bench.slides.job import NORMAL, TUMOR, Job
from bench.storage import read_versioned, require_space, write_text

from . import camelyon_files as files

FORMAT = 1
INDEX = "camelyon16.json"
"""Marks a folder of tiles as this dataset's, and lists its slides."""
SLIDES = 399
TILING = Tiling(size=224, mpp=None, excluded_groups=("None",))
"""A few outlines are in no group. Whether they are tumour is unknown, so they give no tiles."""
TILE_BYTES = 140_000
"""Of a PNG of tissue, by a generous estimate."""
SPARE = 1.5
"""More tiles are cut than used, since a slide may have less tissue than its share."""
PARTLY_ANNOTATED = {"test_114"} | {
    f"tumor_{number:03}"
    for number in (10, 15, 18, 20, 25, 29, 33, 34, 44, 46, 51, 54, 55, 56, 67, 79, 85, 92, 95, 110)
}


@register("camelyon16")
class Camelyon16(Dataset):
    """Camelyon16: 270,000 lymph-node tiles with and without breast cancer metastases, cut from 399 slides."""

    each_class: ClassVar[Mapping[Part, int]] = {"train": 108_000, "test": 27_000}
    info = DatasetInfo(
        disease="breast cancer",
        organ="lymph node",
        microns_per_pixel=0.24,
        classes=(NORMAL, TUMOR),
        licence="CC0",
        citation="Ehteshami Bejnordi et al., JAMA 318(22):2199-2210, 2017, doi:10.1001/jama.2017.14585; "
        "Litjens et al., GigaScience 7(6):giy065, 2018",
        group_kind="slide",
        cohort="camelyon16",
        layout="the slides, their annotations and reference.csv, at any depth",
        archive=Archive(
            folder="camelyon16",
            files=(files.CHECKSUMS, files.REFERENCE),
            streamed=752_000_000_000,
            unpacked=60_000_000_000,  # the tiles, and one slide
        ),
    )

    def prepare(self, root: Path, workspace: Path) -> Path:
        if cut := next((folder for folder in (root, root / "tiles") if (folder / INDEX).exists()), None):
            return cut
        from bench.slides.pool import cut_slides

        with TemporaryDirectory() as scratch:
            slides, annotations, references = files.on_disk(root, Path(scratch))
            if not slides:
                raise BenchError(
                    f"{root} holds no slides such as tumor_001.tif. It should hold {self.info.layout}."
                )
            files.require_annotations(slides, annotations, references)
            jobs, folder = list(self._jobs(slides, annotations)), TileFolder(workspace)
            self._require_room(jobs, folder)
            note(f"Cutting {len(jobs)} slides into {workspace}.")
            with folder.changing(TILING, restored=slides):
                return _indexed(folder, cut_slides(jobs, folder))

    def _require_room(self, jobs: Sequence[Job], folder: TileFolder) -> None:
        """For the part of the whole set's tiles that the slides which are not yet cut will give."""
        tiles = SPARE * len(self.info.classes) * sum(self.each_class.values())
        waiting = [job for job in jobs if not folder.finished(job)]
        most = 20 * sum(job.slide.stat().st_size for job in waiting)  # PNG is less compact than JPEG
        folder.root.mkdir(parents=True, exist_ok=True)
        needed = min(most, round(tiles * TILE_BYTES * len(waiting) / len(jobs)))
        require_space(folder.root, needed, f"Cutting {self.name}")

    def fetch(self, fetcher: Fetcher) -> Path:
        """One slide is on disk at a time."""
        from bench.slides.cutting import cut_slide

        assert self.info.archive
        checksums, reference = map(fetcher.get, self.info.archive.files)
        images, outlines = (
            files.listed(checksums, "images", "tif"),
            files.listed(checksums, "annotations", "xml"),
        )
        files.require_annotations(images, outlines, [reference])
        annotations = {slide: fetcher.get(download) for slide, download in outlines.items()}
        slides = {slide: fetcher.folder / download.name for slide, download in sorted(images.items())}
        folder, results = TileFolder(fetcher.folder / "tiles"), []
        with folder.changing(TILING, restored=slides):
            for number, job in enumerate(self._jobs(slides, annotations), 1):
                if not (result := folder.finished(job)):
                    note(f"Slide {number} of {len(slides)}")
                    fetcher.get(images[job.name])
                    if (result := cut_slide(job, folder)).failed:
                        raise BenchError(f"{job.slide}: {result.error}")
                    fetcher.drop(job.slide)
                results.append(result)
            return _indexed(folder, results)

    def _jobs(self, slides: Mapping[str, Path], annotations: Mapping[str, Path]) -> Iterator[Job]:
        """Each slide's caps follow from the annotations alone, so it is cut without the others."""
        from bench.slides.regions import read_regions

        for split, count in self.each_class.items():
            names = [name for name in slides if _split(name) == split]
            tumours = [read_regions(annotations[name], TILING).tumor for name in names if name in annotations]
            caps = {
                "max_tumor": _level([tumour.area / TILING.size**2 for tumour in tumours], SPARE * count)
                or count,
                "max_normal": math.ceil(SPARE * count / max(1, len(set(names) - PARTLY_ANNOTATED))),
            }
            for name in names:
                elsewhere = None if name in PARTLY_ANNOTATED else NORMAL
                yield Job(
                    slides[name], name, TILING.model_copy(update=caps), annotations.get(name), elsewhere
                )

    def samples(self, root: Path) -> Iterator[Sample]:
        """As many of each class, taken from the slides in turn, so that the large tumours do not fill it."""
        folder = TileFolder(root)
        queues: dict[tuple[Part, str | None], dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for name in _slides(root):
            if not (record := folder.record(name)):
                raise BenchError(f"{folder.record_file(name)} is missing or damaged. Cut the slides again.")
            for x, y, label in record.tiles:
                if not (label == NORMAL and name in PARTLY_ANNOTATED):
                    queues[_split(name), label][name].append(folder.tile(name, x, y, label))
        for split, count in self.each_class.items():
            turns = {label: _in_turn(queues[split, label]) for label in self.info.classes}
            if any(turns.values()) and not all(turns.values()):
                raise BenchError(
                    f"The {split} slides of {self.name} give tiles of one class only. Add more slides."
                )
            for label, tiles in turns.items():
                for name, path in tiles[: min(count, *map(len, turns.values()))]:
                    yield Sample(path.relative_to(root).as_posix(), path, label, name, split)

    def caveats(self, samples: Sequence[Sample]) -> Sequence[str]:
        slides = len({sample.group for sample in samples})
        return [
            f"{self.name}: {len(samples):,} tiles from {slides} of its {SLIDES} slides. "
            "The paper does not list its 270,000, so these are another draw."
        ]


def _split(slide: str) -> Part:
    return "test" if slide.startswith("test") else "train"


def _level(supplies: Sequence[float], demand: float) -> int | None:
    """The lowest cap under which the supplies add up to `demand`."""
    caps = np.arange(1, math.ceil(max(supplies, default=0)) + 1)
    enough = caps[sum((np.minimum(caps, supply) for supply in supplies), np.zeros(len(caps))) >= demand]
    return int(enough[0]) if len(enough) else None


def _in_turn(queues: Mapping[str, Sequence[Path]]) -> list[tuple[str, Path]]:
    rounds = zip_longest(*queues.values())
    return [(name, path) for paths in rounds for name, path in zip(queues, paths, strict=True) if path]


def _indexed(folder: TileFolder, results: Sequence[SlideResult]) -> Path:
    if failed := [f"{result.slide} ({result.error})" for result in results if result.failed]:
        raise BenchError(
            f"Cannot cut {some(failed)}. Mend that and run this again; the other slides are kept."
        )
    for result in results:
        if corrupt := result.skipped.get("unreadable"):
            note(f"{result.slide}: {corrupt:,} corrupt tiles were skipped.")
    index = {"format": FORMAT, "slides": sorted(result.slide for result in results)}
    write_text(folder.root / INDEX, json.dumps(index))
    return folder.root


def _slides(root: Path) -> list[str]:
    try:
        return list(read_versioned(root / INDEX, FORMAT)["slides"])
    except (FileNotFoundError, ValueError, KeyError) as error:
        raise BenchError(f"{root / INDEX} is missing or damaged. Fetch or add the slides again.") from error
