"""Which records may be compared."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from bench.results.record import Record

Board = Sequence[Record]


def boards(records: Iterable[Record]) -> list[Board]:
    """Records share a board only if suite, protocol version, budget and data fingerprints all agree."""

    def order(record: Record) -> tuple[object, ...]:
        changed = bool(record.provenance.changes)
        return (
            record.suite,
            record.protocol,
            -record.protocol_version,
            changed,
            record.conditions,
            record.identity,
        )

    alike = defaultdict(list)
    for record in sorted(records, key=order):
        alike[record.conditions].append(record)
    return [board for group in alike.values() for board in _by_data(group)]


def _by_data(records: Sequence[Record]) -> Iterator[Board]:
    """A record stands on every board that it fits, so a second version of a source still has its floors."""
    versions: list[dict[tuple[str, str | None], str]] = []
    for record in sorted(records, key=lambda record: record.source is None):
        fitting = (known for known in versions if all(known.get(k, v) == v for k, v in record.data.items()))
        if (version := next(fitting, None)) is None:
            versions.append(version := {})
        version.update(record.data)
    for version in versions:
        yield [record for record in records if record.data.items() <= version.items()]
