"""How a user's folder or table is read: which of the two it is, and where its labels and ids come from."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from bench.errors import BenchError, some
from bench.interfaces.dataset import Sample
from bench.interfaces.settings import Settings
from bench.progress import note
from bench.tiles import own_folders, own_tables
from bench.tiles.folders import entries
from bench.tiles.tables import tidy

MANIFEST, SUMMARY = "manifest.csv", "tiles.json"
"""As `bench tile` writes them. A folder that has the table is read through it."""
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")


class Reading(Settings):
    labelled: bool | None
    group_pattern: str | None
    patients: str | None
    """The path of a table."""

    def samples(self, root: Path) -> list[Sample]:
        labelled = self.labelled is not False
        if root.is_dir():
            samples = list(own_folders.read_samples(root, labelled))
        else:
            samples = own_tables.read_samples(root)[0]
        if pattern := self.group_pattern:
            samples = [replace(s, group=_group(pattern, s.origin), slide=s.slide or s.group) for s in samples]
        if self.patients:
            samples = _by_patient(samples, Path(self.patients))
        labels = _spellings("label", (sample.label for sample in samples if labelled))
        groups = _spellings("group", (sample.group for sample in samples))
        return [replace(s, label=labels.get(s.label), group=groups.get(s.group)) for s in samples]


def settle(path: Path, reading: Reading) -> tuple[Path, Reading, str]:
    """The root, the reading and the kind of group. Notes say what was chosen, since no error would."""
    root, kind = _through_manifest(path) if path.is_dir() else path, "group"
    if root.is_dir():
        if reading.labelled is None:
            reading = reading.model_copy(update={"labelled": own_folders.has_classes(root)})
        note(
            "Its folders are read as classes. If they are not, add it again with --unlabelled."
            if reading.labelled
            else "It is read as an unlabelled pool. If its folders are classes, add it again with --labelled."
        )
        if tables := [file.name for file in entries(root) if file.suffix.lower() in (".csv", ".tsv")]:
            note(f"{some(tables)} gives no labels here. To take them from a table, give its path.")
    elif root.suffix.lower() in TABLE_SUFFIXES:
        columns = own_tables.read_samples(root)[1]
        if unread := [heading for heading, role in columns.items() if role is None]:
            note(f"Columns that are not read: {some(unread, 20)}.")
        for heading, role in columns.items():
            if role not in (None, heading) and not reading.patients:
                note(f"The column {heading} is read as the {role}.")
            if role == "group" and not reading.group_pattern:
                kind = (
                    "patient"
                    if heading in own_tables.PATIENT
                    else "slide"
                    if heading in own_tables.SLIDE
                    else kind
                )
    else:
        raise BenchError(f"{path} is neither a folder nor a CSV or TSV file. Save a sheet as 'CSV UTF-8'.")
    return root, reading, "patient" if reading.patients else kind


def require_tiling_ended(folder: Path) -> None:
    if (folder / SUMMARY).exists() and (folder / "tiles").is_dir() and not (folder / MANIFEST).exists():
        raise BenchError(f"{folder} has no {MANIFEST}, so its tiling did not end. Run `bench tile` again.")


def _through_manifest(folder: Path) -> Path:
    """Read as plain folders, the output of tiling would have its overviews among the tiles, and no ids."""
    if (folder / MANIFEST).is_file():
        return folder / MANIFEST
    require_tiling_ended(folder)
    near = [folder.parent, *(path for path in entries(folder) if path.is_dir())]
    for other in near:
        if (other / SUMMARY).exists() and (other != folder.parent or folder.name == "tiles"):
            raise BenchError(f"{other} is the output of `bench tile`. Give that folder itself.")
    return folder


def _group(pattern: str, origin: str) -> str:
    try:
        found = re.search(pattern, origin)
    except re.error as error:
        raise BenchError(f"--group {pattern} is no regular expression: {error}. Mend it.") from error
    if not found or not (group := found[min(1, found.re.groups)]):
        raise BenchError(f"--group {pattern} finds nothing in {origin}. It must match every image's path.")
    return group


def _by_patient(samples: list[Sample], table: Path) -> list[Sample]:
    if not table.is_file():
        raise BenchError(f"There is no table of patients {table}. Check the path.")
    patients, slides = own_tables.read_patients(table), [s.slide or s.group or "" for s in samples]
    if not all(slides):
        raise BenchError("--patients needs each image's slide. Add a column slide, or --group.")
    found = {slide: patients.get(tidy(slide).removeprefix("'").casefold()) for slide in set(slides)}
    if missing := sorted(slide for slide, patient in found.items() if not patient):
        raise BenchError(f"{table} has no patient for the slide {some(missing)}. Give every slide one.")
    return [replace(s, group=found[slide], slide=slide) for s, slide in zip(samples, slides, strict=True)]


def _spellings(role: str, values: Iterable[str | None]) -> dict[str | None, str]:
    """Values that differ only in letter case or spacing are one, spelt as most of them are."""
    counts = Counter(value for value in values if value)
    chosen: dict[str, str] = {}
    spelling: dict[str | None, str] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        spelling[value] = chosen.setdefault(tidy(value).casefold(), tidy(value))
    if merged := [f"'{value}' as '{usual}'" for value, usual in spelling.items() if value != usual]:
        note(f"Reading the {role} {some(merged)}.")
    return spelling
