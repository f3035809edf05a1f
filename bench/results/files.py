"""Records on disk and in Python."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile

from pydantic import ValidationError

from bench.errors import BenchError
from bench.evaluation.predictions import Predictions
from bench.results.boards import titled
from bench.results.record import SCHEMA, Record
from bench.storage import require_format, write_text

if TYPE_CHECKING:
    import pandas as pd


class Results(list[Record]):
    def __init__(self, records: Iterable[Record] = ()) -> None:
        super().__init__(records)
        self.skipped: dict[str, str] = {}
        """The reason, by what was left out, such as a method that a protocol does not apply to."""
        self.plots: list[Path] = []

    def skip(self, subject: str, reason: str) -> None:
        if reason not in (known := self.skipped.get(subject, "")):
            self.skipped[subject] = f"{known} {reason}".lstrip()

    def to_frame(self) -> "pd.DataFrame":
        """A row for each record. A metric's mean is under its name, and its deviation under `NAME_std`.

        Compare only rows with the same `board`.
        """
        import pandas as pd

        titles = {record.identity: title for title, board in titled(self).items() for record in board}
        plain = {"suite", "protocol", "protocol_version", "method", "variant", "source", "target", "relation"}
        return pd.DataFrame(
            record.model_dump(
                include=plain | {"floor", "supervised", "outside_data", "synthetic", "collapsed"}
            )
            | {"seed": record.provenance.seed, "board": titles[record.identity]}
            | record.setting
            | {name: metric.mean for name, metric in record.metrics.items()}
            | {f"{name}_std": metric.std for name, metric in record.metrics.items()}
            | {f"recall_{name}": metric.mean for name, metric in record.recall.items()}
            | {f"rounding_{name}": value for name, value in record.rounding or ()}
            | record.cost.model_dump()
            for record in self
        )


def file_stem(*words: str) -> str:
    return "_".join(re.sub(r"[^A-Za-z0-9-]", "-", word)[:40] for word in words)


def write_record(folder: Path, record: Record) -> Path:
    """It replaces an earlier record of the same experiment, and no other."""
    stem = file_stem(record.suite, record.protocol, record.method, record.source or "none", record.target)
    path = folder / f"{stem}_{record.identity[:10]}.json"
    if record.predictions:
        record.predictions.save(path.with_suffix(".npz"))
    write_text(path, json.dumps(record.to_json(), indent=1) + "\n")
    return path


def read_results(folder: str | os.PathLike[str]) -> Results:
    """Every record under `folder`, with its predictions where they lie beside it."""
    if not Path(folder).is_dir():
        raise BenchError(f"There is no folder {folder}. Give the --out folder of a `bench run`.")
    found: dict[str, tuple[Path, Record]] = {}
    for path in sorted(Path(folder).rglob("*.json")):
        if any(part.startswith(".") for part in path.relative_to(folder).parts):
            continue
        record = _read(path)
        other, twin = found.setdefault(record.identity, (path, record))
        if twin.metrics != record.metrics:
            raise BenchError(f"{other} and {path} give different scores for one experiment. Remove one.")
    return Results(record for _, record in found.values())


def _read(path: Path) -> Record:
    try:
        saved = json.loads(path.read_bytes())
        require_format(path, saved["schema"], SCHEMA)
        record = Record.model_validate(saved)
        _ = record.identity
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise BenchError(f"{path} is a damaged record ({where}: {problem['msg']}). Remove it.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise BenchError(f"{path} is not a result record. Move it out of the folder.") from error
    beside = path.with_suffix(".npz")
    try:
        return record.with_predictions(Predictions.load(beside)) if beside.exists() else record
    except (BadZipFile, ValueError, KeyError, EOFError) as error:
        raise BenchError(f"{beside} is damaged. Repeat its run, which writes it again.") from error
