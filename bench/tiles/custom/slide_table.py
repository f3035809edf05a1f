"""The table of `--patients`: a row for each slide or patient, with whatever is known of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Self

from bench.errors import BenchError, some
from bench.tiles.custom.groups import require_unmangled
from bench.tiles.custom.listing import Listing
from bench.tiles.custom.tables import LABELS, SLIDE_LABEL, role_of, values
from bench.tiles.folders import SLIDE_SUFFIXES
from bench.tiles.ids import group_key, id_key, slide_name, value_key
from bench.tiles.tables import MISSING, read_table


@dataclass(frozen=True)
class SlideTable:
    listing: Listing
    unit: str
    """What a row is about: "slide" or "patient"."""

    @classmethod
    def read(cls, table: Path) -> Self:
        if not table.is_file():
            raise BenchError(f"There is no table of patients {table}. Check the path.")
        try:
            unit, rows = "slide", read_table(table, "slide", _role_of)
        except BenchError as error:
            try:
                unit, rows = "patient", read_table(table, "patient", _role_of)
            except BenchError:
                raise error from None
        columns = {name: [row.cells[name] for row in rows] for row in rows[:1] for name in row.cells}
        columns = {name: cells for name, cells in columns.items() if any(cells)}
        found = cls(Listing(table, [], columns, [row.line for row in rows]), unit)
        if not found._ids(unit) or len(found._ids(unit)) == len(columns):
            raise BenchError(
                f"{table} needs rows under the columns slide and patient, or slide and label. Add them."
            )
        return found

    @property
    def knows_patients(self) -> bool:
        return bool(self._ids("patient"))

    @property
    def label(self) -> str | None:
        """The column that labels whole slides, if its heading tells."""
        return next(
            (name for name in (SLIDE_LABEL, *LABELS, "diagnosis") if name in self.listing.columns), None
        )

    def patients(self, names: Sequence[str]) -> list[str]:
        """For each tile's slide."""
        owners = min(self._ids("patient").values(), key=lambda cells: len(set(cells)))
        found = {name: {owners[row] for row in rows} - {""} for name, rows in self._rows(names).items()}
        table = self.listing.root
        if missing := sorted(name for name in found if not found[name]):
            raise BenchError(f"{table} has no patient for the slide {some(missing)}. Give every slide one.")
        if shared := sorted(name for name in found if len(set(map(group_key, found[name]))) > 1):
            raise BenchError(f"{table} has a second patient for the slide {some(shared)}. Keep one.")
        require_unmangled(str(table), list(map(min, found.values())))
        return [min(found[name]) for name in names]

    def columns(self, names: Sequence[str], label: str | None) -> dict[str, list[str]]:
        """All but its ids, for each tile's slide or patient. Where its rows disagree, a cell stays empty."""
        rows, table, joined = self._rows(names), self.listing.root, {}
        if missing := sorted(name for name in rows if not rows[name]):
            raise BenchError(f"{table} has no row for the {self.unit} {some(missing)}. Give each one a row.")
        for column, cells in (self.listing.columns | self._checked(label)).items():
            if _role_of(column) in ("slide", "patient") and column != label:
                continue
            agreed = {}
            for name, its in rows.items():
                given = {
                    value_key(cells[row]): cells[row] for row in its if not MISSING.fullmatch(cells[row])
                }
                if len(given) > 1 and column == label:
                    raise BenchError(f"{table} has a second {column} for the {self.unit} {name}. Keep one.")
                agreed[name] = min(given.values()) if len(given) == 1 else ""
            joined[column] = [agreed[name] for name in names]
        return joined

    def _checked(self, column: str | None) -> dict[str, list[str]]:
        return {column: values(self.listing, column)} if column else {}

    def _ids(self, kind: str) -> dict[str, list[str]]:
        return {name: values(self.listing, name) for name in self.listing.columns if _role_of(name) == kind}

    def _rows(self, names: Sequence[str]) -> dict[str, list[int]]:
        """Those that spell the id as the tiles do or, without any, in another way."""
        key = id_key if self.unit == "slide" else group_key
        exact, alike = defaultdict(list), defaultdict(list)
        for cells in self._ids(self.unit).values():
            for row, cell in enumerate(cells):
                if cell.lower().endswith(SLIDE_SUFFIXES):
                    cell = PureWindowsPath(cell).name  # which knows both kinds of slash
                if cell:
                    exact[slide_name(cell)].append(row)
                    alike[key(cell)].append(row)
        return {name: exact.get(slide_name(name)) or alike.get(key(name), []) for name in set(names)}


def _role_of(heading: str) -> str | None:
    """Here, a file's name is a slide's."""
    role = role_of(heading)
    return "slide" if role == "path" else role
