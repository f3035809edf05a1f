"""The file of reference values, and which figures stray from it."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, NonNegativeFloat

from bench.checking.figures import Figure
from bench.errors import BenchError
from bench.interfaces.settings import Settings
from bench.storage import read_versioned, write_text

FORMAT = 2
RECIPE = ("optimiser", "schedule", "setting")
"""The kinds of figure that no rounding in training moves. References of version 1 lack them."""
NOTHING = 1e-7
"""A change below this is none, however small the reference."""


class Tolerances(Settings):
    """Fractions of the reference, but for scores, where it is a difference."""

    loss: NonNegativeFloat = 0.001
    movement: NonNegativeFloat = 0.02
    features: NonNegativeFloat = 0.02
    score: NonNegativeFloat = 0.015
    recipe: NonNegativeFloat = 1e-5


class Reference(Settings):
    torch: str
    """The version that gave the figures."""
    file: str | None = None
    """Of a method that is not installed, from the folder of the references."""
    figures: dict[str, Figure]

    @property
    def has_recipe(self) -> bool:
        return any(name.startswith(RECIPE) for name in self.figures)


class Moved(Settings):
    figure: str
    reference: Figure | None
    found: Figure | None
    """Either is `None` if the figure came or went."""
    change: float | None = None
    tolerance: float | None = None

    def __str__(self) -> str:
        if self.change is None or self.tolerance is None:
            return f"{self.figure} is {'gone' if self.found is None else 'new'}"
        values = f" from {self.reference:.5g} to {self.found:.5g}," if isinstance(self.found, float) else ""
        return (
            f"{self.figure} moved{values} by {100 * self.change:.4g}%; {100 * self.tolerance:g}% is allowed"
        )


class References(Settings):
    format: int = FORMAT
    tolerances: Tolerances = Tolerances()
    methods: dict[str, Reference] = Field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_versioned(path, FORMAT)) if path.exists() else cls()
        except ValueError as error:
            raise BenchError(f"{path} is no file of references: {error}\nMend it, or remove it.") from error

    def save(self, path: Path) -> None:
        methods = {name: one.model_dump(exclude_none=True) for name, one in sorted(self.methods.items())}
        document = self.model_dump() | {"format": FORMAT, "methods": methods}
        rounded = json.loads(json.dumps(document), parse_float=lambda text: float(f"{float(text):.7g}"))
        text = re.sub(
            r"\[[-+.,e\d\s]+\]", lambda v: json.dumps(json.loads(v[0])), json.dumps(rounded, indent=1)
        )
        write_text(path, text + "\n")

    def moved(self, method: str, figures: Mapping[str, Figure]) -> Iterator[Moved]:
        known, has_recipe = self.methods[method].figures, self.methods[method].has_recipe
        for name in {**known, **figures}:
            kind, reference, found = name.partition(":")[0], known.get(name), figures.get(name)
            if kind in RECIPE and not has_recipe:
                continue
            if reference is None or found is None or np.shape(reference) != np.shape(found):
                if kind != "setting":  # one that comes or goes need not change what is computed
                    yield Moved(figure=name, reference=reference, found=found)
                continue
            gap, size = float(np.linalg.norm(np.subtract(found, reference))), float(np.linalg.norm(reference))
            if kind in RECIPE:
                tolerance, size, least = self.tolerances.recipe, size or gap, 0.0
            else:
                tolerance, least = getattr(self.tolerances, kind), NOTHING
                size = 1 if kind == "score" else max(size, NOTHING)
            if gap > max(tolerance * size, least):
                yield Moved(
                    figure=name, reference=reference, found=found, change=gap / size, tolerance=tolerance
                )
