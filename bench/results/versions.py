"""Runs of one method that differ in code, precision or device. Each version gets a row of its own."""

from collections.abc import Hashable, Iterable, Sequence

from bench.cache import digest
from bench.grouping import grouped
from bench.results.record import Record, cell_of, experiment_of, precision_of

CODE_DIGITS = 6


def told_apart(board: Iterable[Record]) -> list[Record]:
    """The records in their order, each result once, and labelled where they must not be averaged."""
    records = list(board)
    rows = grouped(records, lambda record: (record.method, digest(record.variant))).values()
    labelled = {id(record): copy for row in rows for record, copy in _labelled(row)}
    return [labelled.pop(id(record)) for record in records if id(record) in labelled]


def row_of(record: Record) -> Hashable:
    """Equal for the seeds that are averaged in one cell."""
    return cell_of(record), record.provenance.code, precision_of(record)


def labels_of(record: Record) -> dict[str, str]:
    return record._version


def _labelled(row: Sequence[Record]) -> list[tuple[Record, Record]]:
    if len({(r.provenance.code, r.provenance.precision, r.provenance.device) for r in row}) == 1:
        return [(record, record) for record in row]
    versions, found = _without_repeats(row), []
    for version in versions:
        # Cells may differ in precision and seeds in device, as long as no two compete for one place.
        for runs in grouped(version, lambda record: record.setting.get("evaluation")).values():
            mixed = any(len(set(map(precision_of, seeds))) > 1 for seeds in grouped(runs, _cell).values())
            for alike in grouped(runs, precision_of).values():
                repeated = len(set(map(experiment_of, alike))) < len(alike)
                for record in alike:
                    copy = record.model_copy()
                    copy._version = dict(record._version)
                    if len(versions) > 1:
                        copy._version["code"] = record.provenance.code[:CODE_DIGITS]
                    if mixed:
                        copy._version["precision"] = record.provenance.precision
                    if repeated:
                        copy._version["device"] = record.provenance.device
                    found.append((record, copy))
    return found


def _without_repeats(row: Sequence[Record]) -> list[list[Record]]:
    """By code. A run that only gave another's weights and scores again adds nothing."""
    versions: list[dict[Hashable, Record]] = []
    for runs in grouped(row, lambda record: record.provenance.code).values():
        versions.append({_result(r): r for r in sorted(runs, key=lambda r: r.predictions is not None)})
    kept: list[dict[Hashable, Record]] = []
    for version in sorted(versions, key=len, reverse=True):
        if not any(version.keys() <= other.keys() for other in kept):
            kept.append(version)
    return [list(version.values()) for version in kept]


def _result(record: Record) -> Hashable:
    scores = record.metrics[record.main_metric].values
    return experiment_of(record), precision_of(record), record.provenance.weights, scores


def _cell(record: Record) -> Hashable:
    return record.source, record.target, record.design, digest(record.setting)
