"""A board's rankings: one for each cell, and one over the cells of each setting."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

from bench.interfaces.protocol import EvaluationName
from bench.results.boards import Board, sources
from bench.results.entries import Entry, entries
from bench.results.ranking import Contender, Ranking


class Cell(NamedTuple):
    setting: str
    source: str | None
    """`None` only where no row was pretrained by the suite."""
    target: str

    @property
    def route(self) -> str:
        return f"{self.source} → {self.target}" if self.source else self.target


@dataclass(frozen=True)
class Overall:
    """The transfer matrix of one setting."""

    setting: str
    cells: Sequence[Cell]
    counted: Sequence[Cell]
    """Those that more than half of the pretrained rows have."""
    rows: Mapping[str, Mapping[Cell, Entry]]
    ranking: Ranking
    """Of the rows that have every counted cell."""


class Standings:
    def __init__(self, board: Board) -> None:
        self.entries = entries(board)
        by_setting = defaultdict(list)
        for entry in sorted(self.entries, key=_order):
            by_setting[entry.setting, entry.first.target].append(entry)
        self.cells: dict[Cell, Ranking] = {}
        """A row without a source stands in the cell of every source."""
        for (setting, target), found in by_setting.items():
            for source in sources(entry.first for entry in found):
                rows = (Contender((entry,)) for entry in found if entry.first.source in (source, None))
                self.cells[Cell(setting, source, target)] = Ranking(rows, self.entries)

    @property
    def overall(self) -> list[Overall]:
        """Of the settings that have several cells."""
        by_setting = defaultdict(list)
        for cell in self.cells:
            by_setting[cell.setting].append(cell)
        return [self._overall(cells) for cells in by_setting.values() if len(cells) > 1]

    def _overall(self, cells: Sequence[Cell]) -> Overall:
        cells = sorted(cells, key=lambda cell: (cell.source or "", cell.target))
        rows: dict[str, dict[Cell, Entry]] = defaultdict(dict)
        for cell in cells:
            for contender in self.cells[cell].contenders:
                [rows[contender.name][cell]] = contender.entries
        voters = [row for row in rows.values() if any(entry.first.source for entry in row.values())]
        voters = voters or list(rows.values())
        counted = [cell for cell in cells if 2 * sum(cell in row for row in voters) > len(voters)] or cells
        whole = (
            Contender(tuple(row[c] for c in counted)) for row in rows.values() if row.keys() >= {*counted}
        )
        return Overall(cells[0].setting, cells, counted, dict(rows), Ranking(whole, self.entries))


def _order(entry: Entry) -> tuple[int, str, str]:
    known, evaluation = get_args(EvaluationName), entry.first.setting.get("evaluation")
    return known.index(evaluation) if evaluation in known else len(known), entry.setting, entry.first.target
