"""A user's images with what a table or their folders say of each, before any of it has a meaning."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BenchError, unknown
from bench.tiles.tables import heading


@dataclass(frozen=True)
class Listing:
    root: Path
    """The folder or the table."""
    origins: list[str]
    columns: dict[str, list[str]]
    """By heading, or by the name of a field of the folders' template. None is empty throughout."""
    lines: list[int] | None = None
    """Of a table."""

    @property
    def folder(self) -> Path:
        return self.root if self.lines is None else self.root.parent

    def place(self, row: int) -> str:
        return self.origins[row] if self.lines is None else f"line {self.lines[row]}"

    def column(self, typed: str) -> str:
        """The heading that the user means."""
        if heading(typed) in self.columns:
            return heading(typed)
        if self.lines is None:
            raise BenchError(
                f"{self.root} is a folder, and has no column {typed}. "
                f"Name its levels, as in --path '{{{heading(typed)}}}/*'."
            )
        raise unknown("column", typed, self.columns)


def nests(fine: Sequence[Hashable], coarse: Sequence[Hashable]) -> bool:
    """Whether rows that agree in `fine` also agree in `coarse`, as a slide's tiles agree in their patient."""
    return len(set(zip(fine, coarse, strict=True))) == len(set(fine))


def template_fields(template: str) -> list[str]:
    """The headings in a template such as `{patient}/{label}/*`."""
    return [heading(name) for name in re.findall(r"\{([^{}]+)\}", template)]
