"""What to cut from a slide, and what came of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from bench.cache import digest
from bench.interfaces.settings import PositiveFraction, Settings
from bench.storage import content_hash
from bench.tiles.scale import PLAUSIBLE_MPP

VERSION = 3
"""Of the tiler. Raise it with any change that can move a tile, a pixel or a label."""
TUMOR, NORMAL = "tumor", "normal"
Origin = Literal["level0", "bounds"]


class Tiling(Settings):
    """The options of `bench tile`."""

    size: Annotated[int, Field(ge=16, le=4096)] = 224
    mpp: PositiveFloat | None = 0.5
    """Micrometres per pixel of the tiles. `None` is each slide's full resolution."""
    slide_mpp: Annotated[float, Field(ge=0.05, le=PLAUSIBLE_MPP[1])] | None = None
    """For slides that state none."""
    override_mpp: bool = False
    """`slide_mpp` also replaces a stated value."""
    min_tissue: PositiveFraction = 0.5
    min_tumor: PositiveFraction = 0.5
    """A tile with less tumour, but some, is left out."""
    max_tiles: PositiveInt | None = None
    max_tumor: PositiveInt | None = None
    max_normal: PositiveInt | None = None
    seed: NonNegativeInt = 0
    tumor_groups: tuple[str, ...] = ()
    normal_groups: tuple[str, ...] = ()
    excluded_groups: tuple[str, ...] = ()
    """Annotated areas that give no tiles."""
    skipped_groups: tuple[str, ...] = ()
    """Annotations that say nothing of the tissue."""
    origin: Origin | None = None
    """What GeoJSON counts from: the corner of level 0, or that of the slide's scanned bounds."""


@dataclass(frozen=True)
class Job:
    """Paths and settings only, so that any process can take it."""

    slide: Path
    name: str
    tiling: Tiling
    annotation: Path | None = None
    elsewhere: str | None = None
    """The label of tissue outside every annotation. If `None`, an annotated slide gives none of it."""

    def key(self, version: int = VERSION) -> str:
        """Of all that shapes the tiles, apart from the slide."""
        tiling = self.tiling.model_dump(exclude=set() if self.tiling.origin else {"origin"})
        return digest([version, tiling, self.annotation and content_hash(self.annotation), self.elsewhere])


class SlideResult(Settings):
    slide: str
    tiles: int = 0
    mpp: float | None = None
    """The slide's own um/px."""
    error: str | None = None
    """Why it failed, or why it gave no tiles."""
    failed: bool = False
    labels: dict[str, int] = Field(default_factory=dict)
    skipped: dict[str, int] = Field(default_factory=dict)
    """Tiles that were left out, by reason."""
    notes: tuple[str, ...] = ()
