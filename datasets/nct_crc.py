"""NCT-CRC-HE-100K for training, with CRC-VAL-HE-7K, from other patients, as its test part."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench import Archive, BenchError, Dataset, DatasetInfo, Download, Sample, register
from bench.tiles.folders import SPLITS, images_in, innermost, named_folders

from .zenodo import zenodo

RECORD = 1214456
NORMALISED = zenodo(RECORD, "NCT-CRC-HE-100K.zip", "md5:6fd702d11df6292bc054397ae038a464", 11_690_284_003)
RAW = zenodo(RECORD, "NCT-CRC-HE-100K-NONORM.zip", "md5:035777cf327776a71a05c95da6d6325f", 11_726_652_899)
TEST = zenodo(RECORD, "CRC-VAL-HE-7K.zip", "md5:2fd1651b4f94ebd818ebf90ad2b6ce06", 800_276_929)
ORIGINAL_TILES = {"train": 100_000, "test": 7_180}


def _info(training: Download) -> DatasetInfo:
    return DatasetInfo(
        disease="colorectal cancer",
        organ="colon",
        microns_per_pixel=0.5,
        cohort="nct-crc",
        classes=("ADI", "BACK", "DEB", "LYM", "MUC", "MUS", "NORM", "STR", "TUM"),
        licence="CC BY 4.0",
        citation="Kather, Halama and Marx, 2018, doi:10.5281/zenodo.1214456; "
        "Kather et al., PLOS Medicine 16(1):e1002730, 2019",
        layout=f"{Path(training.name).stem}/ and {Path(TEST.name).stem}/, each with its class folders",
        archive=Archive(folder="nct-crc", files=(training, TEST), unpacked=16_300_000_000),
    )


@register("nct-crc")
class NctCrc(Dataset):
    """NCT-CRC-HE-100K: nine tissue types in colorectal cancer, stain-normalised; tested on CRC-VAL-HE-7K."""

    info = _info(NORMALISED)

    def samples(self, root: Path) -> Iterator[Sample]:
        assert self.info.archive
        for split, download in zip(ORIGINAL_TILES, self.info.archive.files, strict=True):
            stem = Path(download.name).stem
            if not (part := innermost(root, stem)) or not any(images_in(part)):
                raise BenchError(f"{root} has no images in {stem}/. It should hold {self.info.layout}.")
            for label, folder in named_folders(part, self.info.classes):
                for path in images_in(folder):
                    yield Sample(path.relative_to(root).as_posix(), path, label, split=SPLITS[split])

    def caveats(self, samples: Sequence[Sample]) -> Sequence[str]:
        counts = Counter(str(sample.split) for sample in samples)
        if counts == ORIGINAL_TILES and all(sample.origin.lower().endswith(".tif") for sample in samples):
            return ()
        return [
            f"{self.name}: a copy with {counts['train']:,} and {counts['test']:,} tiles, where the original "
            "has 100,000 and 7,180 as TIFF. Scores on it are not comparable with published ones."
        ]


@register("nct-crc-nonorm")
class NctCrcRaw(NctCrc):
    """NCT-CRC-HE-100K-NONORM: training tiles without stain normalisation; tested on CRC-VAL-HE-7K."""

    info = _info(RAW)

    def caveats(self, samples: Sequence[Sample]) -> Sequence[str]:
        shift = (
            f"{self.name}: the test tiles exist only stain-normalised, so its scores include a stain shift."
        )
        return [*super().caveats(samples), shift]
