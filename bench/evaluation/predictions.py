"""What a classifier said of each test tile in each repeat."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bench.storage import replacing, require_format

FORMAT = 1
COLUMNS = ("repeat", "tile", "group", "label", "predicted")


@dataclass(frozen=True, eq=False)
class Predictions:
    """Columns of equal length. Records with the same target fingerprint number their tiles alike."""

    repeat: NDArray[np.int64]
    tile: NDArray[np.int64]
    group: NDArray[np.int64]
    """A number, since a group's name may identify a patient. -1 where groups are unknown."""
    label: NDArray[np.int64]
    predicted: NDArray[np.int64]

    def save(self, path: Path) -> None:
        columns = {name: getattr(self, name).astype(np.int32) for name in COLUMNS}
        columns["tile"] = np.diff(columns["tile"], prepend=np.int32(0))  # differences compress far better
        with replacing(path) as temporary, temporary.open("wb") as file:
            np.savez_compressed(file, format=FORMAT, **columns)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as saved:
            require_format(path, int(saved["format"]), FORMAT)
            columns = {name: saved[name].astype(np.int64) for name in COLUMNS}
        return cls(**columns | {"tile": columns["tile"].cumsum()})
