"""`bench tile`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import bench
from bench.cli.options import Names
from bench.cli.output import Json, numbers, print_json, print_rows
from bench.progress import note

LabelOption = partial(Option, rich_help_panel="Labels")
Cap = int | None


def command(
    slides: Annotated[list[Path], Argument(metavar="SLIDE...", help="Slides, or folders of them.")],
    out: Annotated[Path, Option(metavar="DIR", help="Gets the tiles, their manifest and the overviews.")],
    size: Annotated[int, Option(help="A tile's side in pixels.")] = 224,
    mpp: Annotated[str, Option(metavar="X", help="The tiles' um/px, or 'full' for no resampling.")] = "0.5",
    slide_mpp: Annotated[
        float | None, Option(metavar="X", help="The um/px of slides that state none.")
    ] = None,
    override_mpp: Annotated[bool, Option("--override-mpp", help="Use --slide-mpp for every slide.")] = False,
    min_tissue: Annotated[float, Option(help="The least fraction of tissue in a tile.")] = 0.5,
    max_tiles: Annotated[Cap, Option(metavar="N", help="Sample at most so many from a slide.")] = None,
    seed: Annotated[int, Option(help="Of that sampling.")] = 0,
    workers: Annotated[Cap, Option(metavar="N", min=1, help="Cores to use. Default: all, up to 8.")] = None,
    restore: Annotated[bool, Option("--restore", help="Bring back the tiles that you removed.")] = False,
    json: Json = False,
    annotations: Annotated[
        Path | None, LabelOption(metavar="DIR", help="SLIDE.xml (ASAP) or SLIDE.geojson (QuPath).")
    ] = None,
    origin: Annotated[
        str | None,
        LabelOption(metavar="level0|bounds", help="What GeoJSON counts from, on a slide with bounds."),
    ] = None,
    unannotated_normal: Annotated[
        bool, LabelOption("--unannotated-normal", help="A slide without a file has no tumour.")
    ] = False,
    partial: Annotated[
        Names, LabelOption(metavar="SLIDE", help="Not all its tumour is outlined. Or 'all'.")
    ] = None,
    min_tumor: Annotated[float, LabelOption(help="The least fraction in a tumour tile.")] = 0.5,
    max_tumor: Annotated[Cap, LabelOption(metavar="N", help="As --max-tiles, for one label.")] = None,
    max_normal: Annotated[Cap, LabelOption(metavar="N", help="As --max-tiles, for one label.")] = None,
    tumor_group: Annotated[Names, LabelOption(metavar="NAME", help="Outlines tumour.")] = None,
    normal_group: Annotated[Names, LabelOption(metavar="NAME", help="Outlines other tissue.")] = None,
    exclude_group: Annotated[Names, LabelOption(metavar="NAME", help="Outlines what gives no tiles.")] = None,
    skip_group: Annotated[Names, LabelOption(metavar="NAME", help="Is not read.")] = None,
) -> None:
    """Cut the tissue of whole-slide images into tiles for `bench data add`. Run it again to resume."""
    from bench.suites.overrides import validated

    options = {
        "size": size,
        "mpp": None if mpp.lower() == "full" else mpp,
        "slide_mpp": slide_mpp,
        "override_mpp": override_mpp,
        "min_tissue": min_tissue,
        "min_tumor": min_tumor,
        "max_tiles": max_tiles,
        "max_tumor": max_tumor,
        "max_normal": max_normal,
        "seed": seed,
        "tumor_groups": tumor_group or (),
        "normal_groups": normal_group or (),
        "excluded_groups": exclude_group or (),
        "skipped_groups": skip_group or (),
        "origin": origin,
    }
    results = bench.tile_slides(
        slides,
        out,
        validated(bench.Tiling, options, "in the options"),
        annotations=annotations,
        unannotated_normal=unannotated_normal,
        partial=partial or (),
        workers=workers,
        restore=restore,
    )
    if json:
        print_json([result.model_dump(mode="json") for result in results])
    else:
        print_rows(["Slide", "um/px", numbers("Tiles"), "Labels", "Left out"], map(_row, results))
    for result in results:
        for text in filter(None, (*result.notes, result.error)):
            note(f"{'Error: ' if result.failed else ''}{result.slide}: {text}")
    if cut := any(result.tiles for result in results):
        note(f"Look at {out / 'overviews'}, then run: bench data add NAME {shlex.quote(str(out))}")
    if not cut or any(result.failed for result in results):
        raise typer.Exit(2)


def _row(result: "bench.SlideResult") -> list[str]:
    parts = result.labels, result.skipped
    counts = [", ".join(f"{count:,} {name}" for name, count in part.items()) for part in parts]
    if result.failed:
        return [result.slide, "", "failed", *counts]
    return [result.slide, f"{result.mpp:.3f}" if result.mpp else "unknown", f"{result.tiles:,}", *counts]
