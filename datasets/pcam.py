"""PatchCamelyon, from its HDF5 files or from a copy as image folders."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from bench import Archive, BenchError, Dataset, DatasetInfo, Sample, register
from bench.errors import some
from bench.tiles.folders import SPLITS, images_in, innermost, named_folders
from bench.tiles.ids import slide_name
from bench.tiles.tables import read_table

from .zenodo import NOT_THE_ARCHIVE, zenodo

ORIGINAL_TILES = 327_680
PREFIX = "camelyonpatch_level_2_split_"
CLASSES = ("normal", "tumor")
PARTS = ("train", "valid", "test")
# The dataset's own README has the md5 sums of valid and test the wrong way round.
FILES = (
    ("train_x.h5.gz", "sha256:d619e741468a7ab35c7e4a75e6821b7e7e6c9411705d45708f2a0efc8960656c", 6421353462),
    ("train_y.h5.gz", "sha256:b74126d2c01b20d3661f9b46765d29cf4e4fba6faba29c8e0d09d406331ab75a", 21378),
    ("valid_x.h5.gz", "sha256:f82ee1670d027b4ec388048d9eabc2186b77c009655dae76d624c0ecb053ccb2", 805965320),
    ("valid_y.h5.gz", "sha256:ce1ae30f08feb468447971cfd0472e7becd0ad96d877c64120c72571439ae48c", 3038),
    ("test_x.h5.gz", "sha256:79174c2201ad521602a5888be8f36ee10875f37403dd3f2086caf2182ef87245", 800875929),
    ("test_y.h5.gz", "sha256:0a522005fccc8bbd04c5a117bfaf81d8da2676f03a29d7499f71d0a0bd6068ef", 3040),
    ("train_meta.csv", "md5:5a3dd671e465cfd74b5b822125e65b0a", None),
    ("valid_meta.csv", "md5:67589e00a4a37ec317f2d1932c7502ca", None),
    ("test_meta.csv", "md5:3455fd69135b66734e1008f3af684566", None),
)


@register("pcam")
class PatchCamelyon(Dataset):
    """PatchCamelyon: lymph-node tiles with and without breast cancer metastases."""

    info = DatasetInfo(
        disease="breast cancer",
        organ="lymph node",
        microns_per_pixel=0.97,
        classes=CLASSES,
        licence="CC0",
        citation="Veeling et al., MICCAI 2018, doi:10.1007/978-3-030-00934-2_24; "
        "Ehteshami Bejnordi et al., JAMA 318(22), 2017, doi:10.1001/jama.2017.14585",
        group_kind="slide",
        cohort="camelyon16",
        layout=f"the {PREFIX}* files, or train/ and test/, each with normal/ and tumor/",
        archive=Archive(
            folder="pcam",
            files=tuple(zenodo(2546921, PREFIX + name, checksum, size) for name, checksum, size in FILES),
            unpacked=9_100_000_000,
        ),
    )

    def samples(self, root: Path) -> Sequence[Sample]:
        folder = innermost(root, "pcam") or root  # torchvision adds this level
        if any(folder.glob(f"{PREFIX}*.h5*")):
            return list(original(folder, PARTS, with_slides=any(folder.glob(f"{PREFIX}*_meta.csv"))))
        samples = [
            Sample(path.relative_to(root).as_posix(), path, label, split=SPLITS[split])
            for split, part in named_folders(folder, list(SPLITS))
            for label, inner in named_folders(part, self.info.classes)
            for path in images_in(inner)
        ]
        # The copies have no slide ids, so only the official split keeps slides apart.
        if samples and (missing := {"train", "test"} - {sample.split for sample in samples}):
            raise BenchError(f"{root} has no {min(missing)} images. It should hold {self.info.layout}.")
        return samples

    def caveats(self, samples: Sequence[Sample]) -> Sequence[str]:
        if samples[0].container and len(samples) == ORIGINAL_TILES:
            return ()
        lossy = any(sample.origin.lower().endswith((".jpg", ".jpeg")) for sample in samples)
        kind = "" if samples[0].container else f" as {'JPEG' if lossy else 'image'} files"
        size = f"{len(samples):,} tiles where the original has {ORIGINAL_TILES:,}"
        return [f"pcam: a copy{kind}, with {size}. {NOT_THE_ARCHIVE}"]


def original(folder: Path, parts: Sequence[str], *, with_slides: bool) -> Iterator[Sample]:
    """From the HDF5 files."""
    endings = ("x.h5", "y.h5", "meta.csv") if with_slides else ("x.h5", "y.h5")
    names = [f"{PREFIX}{part}_{ending}" for part in parts for ending in endings]
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise BenchError(f"{folder} lacks {some(missing)}. Put them there, and unpack any .gz file.")
    for part in parts:
        x, y, meta = (folder / f"{PREFIX}{part}_{ending}" for ending in ("x.h5", "y.h5", "meta.csv"))
        tiles, labels = array(x, "x"), array(y, "y")[:].ravel().tolist()
        slides = _slides(meta) if with_slides else [None] * len(labels)
        if not len(tiles) == len(labels) == len(slides) or set(labels) - {0, 1}:
            raise BenchError(f"The {part} files in {folder} do not belong together. Fetch them again.")
        for row, (label, slide) in enumerate(zip(labels, slides, strict=True)):
            image = partial(_picture, tiles, row)
            yield Sample(f"{part}/{row}", image, CLASSES[label], slide, SPLITS[part], x)


def slide_id(name: str) -> str:
    """As Camelyon16 names it: `camelyon16_train_tumor_104` is `tumor_104`."""
    return re.sub(r"^camelyon16_(train_)?", "", slide_name(name))


def array(path: Path, key: str) -> Any:
    import h5py

    try:
        return h5py.File(path, "r", locking=False)[key]
    except (OSError, KeyError) as error:
        raise BenchError(f"Cannot read '{key}' from {path} ({error}). Fetch it again.") from error


def _picture(tiles: Any, row: int) -> Image.Image:
    return Image.fromarray(tiles[row])


def _slides(meta: Path) -> Sequence[str | None]:
    return [slide_id(row.cells["wsi"]) for row in read_table(meta, "wsi")]
