"""Which of Camelyon16's files is which, in the S3 layout and in the older one."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from bench import BenchError, Download
from bench.archives import unpack
from bench.errors import some
from bench.tiles.folders import files_in
from bench.tiles.sheets import read_cells

BUCKET = "https://camelyon-dataset.s3.us-west-2.amazonaws.com/CAMELYON16/"
SLIDE = r"(?:normal|tumor|test)_\d{3}"
WITHDRAWN = ("normal_086", "test_049")
"""The first was mislabelled and became tumor_111; the second repeats another slide."""


def in_bucket(name: str, checksum: str) -> Download:
    return Download(name=name, url=BUCKET + name, checksum=checksum)


CHECKSUMS = in_bucket(
    "checksums.md5", "sha256:5e4a4efe198cd0427d32f000c7f556f52fbf7f8a422d5210a7c1e5a12ab4ce08"
)
REFERENCE = in_bucket(
    "evaluation/reference.csv", "sha256:12c526868219a5c54931ac052057c6e9ad05df3b67d2b5dadf22ec8aa764601c"
)


def listed(checksums: Path, folder: str, suffix: str) -> dict[str, Download]:
    """By slide, the files of one of the bucket's folders."""
    line = rf"^([0-9a-f]{{32}}) +\*?(?:\S*/)?({folder}/({SLIDE})\.{suffix})\s*$"
    found = re.findall(line, checksums.read_text("utf-8"), re.MULTILINE)
    return {slide: in_bucket(name, f"md5:{md5}") for md5, name, slide in found if slide not in WITHDRAWN}


def on_disk(root: Path, scratch: Path) -> tuple[dict[str, Path], dict[str, Path], list[Path]]:
    """Slides and annotations by slide, and the reference tables. Zipped annotations go to `scratch`."""
    files = list(files_in(root))
    annotations: dict[str, Path] = {}
    for number, archive in enumerate(file for file in files if file.name.lower() == "lesion_annotations.zip"):
        unpack(archive, scratch / str(number))
        annotations |= _by_slide(files_in(scratch / str(number)), "xml")
    references = [file for file in files if file.name.lower() == "reference.csv"]
    return _by_slide(files, "tif"), annotations | _by_slide(files, "xml"), references


def _by_slide(files: Iterable[Path], suffix: str) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in files:
        slide = file.stem.lower()
        wanted = re.fullmatch(rf"{SLIDE}\.{suffix}", file.name.lower()) and slide not in WITHDRAWN
        if wanted and found.setdefault(slide, file) != file:
            raise BenchError(f"{found[slide]} and {file} are of one slide. Move one away.")
    return dict(sorted(found.items()))


def read_reference(path: Path) -> dict[str, bool]:
    """Whether each slide has tumour. Both formats start with the slide and its type."""
    found = {}
    for first, *rest in read_cells(path):
        if name := re.fullmatch(rf"({SLIDE})(\.tif)?", first.lower()):
            if (kind := "".join(rest[:1]).lower()) not in ("normal", "tumor"):
                raise BenchError(
                    f"{path} gives {first} the type '{kind}', not normal or tumor. Restore the file."
                )
            found[name[1]] = kind == "tumor"
    return found


def require_annotations(
    slides: Collection[str], annotated: Collection[str], references: Iterable[Path]
) -> None:
    """Every tumour slide has its outlines and no other has any. Else tumour would pass for normal tissue."""
    tumour = {slide: slide.startswith("tumor") for slide in slides if not slide.startswith("test")}
    for path in references:
        tumour = read_reference(path) | tumour
    if unknown := [slide for slide in slides if slide not in tumour]:
        raise BenchError(
            f"No reference.csv says whether {some(unknown)} has tumour. Put it beside the slides."
        )
    if missing := [f"{slide}.xml" for slide in slides if tumour[slide] and slide not in annotated]:
        raise BenchError(f"The annotations {some(missing)} are missing. Put them beside the slides.")
    if extra := [slide for slide in slides if slide in annotated and not tumour[slide]]:
        raise BenchError(
            f"{some(extra)} should have no tumour, yet has annotations. Restore the original files."
        )
