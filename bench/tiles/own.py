"""A lab's own folder or table as a dataset, under a name of its choosing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from bench.errors import BenchError, some
from bench.interfaces.dataset import Dataset, DatasetInfo, Sample
from bench.interfaces.settings import Settings
from bench.progress import note
from bench.storage import home, read_versioned, write_text
from bench.tiles import own_folders, own_tables
from bench.tiles.folders import entries

FORMAT = 1
MANIFEST = "manifest.csv"
"""A folder that has this table, as `bench tile` writes it, is read through it."""
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
COHORT = "own"
"""Unless told otherwise, one patient or slide id means the same in all of a lab's datasets."""


class Description(Settings):
    """How the data was read when it was added."""

    format: int = FORMAT
    labelled: bool
    group_pattern: str | None
    info: DatasetInfo


class OwnDataset(Dataset):
    """Your own data."""

    description: ClassVar[Description]

    def samples(self, root: Path) -> Sequence[Sample]:
        samples = _read(root, self.description.labelled, self.description.group_pattern)
        if new := {sample.label for sample in samples} - {None, *self.info.classes}:
            raise BenchError(
                f"{self.name} has changed since it was added: new labels {some(sorted(map(str, new)))}. "
                f"Run `bench data add {self.name} PATH` to use it as it is now."
            )
        return samples


def describe(
    name: str,
    path: Path,
    labelled: bool | None,
    group_pattern: str | None,
    disease: str | None,
    cohort: str | None,
) -> tuple[type[OwnDataset], Path]:
    """The dataset at `path`, and its root. Notes say how it is read, since a wrong reading gives no error."""
    if (path / MANIFEST).is_file():
        path /= MANIFEST
    group_kind = "group"
    if path.is_dir():
        labelled = own_folders.has_classes(path) if labelled is None else labelled
        note(
            "Its folders are read as classes. If they are not, add it again with --unlabelled."
            if labelled
            else "It is read as an unlabelled pool. If its folders are classes, add it again with --labelled."
        )
        if tables := [file.name for file in entries(path) if file.suffix.lower() in (".csv", ".tsv")]:
            note(f"{some(tables)} is not read. To take labels and groups from a table, give its path.")
    elif path.suffix.lower() in TABLE_SUFFIXES:
        columns = own_tables.read_samples(path)[1]
        if unread := [heading for heading, role in columns.items() if role is None]:
            note(f"Columns that are not read: {some(unread, 20)}.")
        for heading, role in columns.items():
            if role not in (None, heading):
                note(f"The column {heading} is read as the {role}.")
            if role == "group" and (kind := re.match("patient|case|subject|slide", heading)):
                group_kind = kind[0]
    else:
        raise BenchError(f"{path} is neither a folder nor a CSV or TSV file. Save a sheet as 'CSV UTF-8'.")
    samples = _read(path, labelled is not False, group_pattern)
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
    description = Description(labelled=labelled is not False, group_pattern=group_pattern, info=info)
    return _dataset(name, description), path


def remember(dataset: type[OwnDataset]) -> None:
    write_text(_folder() / f"{dataset.name}.json", dataset.description.model_dump_json(indent=1))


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


def _read(root: Path, labelled: bool, group_pattern: str | None) -> list[Sample]:
    samples = (
        list(own_folders.read_samples(root, labelled)) if root.is_dir() else own_tables.read_samples(root)[0]
    )
    if group_pattern:
        samples = [replace(sample, group=_group(group_pattern, sample.origin)) for sample in samples]
    labels = _spellings("label", (sample.label for sample in samples if labelled))
    groups = _spellings("group", (sample.group for sample in samples))
    return [
        replace(sample, label=labels.get(sample.label), group=groups.get(sample.group)) for sample in samples
    ]


def _group(pattern: str, origin: str) -> str:
    try:
        found = re.search(pattern, origin)
    except re.error as error:
        raise BenchError(f"--group {pattern} is no regular expression: {error}. Mend it.") from error
    if not found or not (group := found[min(1, found.re.groups)]):
        raise BenchError(f"--group {pattern} finds nothing in {origin}. It must match every image's path.")
    return group


def _spellings(role: str, values: Iterable[str | None]) -> dict[str | None, str]:
    """Values that differ only in letter case or spacing are one, spelt as most of them are."""
    counts = Counter(value for value in values if value)
    chosen: dict[str, str] = {}
    spelling: dict[str | None, str] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        tidy = " ".join(unicodedata.normalize("NFC", value).split())
        spelling[value] = chosen.setdefault(tidy.casefold(), tidy)
    if merged := [f"'{value}' as '{tidy}'" for value, tidy in spelling.items() if value != tidy]:
        note(f"Reading the {role} {some(merged)}.")
    return spelling
