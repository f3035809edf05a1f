"""Which records may be compared."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from bench.grouping import grouped
from bench.results.record import Record, changes_of, differences, fingerprints_of, settings_of
from bench.results.versions import told_apart

Board = Sequence[Record]


def boards(records: Iterable[Record]) -> list[Board]:
    """Records share a board only if suite, protocol version, budget and data fingerprints all agree.

    The settings of one evaluation do not bind the records of another.
    """

    def order(record: Record) -> tuple[object, ...]:
        changed = bool(changes_of(record))
        return (
            record.suite,
            not record.is_ranked,
            record.protocol,
            -record.protocol_version,
            changed,
            str(record.setting.get("evaluation")) != "probe",
            record.conditions,
            record.identity,
        )

    joined: list[list[Sequence[Record]]] = []
    for group in grouped(sorted(records, key=order), lambda record: record.conditions).values():
        fitting = (known for known in joined if all(_agree(group[0], other[0]) for other in known))
        if (groups := next(fitting, None)) is None:
            joined.append(groups := [])
        groups.append(group)
    return [told_apart(board) for groups in joined for board in _by_data([*chain(*groups)])]


def _agree(a: Record, b: Record) -> bool:
    return not differences(a, b) and changes_of(a) == changes_of(b)


def titled(records: Iterable[Record]) -> dict[str, Board]:
    """Boards that would bear one title are told apart by what differs between them."""
    found: dict[str, Board] = {}
    for title, group in grouped(boards(records), _title).items():
        facts = [_facts(board) for board in group]
        for board, its in zip(group, facts, strict=True):
            apart = {key: its[key] for key in its if any(f.get(key, its[key]) != its[key] for f in facts)}
            name = f"{title} ({assignments(apart)})" if apart else title
            found[f"{name} [{len(found) + 1}]" if name in found else name] = board
    return found


def _title(board: Board) -> str:
    first = board[0]
    title = f"Suite {first.suite}, protocol {first.protocol} v{first.protocol_version}"
    return f"{title}, changed by {assignments(changes)}" if (changes := changes_of(first)) else title


def assignments(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={value}" for key, value in sorted(settings.items()))


def _facts(board: Board) -> dict[str, object]:
    data = {name: value[:8] for record in board for name, value in fingerprints_of(record).items()}
    return {key: value for record in board for key, value in settings_of(record).items()} | data


def _by_data(records: Sequence[Record]) -> Iterator[Board]:
    """A record stands on every board that it fits, so a second version of a source still has its floors."""
    versions: list[dict[str, str]] = []
    for data in map(fingerprints_of, sorted(records, key=lambda record: record.source is None)):
        fitting = (known for known in versions if all(known.get(k, v) == v for k, v in data.items()))
        if (version := next(fitting, None)) is None:
            versions.append(version := {})
        version.update(data)
    for version in versions:
        yield [record for record in records if fingerprints_of(record).items() <= version.items()]


def sources(records: Iterable[Record]) -> Sequence[str | None]:
    """What they were pretrained on; `None` only if none of them was."""
    names = sorted({record.source for record in records if record.source})
    return names if names else (None,)
