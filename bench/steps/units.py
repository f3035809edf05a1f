"""The patients or slides that have one label each, and so can be scored as a whole."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bench.engine.step import Context, Node
from bench.steps.data import Select
from bench.tiles.manifest import Rows


class Units(NamedTuple):
    kind: str
    numbers: Rows
    """For each row of the manifest."""


@dataclass(frozen=True)
class WholeUnits(Node[Units | None]):
    """Patients if they can be, else slides."""

    tiles: Select

    def compute(self, context: Context) -> Units | None:
        selection = context.get(self.tiles)
        manifest, kind = selection.manifest, selection.opened.dataset.info.group_kind
        if not manifest.is_grouped:
            return None
        for units in (Units(kind, manifest.group_numbers), Units("slide", manifest.slide_numbers)):
            joins_rows = len(np.unique(units.numbers)) < len(manifest)
            if joins_rows and manifest.label_of_each(units.numbers) is not None:
                return units
        return None
