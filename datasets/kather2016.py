"""Kather et al.'s 2016 collection of textures in colorectal cancer histology."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from bench import Archive, BenchError, Dataset, DatasetInfo, Sample, register
from bench.interfaces.dataset import Part
from bench.tiles.folders import images_in, innermost, named_folders

from .zenodo import NOT_THE_ARCHIVE, zenodo

# For where it is the source. EMPTY occurs on two slides only; with these three, both sides have every class.
TEST_SLIDES = frozenset({"07", "09", "10"})
ORIGINAL_TILES = 5000
STEM = "Kather_texture_2016_image_tiles_5000"
SHA256 = "936d0b95ae0f04f1f7b18a2b7e8c55776c3e887d102f645bcee752d1a6626a32"


@register("kather2016")
class Kather2016(Dataset):
    """Kather 2016: eight tissue types in colorectal cancer, from ten slides."""

    info = DatasetInfo(
        disease="colorectal cancer",
        organ="colon",
        microns_per_pixel=0.495,
        classes=(
            "01_TUMOR",
            "02_STROMA",
            "03_COMPLEX",
            "04_LYMPHO",
            "05_DEBRIS",
            "06_MUCOSA",
            "07_ADIPOSE",
            "08_EMPTY",
        ),
        licence="CC BY 4.0",
        citation="Kather et al., Scientific Reports 6:27988, 2016, doi:10.1038/srep27988",
        group_kind="slide",
        official_split=False,
        layout="the class folders 01_TUMOR to 08_EMPTY, with the original file names",
        archive=Archive(
            folder="kather2016",
            files=(zenodo(53169, f"{STEM}.zip", f"sha256:{SHA256}", 258_098_431),),
            unpacked=340_000_000,
        ),
    )

    def samples(self, root: Path) -> Iterator[Sample]:
        for label, folder in named_folders(innermost(root, STEM) or root, self.info.classes):
            for path in images_in(folder):
                slide = re.search(r"CRC-Prim-HE-(\d\d)", path.name, re.IGNORECASE)
                if not slide:
                    raise BenchError(f"{path} lacks CRC-Prim-HE-NN, which tells its slide. Restore its name.")
                split: Part = "test" if slide[1] in TEST_SLIDES else "train"
                yield Sample(path.relative_to(root).as_posix(), path, label, slide[1], split)

    def caveats(self, samples: Sequence[Sample]) -> Sequence[str]:
        differences = []
        if endings := {PurePosixPath(sample.origin).suffix.lower() for sample in samples} - {".tif"}:
            is_jpeg = endings & {".jpg", ".jpeg"}
            differences.append("re-encoded from TIFF to JPEG" if is_jpeg else "re-encoded from TIFF")
        if len(samples) != ORIGINAL_TILES:
            differences.append(f"with {len(samples):,} tiles where the original has {ORIGINAL_TILES:,}")
        return [f"kather2016: a copy {', '.join(differences)}. {NOT_THE_ARCHIVE}"] if differences else []
