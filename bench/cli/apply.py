"""`bench embed` and `bench predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import bench
from bench.cli.options import Device, Names, Overwrite

SLIDE, REBUILDING = "Scale and tissue", "For a network that is not plain timm"
Exported = Annotated[Path, Argument(metavar="MODEL", help="The folder that `bench export` wrote.")]
Tiles = Annotated[Path, Argument(metavar="PATH", help="A folder of tiles, one image, or a slide.")]
Size = Annotated[
    int | None, Option(help="A tile's side in pixels. Default: the model's.", rich_help_panel=SLIDE)
]
Mpp = Annotated[
    float | None, Option(help="The um/px to resample to. Default: the model's.", rich_help_panel=SLIDE)
]
SlideMpp = Annotated[
    float | None,
    Option(help="The um/px of the images, or of a slide that states none.", rich_help_panel=SLIDE),
]
MinTissue = Annotated[
    float | None,
    Option(help="The least fraction of tissue in a slide's tile. Default: 0.5.", rich_help_panel=SLIDE),
]
MethodFile = Annotated[
    str | None, Option(metavar="FILE", help="Your own method's file.", rich_help_panel=REBUILDING)
]
MethodPaths = Annotated[
    Names,
    Option("--set", metavar="method.KEY=PATH", help="A path that it needs.", rich_help_panel=REBUILDING),
]


def embed(
    model: Exported,
    path: Tiles,
    out: Annotated[Path, Option(metavar="FILE.npz", help="Gets the features and each tile's name or place.")],
    device: Device = "auto",
    size: Size = None,
    mpp: Mpp = None,
    slide_mpp: SlideMpp = None,
    min_tissue: MinTissue = None,
    method: MethodFile = None,
    settings: MethodPaths = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the features of a folder of tiles or of a slide."""
    opened = _open(model, method, settings)
    found = bench.embed(
        opened,
        path,
        out,
        device=device,
        overwrite=overwrite,
        size=size,
        mpp=mpp,
        slide_mpp=slide_mpp,
        min_tissue=min_tissue,
    )
    print(f"Wrote {found.features.shape[1]:,} features for each of {len(found.tiles):,} tiles to {out}.")


def predict(
    model: Exported,
    path: Tiles,
    out: Annotated[Path, Option(metavar="FILE.csv", help="A slide's heat map goes beside it, as FILE.png.")],
    device: Device = "auto",
    size: Size = None,
    mpp: Mpp = None,
    slide_mpp: SlideMpp = None,
    min_tissue: MinTissue = None,
    method: MethodFile = None,
    settings: MethodPaths = None,
    overwrite: Overwrite = False,
) -> None:
    """Write class probabilities for a folder of tiles or a slide. For research, not for diagnosis."""
    opened = _open(model, method, settings)
    table = bench.predict(
        opened,
        path,
        out,
        device=device,
        overwrite=overwrite,
        size=size,
        mpp=mpp,
        slide_mpp=slide_mpp,
        min_tissue=min_tissue,
    )
    counts = ", ".join(f"{count:,} {name}" for name, count in table["predicted"].value_counts().items())
    print(f"Wrote {len(table):,} predictions to {out}: {counts}.")


def _open(model: Path, method: str | None, settings: list[str] | None) -> "bench.Model":
    from bench.suites.overrides import parse_assignments

    return bench.load_model(model, method=method, settings=parse_assignments(settings or []))
