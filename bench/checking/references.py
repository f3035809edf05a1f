"""The file of reference values: the methods that it lists, and which metrics stray from it."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, NonNegativeFloat

from bench.checking.metrics import Value
from bench.errors import BenchError, some
from bench.interfaces.method import Method
from bench.interfaces.settings import Settings
from bench.registry import METHODS
from bench.storage import read_versioned, write_text

FORMAT = 2
RECIPE = ("optimiser", "schedule", "setting")
"""The kinds of metric that no rounding in training moves. References of version 1 lack them."""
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
    """The version that gave the metrics."""
    file: str | None = None
    """Of a method that is not installed, from the folder of the references."""
    figures: dict[str, Value]
    """The metrics, under the key that the files have always had."""

    @property
    def has_recipe(self) -> bool:
        return any(name.startswith(RECIPE) for name in self.figures)


class Moved(Settings):
    figure: str
    """The name of the metric."""
    reference: Value | None
    found: Value | None
    """Either is `None` if the metric came or went."""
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

    def moved(self, method: str, metrics: Mapping[str, Value]) -> Iterator[Moved]:
        known, has_recipe = self.methods[method].figures, self.methods[method].has_recipe
        for name in {**known, **metrics}:
            kind, reference, found = name.partition(":")[0], known.get(name), metrics.get(name)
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


def place_of(method: type[Method], references: Path) -> str | None:
    """Its file as seen from the references, or `None` if its name finds it."""
    file = getattr(sys.modules.get(method.__module__), "__file__", None)
    if file is None or _is_installed(method.name):
        return None
    return Path(os.path.relpath(Path(file).resolve(), references.resolve().parent)).as_posix()


def listed_in(references: Path) -> Iterator[type[Method]]:
    for name, reference in References.load(references).methods.items():
        if _is_installed(name):
            yield METHODS.get(name)
            continue
        folder = references.resolve().parent
        if reference.file and (folder / reference.file).is_file():
            files = [folder / reference.file]
        else:  # it has moved, or the references are of version 1
            files = list(_files_registering(name, folder))
        found = METHODS.find(str(files[0])) if len(files) == 1 else []
        if not (fitting := [method for method in found if method.name == name]):
            cause = f"{some(files)} all define it" if len(files) > 1 else "its file was not found"
            raise BenchError(
                f"{references} lists the method {name}, but {cause}. "
                "Run `bench check --method FILE --update` once, or remove its entry."
            )
        yield fitting[0]


def _is_installed(name: str) -> bool:
    prefix, colon, _ = name.partition(":")
    if colon:
        return any(family.startswith(f"{prefix}:") for family in METHODS.installed)
    return name in METHODS.installed or name in METHODS.broken


def _files_registering(name: str, folder: Path) -> Iterator[Path]:
    decorator = re.compile(rf"""^@(\w+\.)?register\(\s*["']{re.escape(name)}["']""", re.MULTILINE)
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(n for n in folders if not n.startswith(".") and n != "site-packages")
        for file in (Path(parent, n) for n in sorted(names) if n.endswith(".py")):
            if file.is_file() and decorator.search(file.read_text("utf-8", errors="replace")):
                yield file
