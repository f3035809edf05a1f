"""Taking a run's records into the leaderboard."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.errors import BenchError
from bench.progress import note
from bench.publishing.findings import is_evidence
from bench.publishing.site import RECORDS, claim_pages, publishable, write_leaderboard
from bench.results.files import BUNDLE, Results, add_to_bundle, file_stem, keep_copy, located, write_record
from bench.results.record import Record, experiment_of
from bench.storage import Place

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
    published = located(folder) if folder.is_dir() else {}
    records = _without_second_floors(records, list(published.values()))
    identities = {record.identity for record in records}
    for place, record in found.items():
        if record.identity in identities:
            _require_fit(place, record)
    before = {record.identity: place for place, record in published.items()}

    bundles = defaultdict(list)
    for record in records:
        if record.is_ranked or (record.predictions and is_evidence(record)):
            path = write_record(folder, record)
            older = Path(before.get(record.identity, path))
            if older != path and older.is_file():  # earlier releases gave the same record another name
                if published[str(older)].to_json() != record.to_json():
                    keep_copy(older, older.with_suffix(".npz"))
                older.unlink()
                older.with_suffix(".npz").unlink(missing_ok=True)
        else:  # sweeps have thousands of records, and no rank that would need their predictions
            name = file_stem(record.suite, record.protocol, record.method) + BUNDLE
            bundles[folder / name].append(record)
    for path, new in bundles.items():
        add_to_bundle(path, new)
    replaced = len(identities.intersection(before))
    note(f"Added {len(records):,} records to {folder}, of which {replaced:,} replace others.")
    write_leaderboard(out=out, overwrite=overwrite)
    return records


def _without_second_floors(records: Results, published: Sequence[Record]) -> Results:
    """Every run brings its floors. With another device or library they would stand beside the board's own."""
    floors = [record for record in published if record.floor]
    known, identities = set(map(experiment_of, floors)), {record.identity for record in floors}
    kept = Results(one for one in records if one.identity in identities or experiment_of(one) not in known)
    if len(kept) < len(records):
        note(f"Left out {len(records) - len(kept):,} records of floors that the board has from another run.")
    return kept


def _require_fit(place: str, record: Record) -> None:
    if record.is_ranked and not record.predictions:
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
