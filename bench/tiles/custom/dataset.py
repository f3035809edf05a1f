"""The class that stands for a user's data, and the file that describes it between runs."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from bench.errors import BenchError, some
from bench.interfaces.dataset import Dataset, DatasetInfo, Sample
from bench.interfaces.settings import Settings
from bench.progress import note
from bench.storage import home, read_versioned, write_text
from bench.tiles.custom.listing import template_fields
from bench.tiles.custom.reading import NONE, Options, Reading
from bench.tiles.custom.settling import Settled

FORMAT = 4
"""Version 3 added the hospital and labels of slides, and 4 containers, one-hot labels and the um/px."""
COHORT = "own"
"""Unless told otherwise, one patient or slide id means the same in all of a lab's datasets."""


class Description(Settings):
    format: int = FORMAT
    options: Options
    reading: Reading | None
    """Version 1 has none. Opening such a dataset reads it anew with its options."""
    info: DatasetInfo


class CustomDataset(Dataset):
    """Your own data."""

    description: ClassVar[Description]

    def samples(self, root: Path) -> Sequence[Sample]:
        assert self.description.reading
        samples = self.description.reading.samples_of(self.description.reading.listing(root))
        if new := {sample.label for sample in samples} - {None, *self.info.classes}:
            raise BenchError(
                f"{self.name} has changed since it was added: new labels {some(sorted(map(str, new)))}. "
                f"Run `bench data add {self.name} PATH` to use it as it is now."
            )
        return samples


def with_earlier(name: str, given: Options, *, moved: bool) -> Options:
    """Fills in the options of the last `data add`, so that adding data again does not drop its patients."""
    try:
        earlier = load(name).description.options.model_dump(exclude_none=True)
    except (FileNotFoundError, BenchError):
        return given
    if moved:  # it may be other data, which has the ids or the split that the earlier lacked
        earlier.pop("mpp", None)
        for flag in ("group", "split", "hospital"):
            if earlier.get(flag, "").lower() == NONE:
                del earlier[flag]
    if given.label or "label" in template_fields(given.path or ""):
        earlier.pop("labelled", None)
    if (given.group or "").lower() == NONE:
        earlier.pop("patients", None)
    if kept := {flag: value for flag, value in earlier.items() if getattr(given, flag) is None}:
        flags = " ".join(_as_typed(flag, value) for flag, value in kept.items())
        note(f"Keeping {flags} from when {name} was added. To start afresh, run `bench data remove {name}`.")
    return given.model_copy(update=kept)


def describe(name: str, settled: Settled, options: Options) -> type[CustomDataset]:
    info = DatasetInfo(
        disease=options.disease,
        organ=None,
        microns_per_pixel=options.mpp,
        classes=tuple(sorted({sample.label for sample in settled.samples if sample.label})),
        licence="",
        citation="",
        group_kind=settled.group_kind,
        cohort=(options.cohort or COHORT).lower(),
        layout="class folders, a pool of images, a table of them, or Parquet, NumPy or HDF5 files",
    )
    return _dataset(name, Description(options=options, reading=settled.reading, info=info))


def command(name: str, path: Path, options: Options, choice: str) -> str:
    """The `data add` that was given, with a choice of some options, or of another path."""
    flags = [_as_typed(flag, value) for flag, value in options.model_dump(exclude_none=True).items()]
    if not choice.startswith("--"):
        return " ".join(["bench data add", name, choice, *flags])
    others = [flag for flag in flags if flag.split()[0] != choice.split()[0]]
    return " ".join(["bench data add", name, shlex.quote(str(path)), *others, choice])


def question(dataset: type[CustomDataset], root: Path) -> str | None:
    """What to ask about ids that its tiles may have."""
    reading = dataset.description.reading
    if not reading or not reading.possible_ids:
        return None
    choices = list(map(str, reading.possible_ids))
    if reading.group:
        cause = "Tiles of several of its groups share something that may be their patient."
        keep = shlex.quote(reading.group.column or str(reading.group.pattern))
        choices.append(f"--group {keep}  if no two of those are from one patient")
    else:
        cause = "Its tiles share something that may be their patient or slide."
        choices.append(f"--group {NONE}  if no two tiles are from one patient")
    command = f"bench data add {dataset.name} {shlex.quote(str(root))}"
    return f"{cause} Run `{command}` with one of:" + "".join(f"\n  {choice}" for choice in choices)


def save(dataset: type[CustomDataset]) -> None:
    write_text(_folder() / f"{dataset.name}.json", dataset.description.model_dump_json(indent=1))


def remove(name: str) -> None:
    (_folder() / f"{name}.json").unlink(missing_ok=True)


def names() -> list[str]:
    return sorted(file.stem for file in _folder().glob("*.json"))


def load(name: str) -> type[CustomDataset]:
    file = _folder() / f"{name}.json"
    try:
        saved = read_versioned(file, FORMAT)
        return _dataset(name, _from_version_1(saved) if saved["format"] == 1 else Description(**saved))
    except (ValueError, KeyError, TypeError) as error:
        raise BenchError(f"The registration {file} is damaged. Run `bench data add {name} PATH`.") from error


def _from_version_1(saved: dict[str, Any]) -> Description:
    reading, info = saved["reading"], DatasetInfo(**saved["info"])
    options = Options(
        labelled=reading["labelled"] if info.classes else False,
        group=reading["group_pattern"],
        patients=reading["patients"],
        disease=info.disease,
        cohort=None if info.cohort == COHORT else info.cohort,
    )
    return Description(options=options, reading=None, info=info)


def _as_typed(flag: str, value: str | bool | float) -> str:
    if isinstance(value, bool):
        return "--labelled" if value else "--unlabelled"
    return f"--{flag} {shlex.quote(str(value))}"


def _folder() -> Path:
    return home() / "datasets" / "own"


def _dataset(name: str, description: Description) -> type[CustomDataset]:
    body = {
        "name": name,
        "info": description.info,
        "description": description,
        "__doc__": CustomDataset.__doc__,
    }
    return type(CustomDataset.__name__, (CustomDataset,), body)
