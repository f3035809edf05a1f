"""What a classifier said of each test tile in each repeat."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bench.evaluation.metrics import hospital_weights
from bench.storage import replacing, require_format

FORMAT = 4
"""Version 2 added the links, version 3 the probabilities, and version 4 the hospitals."""
DETAILS_FORMAT = 1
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
    links: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    """By the fingerprint of a dataset of the cohort, the number of each tile's group there, or -1.

    Each tested tile stands in them once, in the order of the tiles' numbers.
    """
    probabilities: NDArray[np.float64] | None = None
    """Only where the record ranks by AUC."""
    hospital: NDArray[np.int64] | None = None
    """A number. Only where the folds hold out hospitals."""

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """How much each prediction counts in the scores of its repeat."""
        weights = np.ones(len(self.tile))
        if self.hospital is not None:
            for repeat in np.unique(self.repeat):
                rows = self.repeat == repeat
                weights[rows] = hospital_weights(self.label[rows], self.hospital[rows])
        return weights

    def save(self, path: Path) -> None:
        with replacing(path) as temporary, temporary.open("wb") as file:
            np.savez_compressed(file, **self.to_columns())

    def to_columns(self) -> dict[str, Any]:
        """In the earliest version that holds it, so that earlier releases read what they can."""
        columns: dict[str, Any] = {name: getattr(self, name).astype(np.int32) for name in COLUMNS}
        columns["tile"] = np.diff(columns["tile"], prepend=np.int32(0))  # differences compress far better
        version = 1
        if self.links:
            version = 2
            columns["linked"] = np.array(list(self.links))
            links = np.array(list(self.links.values()))[:, _by_group(self.tile, self.group)]
            columns["links"] = np.diff(links, prepend=0).astype(np.int32)
        if self.probabilities is not None:
            version, columns["probabilities"] = 3, self.probabilities
        if self.hospital is not None:
            version, columns["hospital"] = 4, self.hospital.astype(np.int32)
        return {"format": np.array(version), **columns}

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as saved:
            return cls.from_columns(saved, path)

    @classmethod
    def from_columns(cls, saved: Mapping[str, NDArray[Any]], path: Path) -> Self:
        """Raises ValueError or KeyError if they are damaged."""
        require_format(path, version := int(saved["format"]), FORMAT)
        names = (*COLUMNS, "hospital") if version >= 4 else COLUMNS
        columns = {name: saved[name].astype(np.int64, copy=False) for name in names}
        columns["tile"] = columns["tile"].cumsum()
        if len({column.shape for column in columns.values()}) > 1:
            raise ValueError(f"{path} has columns that do not belong together")
        if version >= 4 and not np.isin(columns["hospital"], np.arange(len(columns["tile"]))).all():
            raise ValueError(f"{path} has numbers that are of no hospital")
        probabilities = None
        if version == 3 or "probabilities" in saved:
            probabilities = saved["probabilities"].astype(np.float64)
        if probabilities is not None and probabilities.shape[:-1] != columns["tile"].shape:
            raise ValueError(f"{path} has probabilities of other tiles")
        if version != 2 and "links" not in saved:
            return cls(**columns, links={}, probabilities=probabilities)
        datasets, links = saved["linked"].tolist(), saved["links"].astype(np.int64).cumsum(axis=1)
        if links.shape[1] != len(order := _by_group(columns["tile"], columns["group"])):
            raise ValueError(f"{path} has links of other tiles")
        by_dataset = dict(zip(datasets, links[:, np.argsort(order)], strict=True))
        return cls(**columns, links=by_dataset, probabilities=probabilities)


@dataclass(frozen=True, eq=False)
class TileDetails:
    """What `bench errors` needs beside the predictions, row for row. It is never published."""

    dataset: str
    """The fingerprint of the whole dataset."""
    row: NDArray[np.int64]
    """In its manifest. A slide has that of one of its tiles."""
    probabilities: NDArray[np.float64]

    def save(self, path: Path) -> None:
        with replacing(path) as temporary, temporary.open("wb") as file:
            np.savez_compressed(file, format=DETAILS_FORMAT, **vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as saved:
            require_format(path, int(saved["format"]), DETAILS_FORMAT)
            return cls(str(saved["dataset"]), saved["row"], saved["probabilities"])


def _by_group(tile: NDArray[np.int64], group: NDArray[np.int64]) -> NDArray[np.int64]:
    """The order of links in a file. A group's tiles mostly have the same, which then take no room."""
    return np.argsort(group[np.unique(tile, return_index=True)[1]], kind="stable")
