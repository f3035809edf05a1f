"""`bench.write_splits()`: the splits of a run's cell as a table, for use outside bench."""

import csv
from collections.abc import Iterator, Mapping
from itertools import chain, groupby
from pathlib import Path

from bench.engine.graph import Graph
from bench.engine.plan import Wanted, make_plan
from bench.engine.step import Chip, Context
from bench.errors import BenchError
from bench.interfaces.dataset import Dataset
from bench.interfaces.protocol import Protocol
from bench.interfaces.settings import Settings
from bench.outputs import Outputs
from bench.registry import METHODS
from bench.steps.splits import Splits
from bench.storage import Place
from bench.tiles.registrations import dataset_files
from bench.tiles.tables import inert
from bench.training.hardware import Hardware

COLUMNS = ("path", "label", "group", "repeat", "fold", "part")


class SplitSummary(Settings):
    name: str
    suite: str
    source: str | None
    design: str
    """How the test tiles were chosen, in the words of a table's heading."""
    repeats: int
    folds: int
    """Of the first repeat."""
    rows: int
    notes: tuple[str, ...]
    file: str


class Splitting(Protocol):
    """Stands in for a protocol, since the splits are those of a run's plan."""

    name, version = "split", 1


def write_splits(
    name: str | type[Dataset],
    out: Place,
    *,
    suite: Place = "demo",
    source: Wanted[Dataset] | None = None,
    settings: Mapping[str, object] | None = None,
    overwrite: bool = False,
) -> SplitSummary:
    """Writes a CSV file with the splits that `run` uses for this target: a row for each tile of each fold.

    Without `source`, they are those for a source other than the dataset itself. Of a run's several sources,
    name first the one whose cell you want.
    """
    file = Path(out).expanduser()
    if file.suffix.lower() != ".csv":
        raise BenchError(f"The splits are a table. Give {file} the ending .csv.")
    plan = make_plan(METHODS.floors, Splitting, suite, source, name, settings)
    if len(plan.targets) > 1:
        raise BenchError("A table holds the splits of one dataset. Name one.")
    context = Context(Hardware("cpu", "fp32"), Chip("", ""))
    [target], sources = Graph(plan, context).targets, [one.name for one in plan.named_sources if source]
    outputs = Outputs("data split", [target.name, plan.suite_name, sources, dict(plan.changes)], overwrite)
    outputs.claim([file], chain([Path(suite)], dataset_files([file])))
    if sources:
        target = target.tested_from(sources[0])
    [node] = target.folds
    splits = context.get(node)
    with (
        outputs.writing(file) as temporary,
        temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="") as table,
    ):
        csv.writer(table, lineterminator="\n").writerows(chain([COLUMNS], _rows(splits)))
    return SplitSummary(
        name=target.name,
        suite=plan.suite_name,
        source=sources[0] if sources else None,
        design=splits.design,
        repeats=len({split.repeat for split in splits.folds}),
        folds=sum(split.repeat == 0 for split in splits.folds),
        rows=sum(len(split.train) + len(split.validation) + len(split.test) for split in splits.folds),
        notes=splits.notes,
        file=str(file),
    )


def _rows(splits: Splits) -> Iterator[tuple[object, ...]]:
    manifest = splits.manifest
    paths, groups, classes = (
        [inert(text) for text in texts] for texts in (manifest.origins, manifest.groups, manifest.classes)
    )
    for repeat, folds in groupby(splits.folds, key=lambda split: split.repeat):
        for fold, split in enumerate(folds):
            for part, rows in (("train", split.train), ("val", split.validation), ("test", split.test)):
                for row in sorted(rows.tolist(), key=paths.__getitem__):
                    yield paths[row], classes[manifest.labels[row]], groups[row], repeat, fold, part
