"""`bench export`, `bench embed` and `bench predict`."""

import sys
from contextlib import redirect_stdout
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import bench
from bench.cli.options import (
    Changes,
    Device,
    Init,
    Names,
    Overwrite,
    Precision,
    RunSuite,
    Seed,
    parse_assignments,
)
from bench.cli.output import stdout
from bench.errors import counted

SlideOption = partial(Option, rich_help_panel="Scale and tissue")
MethodOption = partial(Option, rich_help_panel="For a network that is not plain timm")
Exported = Annotated[Path, Argument(metavar="MODEL", help="The folder that `bench export` wrote.")]
Tiles = Annotated[
    Path,
    Argument(metavar="PATH", help="A folder or table of tiles, an image, a slide, or a folder of slides."),
]
Size = Annotated[int | None, SlideOption(help="A tile's side in pixels. Default: the model's.")]
Mpp = Annotated[float | None, SlideOption(help="The um/px to resample to. Default: the model's.")]
SlideMpp = Annotated[
    float | None, SlideOption(help="The um/px of the images, or of a slide that states none.")
]
MinTissue = Annotated[
    float | None, SlideOption(help="The least fraction of tissue in a slide's tile. Default: 0.5.")
]
MethodFile = Annotated[str | None, MethodOption(metavar="FILE", help="Your own method's file.")]
MethodPaths = Annotated[Names, MethodOption("--set", metavar="method.KEY=PATH", help="A path that it needs.")]


class Format(StrEnum):
    npz = "npz"
    h5 = "h5"


def export(
    method: Annotated[str, Option(metavar="NAME", help="A name or a Python file.")],
    out: Annotated[Path, Option(metavar="DIR", help="Gets model.safetensors and config.json.")],
    suite: RunSuite = None,
    init: Init = None,
    source: Annotated[str | None, Option(metavar="NAME", help="What it is pretrained on.")] = None,
    target: Annotated[str | None, Option(metavar="NAME", help="Export a classifier of this dataset.")] = None,
    keep_out: Annotated[
        Names, Option(metavar="NAMES", help="The run's other targets, if they were not the suite's.")
    ] = None,
    evaluation: Annotated[
        str | None,
        Option("--eval", metavar="NAME", help="The classifier: probe (the default), finetune or mil."),
    ] = None,
    dtype: Annotated[str, Option(help="Of the file: fp32 or fp16.")] = "fp32",
    settings: Changes = None,
    seed: Seed = 0,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write an encoder or a classifier as safetensors. Give it the options of its `bench run`."""
    with redirect_stdout(sys.stderr):
        folder = bench.export_model(
            method,
            out,
            suite=suite,
            init=init,
            source=source,
            target=target,
            keep_out=keep_out or None,
            evaluation=evaluation,
            dtype=dtype,
            settings=parse_assignments(settings),
            seed=seed,
            device=device,
            precision=precision,
            overwrite=overwrite,
        )
    print(folder)


def embed(
    model: Exported,
    path: Tiles,
    out: Annotated[
        Path, Option(metavar="FILE.npz|DIR", help="Gets the features and each tile's name or place.")
    ],
    format: Annotated[
        Format, Option(case_sensitive=False, help="h5 writes DIR/SLIDE.h5, for TRIDENT and CLAM.")
    ] = Format.npz,
    device: Device = "auto",
    size: Size = None,
    mpp: Mpp = None,
    slide_mpp: SlideMpp = None,
    min_tissue: MinTissue = None,
    method: MethodFile = None,
    settings: MethodPaths = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the features of tiles or slides."""
    scale: dict[str, Any] = {"size": size, "mpp": mpp, "slide_mpp": slide_mpp, "min_tissue": min_tissue}
    opened = _open(model, method, settings)
    if format is Format.h5:
        files = bench.embed_slides(opened, path, out, device=device, overwrite=overwrite, **scale)
        print(f"{out} has the features of {counted(len(files), 'slide')}.")
        return
    found = bench.embed(opened, path, out, device=device, overwrite=overwrite, **scale)
    print(f"Wrote {found.features.shape[1]:,} features for each of {len(found.tiles):,} tiles to {out}.")


def predict(
    model: Exported,
    path: Tiles,
    out: Annotated[Path, Option(metavar="FILE.csv", help="Slides' maps, GeoJSON and summary go beside it.")],
    device: Device = "auto",
    size: Size = None,
    mpp: Mpp = None,
    slide_mpp: SlideMpp = None,
    min_tissue: MinTissue = None,
    method: MethodFile = None,
    settings: MethodPaths = None,
    overwrite: Overwrite = False,
) -> None:
    """Write class probabilities for tiles or slides. For research, not for diagnosis."""
    scale: dict[str, Any] = {"size": size, "mpp": mpp, "slide_mpp": slide_mpp, "min_tissue": min_tissue}
    table = bench.predict(
        _open(model, method, settings), path, out, device=device, overwrite=overwrite, **scale
    )
    if "predicted" in table:
        counts = ", ".join(f"{count:,} {name}" for name, count in table["predicted"].value_counts().items())
        print(f"Wrote {len(table):,} predictions to {out}: {counts}.")
    else:
        print(f"Wrote the attention of {len(table):,} tiles to {out}.")
    if "trained_on" in table and (known := table["trained_on"].sum()):
        print(f"The model was trained on {known:,} of these tiles, so they are no test of it.")
    if "slide" in table:
        from bench.results.tables import Row, Table
        from bench.results.terminal import print_table

        summary = bench.summarise_slides(table)
        shown = summary.drop(columns=[name for name in summary if str(name).startswith("mean_p_")])
        cells = shown.map(lambda cell: f"{cell:.2f}" if isinstance(cell, float) else str(cell))
        rows = [Row(row, []) for row in cells.to_numpy().tolist()]
        print_table(stdout(), Table("By slide", list(shown.columns), [rows], text_columns=1))


def _open(model: Path, method: str | None, settings: list[str] | None) -> "bench.Model":
    return bench.load_model(model, method=method, settings=parse_assignments(settings))
