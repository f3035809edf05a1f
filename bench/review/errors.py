"""`bench.write_errors()`: a record's predictions, with the names that it does not hold."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile

import numpy as np

from bench.errors import BenchError, unknown
from bench.evaluation.metrics import balanced_accuracy
from bench.evaluation.predictions import Predictions, TileDetails
from bench.interfaces.dataset import Dataset, Sample
from bench.interfaces.settings import Settings
from bench.outputs import Outputs
from bench.registry import DATASETS
from bench.results.boards import assignments, boards
from bench.results.comparing import named
from bench.results.figures import png
from bench.results.files import DETAILS, located, read_file
from bench.results.pooling import row_name
from bench.results.record import Record
from bench.review.pictures import confusion_plot, mistakes_sheet
from bench.storage import Place
from bench.tiles.catalogue import OpenedDataset, open_dataset
from bench.tiles.manifest import members_of
from bench.tiles.registrations import dataset_files
from bench.tiles.tables import as_csv

if TYPE_CHECKING:
    import pandas as pd

MOST_MISTAKES = 48
FILES = ("predictions.csv", "confusion.csv", "confusion.png", "mistakes.png", "patients.csv")


class ErrorSummary(Settings):
    record: str
    """Its file."""
    about: str
    unit: str
    tested: int
    """Tiles or slides."""
    repeats: int
    metric: str
    score: float | None
    confusion: dict[str, dict[str, int]]
    """By label and prediction, over all repeats."""
    files: tuple[str, ...]


@dataclass(frozen=True)
class Tested:
    """A record with its dataset."""

    record: Record
    said: Predictions
    details: TileDetails
    opened: OpenedDataset

    @property
    def classes(self) -> list[str]:
        return list(self.record.recall)


def write_errors(
    method: Place,
    out: Place,
    *,
    target: str | type[Dataset] | None = None,
    results: Place = "results",
    suite: str | None = None,
    protocol: str | None = None,
    source: str | None = None,
    evaluation: str | None = None,
    seed: int | None = None,
    overwrite: bool = False,
) -> ErrorSummary:
    """Writes each test tile's prediction, a confusion matrix, the surest mistakes and each patient's score.

    `method` is a row as the tables name it, or a record's file. Of several records, the other arguments
    choose; then the probe of the plainest protocol and the lowest seed come first. Nothing is trained.
    """
    import pandas as pd

    dataset, folder = DATASETS.get(target) if target else None, Path(out).expanduser()
    wanted = {
        "target": dataset.name if dataset else None,
        "suite": suite and Path(suite).stem,
        "protocol": protocol,
    }
    wanted |= {"source": source, "evaluation": evaluation, "seed": None if seed is None else str(seed)}
    file, record = _chosen(str(method), Path(results).expanduser(), wanted)
    tested = _opened(file, record, dataset or DATASETS.get(record.target))
    outputs, files = Outputs("errors", [record.method, record.target], overwrite), [folder / n for n in FILES]
    outputs.claim(files, chain([file], dataset_files(files)))

    classes, said = tested.classes, tested.said
    counts = np.zeros((len(classes), len(classes)), np.int64)
    np.add.at(counts, (said.label, said.predicted), 1)
    confusion = pd.DataFrame(counts, pd.Index(classes, name="label \\ predicted"), classes)
    about = f"{row_name(record)} on {record.target} ({_where(record)})"
    contents: dict[str, str | bytes] = {
        "predictions.csv": as_csv(_predictions(tested)),
        "confusion.csv": as_csv(confusion.reset_index()),
        "confusion.png": png(confusion_plot(about, counts, classes, record)),
    }
    if record.unit == "tile" and (mistakes := list(_mistakes(tested))):
        contents["mistakes.png"] = png(mistakes_sheet(about, mistakes, record.synthetic))
    if tested.opened.manifest.is_grouped:
        contents["patients.csv"] = as_csv(
            pd.DataFrame(_patients(tested)).sort_values("accuracy", kind="stable")
        )
    for path in files:
        if path.name in contents:
            outputs.write(path, contents[path.name])
        else:
            outputs.remove(path)
    return ErrorSummary(
        record=str(file),
        about=about,
        unit=record.unit,
        tested=len(np.unique(said.tile)),
        repeats=len(np.unique(said.repeat)),
        metric=record.main_metric,
        score=record.metrics[record.main_metric].mean,
        confusion={
            name: dict(zip(classes, row, strict=True))
            for name, row in zip(classes, counts.tolist(), strict=True)
        },
        files=tuple(str(folder / name) for name in contents),
    )


def _chosen(method: str, folder: Path, wanted: Mapping[str, str | None]) -> tuple[Path, Record]:
    if method.endswith(".json"):
        if not (file := Path(method).expanduser()).is_file():
            raise BenchError(f"There is no record {method}. Check the path.")
        return file, next(read_file(file))[1]
    saved = located(folder)
    if saved and not (saved := {place: one for place, one in saved.items() if place.endswith(".json")}):
        raise BenchError(
            f"{folder} holds only bundles, which name no tile. Give the folder of the run itself."
        )
    files = {record.identity: Path(place) for place, record in saved.items()}
    records = [record for board in boards(saved.values()) for record in board if record.is_ranked]
    for key, value in wanted.items():
        if value is not None:
            known = {_facts(record)[key] for record in records} - {None}
            if value.lower() not in map(str.lower, map(str, known)):
                raise unknown(f"{key} among the ranked records of {folder}:", value, map(str, known))
            records = [one for one in records if (_facts(one)[key] or value).lower() == value.lower()]
    records = named(method, records)

    def plainness(record: Record) -> tuple[int, bool, int]:
        return len(record.setting), record.setting.get("evaluation") != "probe", record.provenance.seed

    plainest = min(map(plainness, records))
    chosen = {files[one.identity]: one for one in records if plainness(one) == plainest}
    if len(chosen) > 1:
        listed = (
            f"\n  {file}\n    {row_name(one)} on {one.target} ({_where(one)})" for file, one in chosen.items()
        )
        raise BenchError(
            f"{method} has several records. Give one of these files in its place:{''.join(listed)}"
        )
    return chosen.popitem()


def _facts(record: Record) -> dict[str, str | None]:
    """A frozen encoder has no source, and stands in the cell of each."""
    facts = record.model_dump(include={"target", "suite", "protocol", "source"})
    return facts | {"evaluation": str(record.setting.get("evaluation")), "seed": str(record.provenance.seed)}


def _where(record: Record) -> str:
    parts = [
        f"suite {record.suite}",
        record.protocol,
        record.source and f"from {record.source}",
        record.design,
    ]
    return ", ".join(filter(None, [*parts, assignments(record.setting), f"seed {record.provenance.seed}"]))


def _opened(file: Path, record: Record, dataset: type[Dataset]) -> Tested:
    again = "Repeat its run, which takes what it can from the cache."
    if not (said := record.predictions) or not file.with_suffix(DETAILS).is_file():
        raise BenchError(f"{file} lacks the files that a run of a ranked protocol writes beside it. {again}")
    if (said.predicted < 0).any():
        raise BenchError(f"{file} has probabilities that are not finite, and so no errors to show.")
    try:
        details = TileDetails.load(file.with_suffix(DETAILS))
        if not np.array_equal(details.probabilities.argmax(axis=1), said.predicted):
            raise ValueError("it is of another run")
    except (BadZipFile, ValueError, KeyError, EOFError) as error:
        raise BenchError(f"{file.with_suffix(DETAILS)} is damaged. {again}") from error
    opened = open_dataset(dataset)
    if opened.manifest.fingerprint != details.dataset:
        raise BenchError(f"{dataset.name} is not as it was when {file} was made. Repeat its run.")
    if not opened.samples:
        raise BenchError(f"The images of {dataset.name} are no longer in {opened.root}. Add it again.")
    return Tested(record, said, details, opened)


def _predictions(tested: Tested) -> "pd.DataFrame":
    """Repeat after repeat, each in the order of the dataset's table."""
    import pandas as pd

    samples, manifest, said = tested.opened.samples, tested.opened.manifest, tested.said
    places = pd.Index([sample.origin for sample in samples]).get_indexer(pd.Index(manifest.origins))
    theirs = pd.DataFrame([dict(sample.columns) for sample in samples]).iloc[places].reset_index(drop=True)
    ours = pd.DataFrame({"path": manifest.origins, "group": manifest.groups})
    if tested.record.unit == "slide":
        theirs = theirs.loc[:, (theirs.groupby(manifest.slide_numbers).nunique() <= 1).all()]
        ours["path"] = np.where(manifest.slides == "", manifest.groups, manifest.slides)
        ours, theirs = ours.rename(columns={"path": "slide"}), theirs.drop(columns="slide", errors="ignore")
    if not manifest.is_grouped:
        ours = ours.drop(columns="group")
    classes = np.array(tested.classes)
    answers = pd.DataFrame(
        {"repeat": said.repeat, "label": classes[said.label], "predicted": classes[said.predicted]}
    )
    if said.hospital is not None:
        answers["weight"] = said.weights
    answers[[f"p_{name}" for name in classes]] = tested.details.probabilities
    theirs = theirs.rename(columns={name: f"table_{name}" for name in (*ours, *answers)})
    rows = tested.details.row
    table = pd.concat([ours.join(theirs).iloc[rows].reset_index(drop=True), answers], axis=1)
    return table.iloc[np.lexsort((places[rows], said.repeat))]


def _mistakes(tested: Tested) -> Iterator[tuple[Sample, str, str, float]]:
    """The surest tiles that are wrong in the mean of the repeats, with label, prediction and probability."""
    by_origin, found = {sample.origin: sample for sample in tested.opened.samples}, []
    for members in members_of(tested.details.row):
        mean, label = tested.details.probabilities[members].mean(axis=0), tested.said.label[members[0]]
        if (predicted := mean.argmax()) != label:
            found.append((mean[predicted], tested.details.row[members[0]], label, predicted))
    for probability, row, label, predicted in sorted(found, reverse=True)[:MOST_MISTAKES]:
        sample = by_origin[tested.opened.manifest.origins[row]]
        yield sample, tested.classes[label], tested.classes[predicted], probability


def _patients(tested: Tested) -> Iterator[dict[str, object]]:
    """Scores are over all repeats."""
    manifest, said, rows = tested.opened.manifest, tested.said, tested.details.row
    kind = tested.opened.dataset.info.group_kind
    is_scored_whole = f"balanced_accuracy_by_{kind}" in tested.record.metrics
    for members in members_of(manifest.group_numbers[rows]):
        labels, predicted = said.label[members], said.predicted[members]
        line: dict[str, object] = {
            kind: manifest.groups[rows[members[0]]],
            f"{tested.record.unit}s": len(np.unique(rows[members])),
            "accuracy": (labels == predicted).mean(),
            "balanced_accuracy": balanced_accuracy(labels, predicted),
        }
        if is_scored_whole:
            mean = tested.details.probabilities[members].mean(axis=0)
            line |= {"label": tested.classes[labels[0]], "predicted": tested.classes[mean.argmax()]}
            line |= {f"p_{name}": value for name, value in zip(tested.classes, mean, strict=True)}
        yield line
