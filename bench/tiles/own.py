"""A lab's own folder or table as a dataset, under a name of its choosing."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from bench.errors import BenchError, some
from bench.interfaces.dataset import Dataset, DatasetInfo, Sample
from bench.interfaces.settings import Settings
from bench.progress import note
from bench.storage import home, read_versioned, write_text
from bench.tiles.own_reading import Reading, settle

FORMAT = 1
COHORT = "own"
"""Unless told otherwise, one patient or slide id means the same in all of a lab's datasets."""


class Description(Settings):
    """How the data was read when it was added."""

    format: int = FORMAT
    reading: Reading
    info: DatasetInfo


class OwnDataset(Dataset):
    """Your own data."""

    description: ClassVar[Description]

    def samples(self, root: Path) -> Sequence[Sample]:
        samples = self.description.reading.samples(root)
        if new := {sample.label for sample in samples} - {None, *self.info.classes}:
            raise BenchError(
                f"{self.name} has changed since it was added: new labels {some(sorted(map(str, new)))}. "
                f"Run `bench data add {self.name} PATH` to use it as it is now."
            )
        return samples


class Options(NamedTuple):
    """Named as their flags are."""

    group: str | None
    patients: str | None
    disease: str | None
    cohort: str | None


def with_earlier(name: str, given: Options) -> Options:
    """Or adding changed data again would drop its patients, and put one on both sides of a split."""
    try:
        before = recall(name).description
    except (FileNotFoundError, BenchError):
        return given
    cohort = None if before.info.cohort == COHORT else before.info.cohort
    earlier = Options(before.reading.group_pattern, before.reading.patients, before.info.disease, cohort)
    kept = {flag: value for flag, value in earlier._asdict().items() if value and not getattr(given, flag)}
    if kept:
        flags = " ".join(f"--{flag} {value}" for flag, value in kept.items())
        note(f"Keeping {flags} from when {name} was added. To start afresh, run `bench data remove {name}`.")
    return given._replace(**kept)


def describe(
    name: str, path: Path, reading: Reading, disease: str | None, cohort: str | None
) -> tuple[type[OwnDataset], Path]:
    """The dataset at `path`, and its root."""
    root, reading, group_kind = settle(path, reading)
    samples = reading.samples(root)
    info = DatasetInfo(
        disease=disease,
        organ=None,
        microns_per_pixel=None,
        classes=tuple(sorted({sample.label for sample in samples if sample.label})),
        licence="",
        citation="",
        group_kind=group_kind,
        cohort=(cohort or COHORT).lower(),
        layout="class folders, a pool of images, or a table of them",
    )
    return _dataset(name, Description(reading=reading, info=info)), root


def remember(dataset: type[OwnDataset]) -> None:
    write_text(_folder() / f"{dataset.name}.json", dataset.description.model_dump_json(indent=1))


def forget(name: str) -> None:
    (_folder() / f"{name}.json").unlink(missing_ok=True)


def names() -> list[str]:
    return sorted(file.stem for file in _folder().glob("*.json"))


def recall(name: str) -> type[OwnDataset]:
    file = _folder() / f"{name}.json"
    try:
        return _dataset(name, Description.model_validate(read_versioned(file, FORMAT)))
    except ValueError as error:
        raise BenchError(f"The registration {file} is damaged. Run `bench data add {name} PATH`.") from error


def _folder() -> Path:
    return home() / "datasets" / "own"


def _dataset(name: str, description: Description) -> type[OwnDataset]:
    body = {"name": name, "info": description.info, "description": description, "__doc__": OwnDataset.__doc__}
    return type(OwnDataset.__name__, (OwnDataset,), body)
