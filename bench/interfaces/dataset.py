"""The Dataset interface."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from PIL.Image import Image

from bench.interfaces.plugin import Plugin
from bench.interfaces.settings import Settings

Split = Literal["train", "val", "test"]


class DatasetInfo(Settings):
    disease: str
    """Two datasets that differ here make a cross-disease cell."""
    organ: str
    microns_per_pixel: float | None
    classes: tuple[str, ...]
    """One list for all splits. Empty for an unlabelled pool."""
    licence: str
    citation: str
    group_kind: str = "group"
    """What a sample's group is: "patient" where that is known, else "slide"."""
    cohort: str | None = None
    """Datasets cut from the same slides share this name and their group ids, so that overlap can be found."""
    synthetic: bool = False
    """Generated, not read from a folder. Its scores stay off the leaderboard."""
    layout: str = ""
    """What the folder given to `bench data add` holds."""


@dataclass(frozen=True)
class Sample:
    origin: str
    """Unique within the dataset, such as the file's relative path."""
    image: Path | Callable[[], Image]
    label: str | None = None
    group: str | None = None
    split: Split | None = None
    """The official split, if there is one."""


class Dataset(Plugin):
    """Lists samples. It decodes nothing."""

    info: ClassVar[DatasetInfo]

    def samples(self, root: Path) -> Iterable[Sample]:
        """`root` is the folder given to `bench data add`; a synthetic dataset ignores it."""
        raise NotImplementedError(f"{type(self).__name__} needs samples()")

    def caveats(self, samples: Sequence[Sample]) -> Sequence[str]:
        """Sentences that every table must show with scores on these samples."""
        return ()
