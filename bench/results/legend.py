"""The marks in a table, and what they mean on any page."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from bench.results.tables import Table

BELOW_FLOOR, UNDER_FLOOR, OUTSIDE, OPTIMISTIC, ONE_SEED = "†", "↓", "‡", "°", "¹"


class Term(NamedTuple):
    mark: str
    brief: str
    """For a terminal. Empty if the mark speaks for itself."""
    meaning: str


TERMS = (
    Term(
        "Ties",
        "rows that share a letter tie",
        "Rows that share a letter cannot be told apart: the 95% interval of their difference holds zero.",
    ),
    Term(
        "Over floor",
        "",
        "The gain over the best floor, with its 95% interval over test patients or slides and over seeds.",
    ),
    Term("init=", "", "It went on from that encoder, which stands in place of the best floor for this row."),
    Term("(floor)", "", "It has no pretraining. A method has to beat these."),
    Term("(labels)", "", "It was pretrained with the source's labels."),
    Term(OUTSIDE, f"{OUTSIDE} trained elsewhere", "It was trained elsewhere, and is ranked apart."),
    Term(BELOW_FLOOR, f"{BELOW_FLOOR} not above the floor", "It is not measurably above the best floor."),
    Term(
        UNDER_FLOOR,
        f"{UNDER_FLOOR} not above the floor",
        "Its score does not exceed the best floor's. The difference is not tested.",
    ),
    Term(
        ONE_SEED,
        f"{ONE_SEED} one seed",
        "With one seed, the interval leaves out the luck of training, and so does any verdict from it.",
    ),
    Term(
        OPTIMISTIC,
        f"{OPTIMISTIC} optimistic",
        "The interval is too narrow: a target lacks slide ids or has a class on one slide only, "
        "or a drop rests on few hospitals.",
    ),
)


def terms_in(tables: Iterable["Table"]) -> Iterator[Term]:
    texts: set[str] = set()
    for table in tables:
        texts.update(table.header, *(row.cells for row in table.rows))
    return (term for term in TERMS if any(term.mark in text for text in texts))


def brief_key(tables: Iterable["Table"]) -> list[str]:
    return [term.brief for term in terms_in(tables) if term.brief]


def full_key(tables: Iterable["Table"]) -> list[str]:
    return [f"{term.mark}: {term.meaning}" for term in terms_in(tables)]
