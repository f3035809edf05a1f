"""BreakHis: microscope photographs of breast tumours at four magnifications."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

from bench import Archive, BenchError, Dataset, DatasetInfo, Download, Sample, register
from bench.tiles.folders import images_in

SUBTYPES = {
    "B_A": "adenosis",
    "B_F": "fibroadenoma",
    "B_PT": "phyllodes_tumor",
    "B_TA": "tubular_adenoma",
    "M_DC": "ductal_carcinoma",
    "M_LC": "lobular_carcinoma",
    "M_MC": "mucinous_carcinoma",
    "M_PC": "papillary_carcinoma",
}
KINDS = {"B": "benign", "M": "malignant"}
# The case leaves out the subtype and the letters after the number: one patient is filed under several.
NAME = re.compile(rf"SOB_(?P<code>{'|'.join(SUBTYPES)})-(?P<case>\d\d-\d+)[A-Z]*-(?P<power>\d+)-\d+")
ORIGINAL_IMAGES = {40: 1995, 100: 2081, 200: 2013, 400: 1820}
DOWNLOAD = Download(
    name="BreaKHis_v1.tar.gz",
    url="https://www.inf.ufpr.br/vri/databases/BreaKHis_v1.tar.gz",
    checksum="sha256:d118014cf8a58f6d1fc4571e55efb523c932c85cfba2fb05627e455fc40bd640",
    size=4_273_561_758,
)


@register("breakhis")
class BreakHis(Dataset):
    """BreakHis at 400X: eight subtypes of breast tumour, from 70 cases."""

    magnification: ClassVar[int] = 400
    info = DatasetInfo(
        disease="breast cancer",
        organ="breast",
        microns_per_pixel=None,
        classes=tuple(SUBTYPES.values()),
        licence="Non-commercial research only (its page also shows a CC BY 4.0 badge)",
        citation="Spanhol et al., IEEE TBME 63(7):1455-1462, 2016, doi:10.1109/TBME.2015.2496264",
        group_kind="case",
        cohort="breakhis",
        layout="the images at any depth, with names such as SOB_B_F-14-9133-400-001.png",
        archive=Archive(folder="breakhis", files=(DOWNLOAD,), unpacked=4_400_000_000),
    )

    def label(self, code: str) -> str:
        return SUBTYPES[code]

    def samples(self, root: Path) -> Iterator[Sample]:
        seen: dict[str, Path] = {}
        for path in images_in(root):
            if not (name := NAME.fullmatch(path.stem.upper())):
                raise BenchError(
                    f"{path} does not tell its subtype and case. Restore its name or move it away."
                )
            if (first := seen.setdefault(name[0], path)) != path:
                raise BenchError(
                    f"{first} and {path} are the same image. Give a folder that holds each once."
                )
            if int(name["power"]) == self.magnification:
                yield Sample(path.relative_to(root).as_posix(), path, self.label(name["code"]), name["case"])

    def caveats(self, samples: Sequence[Sample]) -> Sequence[str]:
        original = ORIGINAL_IMAGES[self.magnification]
        copy = f"{self.name}: a copy with {len(samples):,} images where the original has {original:,}."
        split = (
            f"{self.name}: split by case number, not by the official folds, which put cases on both sides."
        )
        return [split] if len(samples) == original else [copy, split]


@register("breakhis-binary")
class Binary(BreakHis):
    """BreakHis at 400X: benign or malignant."""

    info = BreakHis.info.model_copy(update={"classes": tuple(KINDS.values())})

    def label(self, code: str) -> str:
        return KINDS[code[0]]


@register("breakhis-200x")
class BreakHis200(BreakHis):
    """BreakHis at 200X, eight classes."""

    magnification = 200


@register("breakhis-200x-binary")
class Binary200(Binary):
    """BreakHis at 200X, two classes."""

    magnification = 200


@register("breakhis-100x")
class BreakHis100(BreakHis):
    """BreakHis at 100X, eight classes."""

    magnification = 100


@register("breakhis-100x-binary")
class Binary100(Binary):
    """BreakHis at 100X, two classes."""

    magnification = 100


@register("breakhis-40x")
class BreakHis40(BreakHis):
    """BreakHis at 40X, eight classes."""

    magnification = 40


@register("breakhis-40x-binary")
class Binary40(Binary):
    """BreakHis at 40X, two classes."""

    magnification = 40
