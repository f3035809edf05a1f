"""NuCLS: the kind of a nucleus, and the commonest kind in a field."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from PIL import Image

from bench import BenchError, Dataset, DatasetInfo, Sample, register
from bench.tiles.folders import images_in
from bench.tiles.images import load

from .nucls_files import CLASSES, Field, Nucleus, read_fields
from .zenodo import NOT_THE_ARCHIVE

SIDE, APART, MOST_OF_A_CLASS = 96, 48, 30
MAJORITY_PERCENT = 70
ORIGINAL_FIELDS = 1744

INFO = DatasetInfo(
    disease="breast cancer",
    organ="breast",
    microns_per_pixel=0.2,
    classes=tuple(CLASSES.values()),
    licence="CC0",
    citation="Amgad et al., GigaScience 11:giac037, 2022, doi:10.1093/gigascience/giac037",
    group_kind="patient",
    cohort="nucls",
    tuning_hospitals=("A7", "AO", "BH", "GM", "S3"),
    layout="rgb/ and csv/ of NuCLS's corrected single-rater dataset, with the original file names",
)


@register("nucls")
class Nuclei(Dataset):
    """NuCLS: tumour, lymphocyte and stromal nuclei in breast cancer, from 18 hospitals."""

    info = INFO

    def samples(self, root: Path) -> Iterator[Sample]:
        by_patient: dict[str, list[Candidate]] = defaultdict(list)
        for field in read_fields(root):
            by_patient[field.patient] += _candidates(field)
        for candidates in by_patient.values():
            cutters: dict[Path, Cutter] = {}
            for field, nucleus, _ in _chosen(candidates):
                whole = _sample(root, field, nucleus.label)
                cutter = cutters.setdefault(field.image, Cutter(whole))
                cutter.nuclei.append(nucleus)
                origin = f"{whole.origin}#{nucleus.x},{nucleus.y}"
                yield replace(
                    whole, origin=origin, image=partial(cutter.tile, nucleus), container=field.image
                )

    def caveats(self, samples: Sequence[Sample]) -> Sequence[str]:
        return _copy_caveats(self.name, samples)


@register("nucls-fields")
class Fields(Dataset):
    """NuCLS: fields of breast cancer, labelled by their commonest kind of nucleus."""

    info = INFO

    def samples(self, root: Path) -> Iterator[Sample]:
        for field in read_fields(root):
            for label, count in Counter(nucleus.label for nucleus in field.nuclei).items():
                if 100 * count >= MAJORITY_PERCENT * len(field.nuclei):
                    yield _sample(root, field, label)

    def caveats(self, samples: Sequence[Sample]) -> Sequence[str]:
        derived = (
            f"{self.name}: the label is derived, not a pathologist's. It is the class that has at least "
            f"{MAJORITY_PERCENT}% of a field's tumour, lymphocyte and stromal nuclei."
        )
        return [derived, *_copy_caveats(self.name, samples)]


class Candidate(NamedTuple):
    field: Field
    nucleus: Nucleus
    scale: float
    """Pixels of the picture for each pixel of the slide."""

    def is_near(self, other: "Candidate") -> bool:
        """Measured on the slide, since fields overlap and may show one nucleus twice."""
        if self.field.slide != other.field.slide:
            return False
        across = (self.field.box[0] - other.field.box[0]) * self.scale + self.nucleus.x - other.nucleus.x
        down = (self.field.box[1] - other.field.box[1]) * self.scale + self.nucleus.y - other.nucleus.y
        return abs(across) < APART and abs(down) < APART

    def lot(self) -> bytes:
        """Its place in a shuffle that depends on no file's order, folder or format."""
        return hashlib.sha256(repr((self.field.slide, self.field.box, *self.nucleus)).encode()).digest()


def _candidates(field: Field) -> Iterator[Candidate]:
    """The nuclei whose whole tile lies within the field."""
    try:
        with Image.open(field.image) as image:
            width, height = image.size
    except (OSError, Image.DecompressionBombError) as error:
        raise BenchError(f"Cannot read {field.image} ({error}). Replace it.") from error
    left, _, right, _ = field.box
    for nucleus in field.nuclei:
        if nucleus.x > width or nucleus.y > height:
            raise BenchError(
                f"{field.table} has a nucleus outside the {width}x{height} px of {field.image}. "
                "Use the pictures at their original size."
            )
        if min(nucleus.x, nucleus.y, width - nucleus.x, height - nucleus.y) >= SIDE // 2:
            yield Candidate(field, nucleus, width / max(right - left, 1))


def _chosen(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Of one patient."""
    chosen: list[Candidate] = []
    counts = Counter[str]()
    for candidate in sorted(candidates, key=Candidate.lot):
        label = candidate.nucleus.label
        if counts[label] < MOST_OF_A_CLASS and not any(map(candidate.is_near, chosen)):
            chosen.append(candidate)
            counts[label] += 1
    return chosen


class Cutter:
    """Cuts all tiles of a field when the first is asked for, and keeps each until it has been handed out."""

    def __init__(self, field: Sample) -> None:
        self.nuclei: list[Nucleus] = []
        self._field, self._lock = field, Lock()
        self._waiting: dict[Nucleus, Image.Image] = {}

    def tile(self, nucleus: Nucleus) -> Image.Image:
        with self._lock:
            if nucleus not in self._waiting:
                picture, half = load(self._field), SIDE // 2
                for one in self.nuclei:
                    self._waiting[one] = picture.crop(
                        (one.x - half, one.y - half, one.x + half, one.y + half)
                    )
            return self._waiting.pop(nucleus)


def _sample(root: Path, field: Field, label: str) -> Sample:
    origin, columns = field.image.relative_to(root).as_posix(), {"hospital": field.hospital}
    return Sample(origin, field.image, label, field.patient, slide=field.slide, columns=columns)


def _copy_caveats(name: str, samples: Sequence[Sample]) -> list[str]:
    first = samples[0].container or samples[0].image
    assert isinstance(first, Path)
    pictures = list(images_in(first.parent))
    differences = []
    if endings := {picture.suffix.lower() for picture in pictures} - {".png"}:
        is_jpeg = endings & {".jpg", ".jpeg"}
        differences.append("re-encoded from PNG to JPEG" if is_jpeg else "re-encoded from PNG")
    if len(pictures) != ORIGINAL_FIELDS:
        differences.append(f"with {len(pictures):,} fields where the original has {ORIGINAL_FIELDS:,}")
    return [f"{name}: a copy {', '.join(differences)}. {NOT_THE_ARCHIVE}"] if differences else []
