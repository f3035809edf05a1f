"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bench.cli.completion import suites

SLIDE, REBUILDING = "Scale and tissue", "For a network that is not plain timm"
Names = list[str] | None

Suite = Annotated[str, Option(metavar="NAME", help="A built-in suite or a TOML file.", autocompletion=suites)]
Changes = Annotated[
    Names,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="A suite key, protocol.KEY, method.KEY or, for one method, NAME.KEY. Repeatable.",
    ),
]
Seed = Annotated[int, Option(help="Of training. The suite fixes the splits.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or mps.")]
Precision = Annotated[str, Option(help="Of training: auto, fp32, bf16 or fp16.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Also replace files that are not this job's output. Never an input.")
]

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
