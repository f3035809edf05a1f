"""PatchCamelyon, from a copy as image folders."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from bench import BenchError, Dataset, DatasetInfo, Sample, register
from bench.interfaces.dataset import Split
from bench.tiles.folders import images_in, named_folders

SPLITS: dict[str, Split] = {
    "train": "train",
    "valid": "val",
    "val": "val",
    "validation": "val",
    "test": "test",
}
ORIGINAL_TILES = 327_680


@register("pcam")
class PatchCamelyon(Dataset):
    """PatchCamelyon: lymph-node tiles with and without breast cancer metastases."""

    info = DatasetInfo(
        disease="breast cancer",
        organ="lymph node",
        microns_per_pixel=0.97,
        classes=("normal", "tumor"),
        licence="CC0",
        citation="Veeling et al., MICCAI 2018, doi:10.1007/978-3-030-00934-2_24; "
        "Ehteshami Bejnordi et al., JAMA 318(22), 2017, doi:10.1001/jama.2017.14585",
        group_kind="slide",
        cohort="camelyon16",
        layout="train/ and test/, each with normal/ and tumor/",
    )

    def samples(self, root: Path) -> Iterator[Sample]:
        samples = [
            Sample(path.relative_to(root).as_posix(), path, label, split=SPLITS[split])
            for split, part in named_folders(root, list(SPLITS))
            for label, folder in named_folders(part, self.info.classes)
            for path in images_in(folder)
        ]
        # The copies have no slide ids, so only the official split keeps slides apart.
        if samples and (missing := {"train", "test"} - {sample.split for sample in samples}):
            raise BenchError(f"{root} has no {min(missing)} images. It should hold {self.info.layout}.")
        return iter(samples)

    def caveats(self, samples: Sequence[Sample]) -> Sequence[str]:
        return [
            f"pcam: a copy as image files, with {len(samples):,} tiles where the original has "
            f"{ORIGINAL_TILES:,}. Scores on it are not comparable with published ones."
        ]
