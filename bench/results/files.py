"""Records on disk and in Python."""

import gzip
import json
import re
import shutil
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile, ZipFile

from pydantic import ValidationError

from bench import limits
from bench.errors import BenchError
from bench.evaluation.metrics import FROM_LABELS, auc
from bench.evaluation.predictions import Predictions
from bench.progress import note
from bench.results.boards import titled
from bench.results.bundles import FIRST_ENDING, Bundled, is_bundle, read_bundled, write_bundled
from bench.results.record import SCHEMA, Record, experiment_of, precision_of
from bench.results.scores import score_rows
from bench.results.versions import row_of
from bench.storage import Place, content_hash, replacing, require_format, write_text

if TYPE_CHECKING:
    import pandas as pd

SCHEMA_FILE = "record.schema.json"
DETAILS = ".details"
"""The ending of the NumPy file beside a record that `bench errors` reads."""
REPLACED = ".replaced"
"""A folder that is not read with the one that holds it."""
RECORD_NAME = re.compile(r".+_[0-9a-f]{10}(_[0-9a-f]{6})?\.json")
"""As `write_record` gives it. The first release wrote only the first hash."""
LONGEST_FIRST_LINE = 10_000_000
RECORD_TEXT = re.compile(rb'\A\W*"schema"\s*:\s*\d|"protocol_version"\s*:')


class Results(list[Record]):
    def __init__(self, records: Iterable[Record] = ()) -> None:
        super().__init__(records)
        self.skipped: dict[str, str] = {}
        """The reason, by what was left out, such as a method that a protocol does not apply to."""
        self.plots: list[Path] = []

    def skip(self, subject: str, reason: str) -> None:
        if reason not in (known := self.skipped.get(subject, "")):
            self.skipped[subject] = f"{known} {reason}".lstrip()

    def pooled(self) -> list[dict[str, object]]:
        """The rows of the tables that `bench show` prints, pooled over seeds and ranked, as fractions."""
        return [{"board": title} | row for title, board in titled(self).items() for row in score_rows(board)]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each record. A metric's mean is under its name, and its std under `NAME_std`.

        Compare only rows with the same `board`, and average only those of equal `code` and
        `training_precision`.
        """
        import pandas as pd

        titles = {experiment_of(record): title for title, board in titled(self).items() for record in board}
        plain = {"suite", "protocol", "protocol_version", "method", "variant", "source", "target", "relation"}
        return pd.DataFrame(
            record.model_dump(
                include=plain
                | {"design", "floor", "supervised", "outside_data", "licence", "synthetic", "collapsed"}
            )
            | {"seed": record.provenance.seed, "board": titles[experiment_of(record)]}
            | {"main_metric": record.main_metric, "validation": record.validation and record.validation.mean}
            | {"code": record.provenance.code, "device": record.provenance.device}
            | {"training_precision": precision_of(record)}
            | record.setting
            | {name: metric.mean for name, metric in record.metrics.items()}
            | {f"{name}_std": metric.std for name, metric in record.metrics.items()}
            | {f"recall_{name}": metric.mean for name, metric in record.recall.items()}
            | {f"rounding_{name}": value for name, value in record.rounding or ()}
            | {f"hospital_{name}": metric.mean for name, metric in record.hospitals.items()}
            | {f"robustness_{name}": value for name, value in record.robustness or ()}
            | record.cost.model_dump()
            for record in self
        )


def file_stem(*words: str) -> str:
    return "_".join(re.sub(r"[^A-Za-z0-9-]", "-", word)[:40] for word in words)


def write_record(folder: Path, record: Record) -> Path:
    """It replaces only a record of the same identity, and keeps a copy of one that says anything else."""
    stem = file_stem(record.suite, record.protocol, record.method, record.source or "none", record.target)
    path = folder / f"{stem}_{experiment_of(record)[:10]}_{record.identity[:6]}.json"
    if path.exists():
        _keep_unless_same(path, record)
    if record.predictions:
        record.predictions.save(path.with_suffix(".npz"))
    if record.details:
        record.details.save(path.with_suffix(DETAILS))
    write_text(path, json.dumps(record.to_json(), indent=1) + "\n")
    return path


def has_other_runs(path: Path) -> bool:
    """Whether the folder holds this record's experiment with other code, precision or device."""
    return len(list(path.parent.glob(f"{path.stem.rpartition('_')[0]}_*.json"))) > 1


def keep_copy(path: Path, *beside: Path, quiet: bool = False) -> None:
    folder = path.parent / REPLACED / content_hash(path)[:10]
    for file in filter(Path.exists, (path, *beside)):
        with replacing(folder / file.name) as temporary:
            shutil.copyfile(file, temporary)
    if not quiet:
        note(f"{path.name} differs from what the same run now gives. That file is kept in {folder}.")


def says_the_same(old: Record, new: Record) -> bool:
    """Apart from the commit, which a rerun from the cache changes too."""
    apart = {"provenance": {"commit"}}
    return old.model_dump(mode="json", exclude=apart) == new.model_dump(mode="json", exclude=apart)


def _keep_unless_same(path: Path, record: Record) -> None:
    only_time_differs = False
    with suppress(BenchError):
        old = _parsed(path, limits.RECORD_BYTES.read(path))
        if says_the_same(old, record):
            return
        # Every record of a run that was trained again differs in this, which is no news.
        cost = old.cost.model_copy(update={"seconds": record.cost.seconds})
        only_time_differs = says_the_same(old.model_copy(update={"cost": cost}), record)
    keep_copy(path, path.with_suffix(".npz"), path.with_suffix(DETAILS), quiet=only_time_differs)


def write_bundle(path: Path, records: Iterable[Record]) -> None:
    ordered = sorted(records, key=lambda record: (record.source or "", record.target, record.identity))
    write_bundled(
        path,
        (
            Bundled(
                json.dumps(one.to_json()).encode(), one.predictions.to_columns() if one.predictions else {}
            )
            for one in ordered
        ),
    )


def read_results(folder: Place) -> Results:
    """Every record under `folder`, with its predictions where they lie beside it."""
    return Results(located(Path(folder)).values())


def located(folder: Path) -> dict[str, Record]:
    """The records under `folder` by their places, each identity once."""
    return each_once(by_file(folder))


def by_file(folder: Path) -> dict[Path, dict[str, Record]]:
    """The records of each file under `folder`, by their places."""
    if not folder.is_dir():
        raise BenchError(f"There is no folder {folder}. Give the --out folder of a `bench run`.")
    files = [path for path in _candidates(folder) if path.name != SCHEMA_FILE and not _is_other_file(path)]
    return {path: dict(read_file(path)) for path in files}


def each_once(files: Mapping[Path, Mapping[str, Record]]) -> dict[str, Record]:
    found: dict[str, tuple[str, Record]] = {}
    for records in files.values():
        for place, record in records.items():
            other, twin = found.setdefault(identity := record.identity, (place, record))
            if twin.metrics != record.metrics:
                raise BenchError(f"{other} and {place} give different scores for one experiment. Remove one.")
            if record.predictions and not twin.predictions:
                found[identity] = place, record
    return dict(found.values())


def _candidates(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.name.endswith(".json") or is_bundle(path))
    return [file for file in files if not any(p.startswith(".") for p in file.relative_to(folder).parts)]


def _is_other_file(path: Path) -> bool:
    """Such as an export's config. What may be a damaged record is none, so that reading it names it."""
    if path.is_dir():
        return True
    if path.name.endswith(FIRST_ENDING):
        with (
            suppress(gzip.BadGzipFile, EOFError, zlib.error, ValueError, RecursionError),
            gzip.open(path) as file,
        ):
            return not _resembles_record(json.loads(file.readline(LONGEST_FIRST_LINE)))
        return False
    if is_bundle(path) or RECORD_NAME.fullmatch(path.name):
        return False
    text = limits.RECORD_BYTES.read(path)
    try:
        return not _resembles_record(json.loads(text))
    except (ValueError, RecursionError):
        return not RECORD_TEXT.search(text)


def _resembles_record(saved: object) -> bool:
    """It has a record's format number, or half of its fields."""
    if not isinstance(saved, dict):
        return False
    fields = Record.model_fields.keys()
    return isinstance(saved.get("schema"), int) or 2 * len(fields & saved.keys()) >= len(fields)


def with_other_seeds(records: Sequence[Record], folder: Path) -> list[Record]:
    """They and the other seeds of their rows under `folder`. A file that cannot be read is left out."""
    rows, done = set(map(row_of, records)), {(row_of(record), record.provenance.seed) for record in records}
    stems = tuple({file_stem(r.suite, r.protocol, r.method) for r in records})
    saved: dict[str, list[Record]] = defaultdict(list)
    for path in _candidates(folder):
        if not path.name.startswith(stems):
            continue
        try:
            for _, record in read_file(path):
                if row_of(record) in rows and (row_of(record), record.provenance.seed) not in done:
                    saved[record.identity].append(record)
        except (BenchError, OSError) as error:
            note(f"A saved file is left out of the tables: {error}")
    found = list(records)
    for first, *twins in saved.values():
        if all(twin.metrics == first.metrics for twin in twins):
            found.append(next((twin for twin in twins if twin.predictions), first))
        else:
            seed = f"Seed {first.provenance.seed} of {first.method}"
            note(f"{seed} is left out of the tables, since {folder} holds different scores for it.")
    return found


def read_file(path: Path) -> Iterator[tuple[str, Record]]:
    if is_bundle(path):
        for number, (line, columns) in enumerate(read_bundled(path), start=1):
            place = Path(f"{path}, line {number},")
            record = _parsed(place, line)
            if columns:
                with _reading_predictions(place):
                    record = _with_predictions(place, record, Predictions.from_columns(columns, place))
            yield str(place), record
        return
    record = _parsed(path, limits.RECORD_BYTES.read(path))
    if (beside := path.with_suffix(".npz")).exists():
        with _reading_predictions(beside):
            with ZipFile(beside) as packed:
                limits.RECORD_BYTES.check(sum(column.file_size for column in packed.infolist()), beside)
            record = _with_predictions(path, record, Predictions.load(beside))
    yield str(path), record


def _parsed(place: Path, text: bytes) -> Record:
    try:
        saved = json.loads(text)
        require_format(place, saved["schema"], SCHEMA)
        return Record.model_validate(saved)
    except ValidationError as error:
        problem = error.errors()[0]
        key, cause = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        cause = f"{key}: {cause}" if key else cause
        raise BenchError(f"{place} is a damaged record ({cause}). Remove it.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BenchError(f"{place} is not a result record. Move it out of the folder.") from error


@contextmanager
def _reading_predictions(place: Path) -> Iterator[None]:
    try:
        yield
    except (BadZipFile, ValueError, KeyError, IndexError, TypeError, EOFError, zlib.error) as error:
        raise BenchError(f"{place} is damaged. Repeat its run, which writes it again.") from error


def _with_predictions(place: Path, record: Record, predictions: Predictions) -> Record:
    """Ranks come from the predictions, so they must be those of the scores."""
    measures: dict[str, tuple[Callable[..., float | None], Any]]
    measures = {name: (measure, predictions.predicted) for name, measure in FROM_LABELS.items()}
    if record.main_metric == "auc":
        measures["auc"] = auc, predictions.probabilities
    for name, (measure, answers) in measures.items():
        for repeat, score in enumerate(record.metrics[name].values if name in record.metrics else ()):
            rows = predictions.repeat == repeat
            labels, said = predictions.label[rows], answers[rows]
            if score is None:
                continue
            if len(labels) and abs((measure(labels, said, predictions.weights[rows]) or 0) - score) < 1e-9:
                continue
            raise BenchError(
                f"{place} has scores that the predictions beside it do not give. "
                "Repeat its run, which writes both again."
            )
    return record.with_predictions(predictions)
