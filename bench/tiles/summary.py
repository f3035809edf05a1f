"""What `bench data info` reports, and its contact sheet with a row of tiles for each class."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps
from PIL.PngImagePlugin import PngInfo

from bench.errors import BenchError
from bench.interfaces.dataset import Dataset, DatasetInfo, Sample
from bench.interfaces.settings import Settings
from bench.outputs import Outputs
from bench.registry import DATASETS
from bench.storage import Place
from bench.tiles.catalogue import open_dataset
from bench.tiles.drawn import MAKER
from bench.tiles.hospitals import HOSPITAL, go_together, score_by_hospital_alone
from bench.tiles.images import load
from bench.tiles.manifest import UNLABELLED, Manifest
from bench.tiles.overlap import copies_of_test
from bench.tiles.registrations import dataset_files
from bench.tiles.scale import alike, stated_mpp

FILES_FOR_SCALE = 15
SIDE, GAP, CAPTION = 112, 4, 22
COLUMNS, MOST_CLASSES, POOL_ROWS = 10, 100, 5


class DatasetSummary(Settings):
    name: str
    tiles: int
    classes: dict[str, int]
    unlabelled: int
    splits: dict[str, int]
    classes_by_split: dict[str, dict[str, int]]
    groups: int | None
    classes_in_one_group: tuple[str, ...]
    """All tiles of such a class are of one patient or slide, so it is never both trained and tested on."""
    classes_by_hospital: dict[str, dict[str, int]]
    score_by_hospital_alone: float | None
    """The balanced accuracy of a guess from the hospital, if that is far above chance."""
    columns: dict[str, int]
    """Its other columns, each with the number of different values."""
    duplicates: int
    """Tiles that are copies of another, also flipped, turned or saved again."""
    duplicates_across_splits: int
    """Pictures that occur in more than one split."""
    copies_of_test_tiles: int
    """Training tiles that are copies of a test tile. Runs leave them out."""
    sizes: dict[str, dict[str, int]]
    """By class, with "" for no label: how many images have each WIDTHxHEIGHT, the commonest first."""
    microns_per_pixel: float | None
    """As the dataset gives it, or else as a sample of its files state alike."""
    question: str | None
    """What has to be said about its ids before it is scored, or pretrained on beside a related target."""
    fingerprint: str
    caveats: tuple[str, ...]
    info: DatasetInfo


def describe_dataset(name: str | type[Dataset]) -> DatasetSummary:
    opened = open_dataset(DATASETS.get(name))
    manifest = opened.manifest
    parts = {
        split or "unassigned": manifest.labels[manifest.splits == split]
        for split in ("train", "val", "test", "")
        if split in manifest.splits
    }
    numbered = list(enumerate(manifest.classes))
    splits_of_picture = Counter(copy for copy, _ in set(zip(manifest.copies, manifest.splits, strict=True)))
    hospitals = _classes_by_hospital(manifest)
    counts = np.array([list(counts.values()) for counts in hospitals.values()], np.int64, ndmin=2)
    return DatasetSummary(
        name=opened.dataset.name,
        tiles=len(manifest),
        classes={label: int((manifest.labels == number).sum()) for number, label in numbered},
        unlabelled=int((manifest.labels == UNLABELLED).sum()),
        splits={split: len(labels) for split, labels in parts.items()},
        classes_by_split={
            split: {label: int((labels == number).sum()) for number, label in numbered}
            for split, labels in parts.items()
        },
        groups=len(np.unique(manifest.group_numbers)) if manifest.is_grouped else None,
        classes_in_one_group=_classes_in_one_group(manifest),
        classes_by_hospital=hospitals,
        score_by_hospital_alone=score_by_hospital_alone(counts) if go_together(counts) else None,
        columns={name: len(set(manifest.column(name).tolist()) - {""}) for name in manifest.columns},
        duplicates=len(manifest) - len(splits_of_picture),
        duplicates_across_splits=sum(count > 1 for count in splits_of_picture.values()),
        copies_of_test_tiles=int(copies_of_test(manifest).sum()),
        sizes=_sizes(manifest),
        microns_per_pixel=opened.dataset.info.microns_per_pixel or _stated_mpp(opened.samples),
        question=opened.question,
        fingerprint=manifest.fingerprint,
        caveats=opened.caveats,
        info=opened.dataset.info,
    )


def _stated_mpp(samples: Sequence[Sample]) -> float | None:
    files = [
        one.image for one in samples[:: 1 + len(samples) // FILES_FOR_SCALE] if isinstance(one.image, Path)
    ]
    with suppress(BenchError):  # pixels that are not square have no one scale
        stated = sorted(stated_mpp(file) or 0 for file in files)
        if stated and stated[0] and alike(stated[0], stated[-1]):
            return stated[len(stated) // 2]
    return None


def _classes_in_one_group(manifest: Manifest) -> tuple[str, ...]:
    if not manifest.is_grouped:
        return ()
    return tuple(
        label
        for number, label in enumerate(manifest.classes)
        if len(np.unique(manifest.group_numbers[manifest.labels == number])) == 1
    )


def _classes_by_hospital(manifest: Manifest) -> dict[str, dict[str, int]]:
    if not manifest.has_column(HOSPITAL):
        return {}
    hospitals, found = manifest.column(HOSPITAL), {}
    for name in sorted(set(hospitals.tolist()) - {""}):
        counts = Counter(manifest.labels[hospitals == name].tolist())
        found[name] = {label: counts[number] for number, label in enumerate(manifest.classes)}
    return found


def _sizes(manifest: Manifest) -> dict[str, dict[str, int]]:
    if manifest.sizes is None:
        return {}
    sizes = {}
    for number in np.unique(manifest.labels):
        counts = Counter(map(tuple, manifest.sizes[manifest.labels == number].tolist()))
        label = "" if number == UNLABELLED else manifest.classes[number]
        sizes[label] = {f"{width}x{height}": count for (width, height), count in counts.most_common()}
    return sizes


def write_contact_sheet(name: str | type[Dataset], path: Place, *, overwrite: bool = False) -> Path:
    """Shows the first tiles in the order of their pixel hashes, which is as good as a random sample."""
    file, opened = Path(path).expanduser(), open_dataset(DATASETS.get(name))
    if file.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise BenchError(f"A contact sheet is a picture. Give {file} the ending .png or .jpg.")
    if not opened.samples:
        raise BenchError(f"The images of {opened.dataset.name} are no longer in {opened.root}. Add it again.")
    manifest, by_origin = opened.manifest, {sample.origin: sample for sample in opened.samples}
    strips = []
    for number, label in [*enumerate(manifest.classes[:MOST_CLASSES]), (UNLABELLED, "No label")]:
        origins = manifest.origins[manifest.labels == number]
        shown = origins[: COLUMNS * (1 if manifest.classes else POOL_ROWS)]
        if len(shown):
            strips.append(_strip(f"{label}: {len(origins):,}", [load(by_origin[origin]) for origin in shown]))
    sheet, kind = Image.fromarray(np.vstack(strips)), Image.registered_extensions()[file.suffix.lower()]

    def looks_the_same(other: Path) -> bool:
        sheet.save(encoded := BytesIO(), kind)
        with suppress(OSError), Image.open(other) as old, Image.open(encoded) as new:
            return old.size == new.size and old.tobytes() == new.tobytes()
        return False

    outputs = Outputs("data info", opened.dataset.name, overwrite, looks_the_same)
    images = (sample.image for sample in opened.samples if isinstance(sample.image, Path))
    outputs.claim([file], chain(images, dataset_files([file])))
    (tags := PngInfo()).add_text("Software", MAKER)
    with outputs.writing(file) as temporary:
        sheet.save(temporary, kind, pnginfo=tags, comment=MAKER)
    return file


def _strip(caption: str, images: list[Image.Image]) -> NDArray[np.uint8]:
    step, rows = SIDE + GAP, -(-len(images) // COLUMNS)
    strip = Image.new("RGB", (GAP + COLUMNS * step, CAPTION + rows * step), "white")
    ImageDraw.Draw(strip).text((GAP, 3), caption, fill="black", font_size=14)
    for place, image in enumerate(images):
        row, column = divmod(place, COLUMNS)
        strip.paste(ImageOps.contain(image, (SIDE, SIDE)), (GAP + column * step, CAPTION + row * step))
    return np.asarray(strip)
