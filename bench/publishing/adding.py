"""Taking a run's records into the leaderboard."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

from bench.cache import digest
from bench.errors import BenchError
from bench.grouping import grouped
from bench.progress import note
from bench.publishing.findings import is_evidence
from bench.publishing.site import RECORDS, claim_pages, publishable, write_leaderboard
from bench.results.bundles import ENDING, is_bundle
from bench.results.files import (
    Results,
    by_file,
    each_once,
    file_stem,
    keep_copy,
    located,
    says_the_same,
    write_bundle,
)
from bench.results.record import Record, cell_of, experiment_of
from bench.results.versions import row_of
from bench.storage import Place

SWEEP_PREDICTIONS = 20_000
ABSOLUTE_PATH = re.compile(r"""(?:^|[\s='"(,])((?:~?/|[A-Za-z]:[\\/]|\\\\)[\w.][^\s'"]*)""")


def add_to_leaderboard(results: Place, out: Place = "leaderboard", *, overwrite: bool = False) -> Results:
    """Copies the records under `results` into `out`/records, renders the pages, and returns those records.

    One replaces only the published record of the same identity. If any is unfit, none is copied.
    """
    folder, found = Path(out, RECORDS), located(Path(results))
    claim_pages(folder, Path(out), None, overwrite)
    records = Results(publishable(list(found.values())))
    if not records:
        raise BenchError(f"{results} holds no record that can be published. Run a suite on real tiles.")
    files = by_file(folder) if folder.is_dir() else {}
    published = list(each_once(files).values())
    records = _without_second_floors(records, published)
    identities = {record.identity for record in records}
    for place, record in found.items():
        if record.identity in identities:
            _require_fit(place, record)
    _bundle(folder, files, records)
    replaced = sum(record.identity in identities for record in published)
    note(f"Added {len(records):,} records to {folder}, of which {replaced:,} replace others.")
    write_leaderboard(out=out, overwrite=overwrite)
    return records


def _bundle(folder: Path, files: Mapping[Path, Mapping[str, Record]], new: Sequence[Record]) -> None:
    """Any file that holds a replaced record goes into the bundles too."""

    def bundle_of(record: Record) -> Path:
        row = digest([record.protocol_version, record.variant, record.provenance.code])
        return folder / f"{file_stem(record.suite, record.protocol, record.method)}_{row[:6]}{ENDING}"

    successors = {record.identity: _as_published(record) for record in new}
    superseded = {
        path: held for path, held in files.items() if any(one.identity in successors for one in held.values())
    }
    for path, held in superseded.items():
        if not all(_is_held_by(one, successors.get(one.identity, one)) for one in held.values()):
            keep_copy(path, *_beside(path))
    leaving = {record.identity for held in superseded.values() for record in held.values()}
    moved = {one.identity: one for one in each_once(files).values() if one.identity in leaving} | successors
    bundles = grouped(moved.values(), bundle_of)
    for path, records in bundles.items():
        staying = [record for record in files.get(path, {}).values() if record.identity not in moved]
        write_bundle(path, [*staying, *records])
    for path in superseded.keys() - bundles.keys():
        for file in (path, *_beside(path)):
            file.unlink(missing_ok=True)


def _is_held_by(old: Record, new: Record) -> bool:
    return says_the_same(old, new) and bool(new.predictions or not old.predictions)


def _beside(path: Path) -> list[Path]:
    return [] if is_bundle(path) else [path.with_suffix(".npz")]


def _as_published(record: Record) -> Record:
    """A sweep has hundreds of records, whose predictions on a large target would take gigabytes."""
    is_large = record.predictions and len(record.predictions.predicted) > SWEEP_PREDICTIONS
    if is_large and not (record.is_ranked or is_evidence(record)):
        return record.with_predictions(None)
    return record


def _without_second_floors(records: Results, published: Sequence[Record]) -> Results:
    """Every run brings its floors. From another device or code they would stand beside the board's own."""
    floors = [record for record in published if record.floor]
    versions, seconds = grouped(floors, _version_of), set()
    for version, new in grouped((record for record in records if record.floor), _version_of).items():
        own = versions.get(version, [])
        elsewhere = {cell_of(record) for record in floors if _version_of(record) != version}
        # A version that alone has some cell needs its other cells too, or none could be ranked over all.
        is_needed = any(cell_of(record) not in elsewhere for record in (*own, *new))
        seconds |= {record.identity for record in _seconds(new, own if is_needed else floors)}
    kept = Results(record for record in records if record.identity not in seconds)
    if len(kept) < len(records):
        note(f"Left out {len(records) - len(kept):,} records of floors that the board has from another run.")
    return kept


def _version_of(record: Record) -> Hashable:
    row = record.conditions, record.method, digest(record.variant)
    return row, record.setting.get("evaluation"), record.provenance.code


def _seconds(new: Sequence[Record], floors: Sequence[Record]) -> Iterator[Record]:
    identities, experiments = {record.identity for record in floors}, set(map(experiment_of, floors))
    cells, rows = set(map(cell_of, floors)), set(map(row_of, floors))
    for record in new:
        if experiment_of(record) in experiments:
            if record.identity not in identities:
                yield record
        elif cell_of(record) in cells and row_of(record) not in rows:
            yield record


def _require_fit(place: str, record: Record) -> None:
    # The sweeps in a bundle of version 1 have none.
    needs_predictions = record.is_ranked or (is_evidence(record) and place.endswith(".json"))
    if needs_predictions and not record.predictions:
        raise BenchError(
            f"{place} lacks its predictions, the .npz file beside it. Copy both, or repeat its run."
        )
    if not record.provenance.command:
        raise BenchError(f"{place} does not say which command made it. Repeat its run.")
    for text in _texts(record.to_json()):
        if path := ABSOLUTE_PATH.search(text):
            raise BenchError(
                f"{place} holds the path {path[1]}, which would be published. Give the setting that holds it "
                "the type Path, so that only its name is recorded, and repeat the run."
            )


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value
