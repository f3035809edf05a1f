"""A user's images with what a table or their folders say of each, before any of it has a meaning."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image

from bench.errors import BenchError, unknown
from bench.tiles.tables import heading


class Packed(NamedTuple):
    container: Path
    image: Callable[[], Image]


@dataclass(frozen=True)
class Listing:
    root: Path
    """The folder, the table or the container."""
    origins: list[str]
    columns: dict[str, list[str]]
    """By heading, or by the name of a field of the folders' template. None is empty throughout."""
    lines: list[int] | None = None
    """Of a table, or the rows of a container."""
    tables: list[str] | None = None
    """For each row, its table within the folder, if that holds them."""
    packed: list[Packed] | None = None
    """The images, unless they are files."""
    titles: dict[str, str] = field(default_factory=dict)
    """Each heading as it was typed."""

    @cached_property
    def folder(self) -> Path:
        return self.root if self.root.is_dir() else self.root.parent

    def place(self, row: int) -> str:
        if self.lines is None or self.packed:
            return self.origins[row]
        return f"line {self.lines[row]}" + (f" of {self.tables[row]}" if self.tables else "")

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


def fill(template: str, cells: Mapping[str, str]) -> str:
    return re.sub(r"\{([^{}]+)\}", lambda found: cells[heading(found[1])], template)


def joined(parts: Sequence[Mapping[str, list[str]]], lengths: Sequence[int]) -> dict[str, list[str]]:
    """The columns of several tables, end to end."""
    columns: dict[str, list[str]] = {name: [] for part in parts for name in part}
    for part, length in zip(parts, lengths, strict=True):
        for name, cells in columns.items():
            cells += part.get(name, [""] * length)
    return {name: cells for name, cells in columns.items() if any(cells)}
