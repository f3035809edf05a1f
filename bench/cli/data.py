"""`bench data`."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table
from typer import Argument, Option

import bench
from bench.cli.options import Changes, Names, Overwrite, Suite, names_of, parse_assignments
from bench.cli.output import Json, numbers, print_json, stdout
from bench.errors import counted, some

if TYPE_CHECKING:
    from bench.tiles.summary import DatasetSummary

app = typer.Typer(
    help="Fetch, add and remove datasets, and look at them and their splits.", no_args_is_help=True
)
DATASETS = names_of("datasets")
Name = Annotated[
    str,
    Argument(
        help="One of `bench list datasets`, or a Python file that defines one.", autocompletion=DATASETS
    ),
]


@app.command()
def fetch(
    name: Name,
    to: Annotated[Path | None, Option(metavar="DIR", help="Default: data in BENCH_HOME.")] = None,
    keep: Annotated[bool, Option("--keep", help="Keep archives and slides once they are used.")] = False,
    mirror: Annotated[str | None, Option(metavar="URL", help="Serves the same files by name.")] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask in a terminal.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the size and licence, and stop.")] = False,
) -> None:
    """Download, verify, unpack and add a public dataset. Run it again to resume."""
    from bench.downloads.fetch import fetch_terms

    print(fetch_terms(name, to, keep=keep), flush=True)
    if dry_run:
        return
    if sys.stdin.isatty() and not yes:
        typer.confirm("Download it?", abort=True)
    bench.fetch_dataset(name, to, keep=keep, mirror=mirror)
    _print_added(name)


@app.command()
def add(
    name: Annotated[
        str, Argument(help="One of `bench list datasets`, a Python file, a new name, or 'all' for a pack.")
    ],
    path: Annotated[
        Path, Argument(help="Its folder. Under a new name, also a table, or a Parquet, NumPy or HDF5 file.")
    ],
    labelled: Annotated[
        bool | None, Option("--labelled/--unlabelled", help="Whether its folders are classes.")
    ] = None,
    label: Annotated[
        str | None, Option(metavar="COLUMN", help="The table's column of classes, or one for each, as A,B,C.")
    ] = None,
    group: Annotated[
        str | None,
        Option(
            metavar="REGEX|COLUMN|none",
            help="Finds the patient or slide in each image's path, or names its column. "
            "none says that no two tiles are from one patient.",
        ),
    ] = None,
    split: Annotated[
        str | None,
        Option(metavar="COLUMN|none", help="The column of train, val and test. none makes random splits."),
    ] = None,
    hospital: Annotated[
        str | None,
        Option(metavar="COLUMN|none", help="The column of hospitals, if its heading does not tell."),
    ] = None,
    template: Annotated[
        str | None,
        Option(
            "--path",
            metavar="TEMPLATE",
            help="Names a folder's levels, as '{patient}/{label}/*', or a row's image, as 'train/{id}.tif'.",
        ),
    ] = None,
    patients: Annotated[
        Path | None,
        Option(metavar="FILE", help="A table of slides, with their patient, diagnosis or hospital."),
    ] = None,
    mpp: Annotated[
        float | None, Option(metavar="X", help="The tiles' um/px, at which an export then cuts slides.")
    ] = None,
    disease: Annotated[str | None, Option(help="Lets tables mark cross-disease cells.")] = None,
    cohort: Annotated[
        str | None, Option(metavar="NAME", help="Datasets of one cohort mean the same by a group id.")
    ] = None,
) -> None:
    """Check every image of a dataset on disk and remember its place. The options are for your own data."""
    bench.add_dataset(
        name,
        path,
        labelled=labelled,
        label=label,
        group=group,
        split=split,
        hospital=hospital,
        template=template,
        patients=patients,
        disease=disease,
        cohort=cohort,
        mpp=mpp,
    )
    if name.lower() == "all":
        from bench.tiles.packs import contents_of

        print(f"Added {', '.join(contents_of(path.expanduser()))}.")
        print("Next: bench run --method gcmae --suite small --dry-run")
    else:
        _print_added(name)


@app.command()
def remove(name: Annotated[str, Argument(help="A dataset that was added.", autocompletion=DATASETS)]) -> None:
    """Forget a dataset. Its images and results stay, and `bench cache prune --of` frees its cache."""
    bench.remove_dataset(name)
    print(f"Removed {name.lower()}. No image was deleted.")


@app.command()
def info(
    name: Name,
    sheet: Annotated[
        Path | None, Option(metavar="FILE", help="Write a contact sheet, as PNG or JPEG.")
    ] = None,
    json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Show a dataset's tiles by class, split and hospital, its groups, duplicates and licence."""
    summary = bench.describe_dataset(name)
    if sheet:
        print(f"Wrote {bench.write_contact_sheet(name, sheet, overwrite=overwrite)}.", file=sys.stderr)
    if json:
        print_json(summary.model_dump(mode="json"))
    else:
        _print(summary)


@app.command()
def split(
    name: Name,
    out: Annotated[Path, Option(metavar="FILE.csv", help="Gets path, label, group, repeat, fold and part.")],
    suite: Suite = "demo",
    source: Annotated[
        Names,
        Option(
            metavar="NAMES",
            help="The run's, with that of the cell first. Default: another than this dataset.",
            autocompletion=DATASETS,
        ),
    ] = None,
    settings: Changes = None,
    json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Write which tiles of a target a run trains, validates and tests on."""
    changes = parse_assignments(settings)
    with redirect_stdout(sys.stderr):
        summary = bench.write_splits(
            name, out, suite=suite, source=source or None, settings=changes, overwrite=overwrite
        )
    if json:
        print_json(summary.model_dump(mode="json"))
        return
    repeats = counted(summary.repeats, "repeat")
    print(f"{summary.name} in the suite {summary.suite}: {summary.design}, {repeats}.")
    for text in summary.notes:
        print(f"- {text}")
    print(f"Wrote {summary.rows:,} rows to {out}.")


def _print_added(name: str) -> None:
    """It ends with what was understood, and the next command."""
    summary = bench.describe_dataset(name)
    _print(summary)
    splits = ", ".join(f"{count:,} {part}" for part, count in summary.splits.items())
    sizes = {size for counts in summary.sizes.values() for size in counts}
    mpp = f"{summary.microns_per_pixel:g} um/px" if summary.microns_per_pixel else "an unknown um/px (--mpp)"
    understood = {
        "Classes": some(summary.classes, 10) or "none, so it serves for pretraining alone",
        "Groups": _groups(summary),
        "Split": "none given, so each run draws its own" if "unassigned" in summary.splits else splits,
        "Hospital": some(summary.classes_by_hospital, 10) or "unknown",
        "Scale": f"{sizes.pop() + ' px' if len(sizes) == 1 else 'mixed sizes'} at {mpp}",
    }
    print()
    for title, text in understood.items():
        print(f"{title + ':':<10}{text}")
    typed = shlex.quote(name if name.endswith(".py") else summary.name)
    if summary.question:
        print("Next: say what its ids are, as above.")
    elif summary.classes:
        print(f"Next: bench run --method timm:resnet18.a1_in1k --suite frozen --target {typed}")
    else:
        print(f"Next: bench run --method gcmae --suite small --source {typed}")


def _groups(summary: "DatasetSummary") -> str:
    if not summary.groups:
        return "no patient or slide ids"
    return counted(summary.groups, summary.info.group_kind)


def _print(summary: "DatasetSummary") -> None:
    console, about = stdout(), summary.info
    subject = (f" of {about.disease}" if about.disease else "") + (f" ({about.organ})" if about.organ else "")
    console.print(f"{summary.name}: {summary.tiles:,} tiles{subject}, {_groups(summary)}\n")
    table = Table("Class", *map(numbers, summary.splits), box=None, pad_edge=False)
    parts = summary.classes_by_split
    for label in summary.classes:
        table.add_row(label, *(f"{counts[label]:,}" for counts in parts.values()))
    if summary.unlabelled:
        table.add_row(
            "No label", *(f"{n - sum(parts[split].values()):,}" for split, n in summary.splits.items())
        )
    table.add_row("All", *(f"{count:,}" for count in summary.splits.values()), style="bold")
    console.print(table)
    _print_hospitals(summary)
    _print_sizes(summary.sizes)
    if summary.columns:
        listed = some((f"{name} ({count:,})" for name, count in summary.columns.items()), 20)
        console.print(f"\nColumns, with the number of values in each: {listed}")
    if about.tuning_hospitals:
        console.print(f"Hospitals that are trained on and never scored: {', '.join(about.tuning_hospitals)}")
    console.print(
        f"\nDuplicates: {summary.duplicates:,}; across splits: {summary.duplicates_across_splits:,}"
    )
    if summary.copies_of_test_tiles:
        console.print(
            f"{summary.copies_of_test_tiles:,} training tiles are copies of test tiles; runs leave them out."
        )
    for title, text in [("Licence", about.licence), ("Cite", about.citation)]:
        if text:
            console.print(f"{title}: {text}")
    for caveat in summary.caveats:
        console.print(caveat)
    if summary.classes_in_one_group:
        console.print(
            f"\nWarning: a class that rests on one {about.group_kind} is never both trained and tested on: "
            f"{some(summary.classes_in_one_group, 20)}. "
            f"Add tiles of another {about.group_kind}, or leave the class out.",
            soft_wrap=True,
        )
    if summary.score_by_hospital_alone:
        console.print(
            "\nWarning: class and hospital go together. Knowing only a tile's hospital gives a balanced "
            f"accuracy of {summary.score_by_hospital_alone:.0%}, so an encoder can score well by reading the "
            "stain. `bench run --protocol hospital` shows whether it does.",
            soft_wrap=True,
        )
    if summary.question:
        console.print(f"\n{summary.question}", soft_wrap=True)


def _print_hospitals(summary: "DatasetSummary") -> None:
    if not (summary.classes and summary.classes_by_hospital):
        return
    table = Table("Hospital", *map(numbers, summary.classes), box=None, pad_edge=False)
    for hospital, counts in summary.classes_by_hospital.items():
        table.add_row(hospital, *(f"{count:,}" for count in counts.values()))
    stdout().print()
    stdout().print(table)


def _print_sizes(sizes: dict[str, dict[str, int]]) -> None:
    different = {size for counts in sizes.values() for size in counts}
    if len(different) <= 1 and all(len(set(size.split("x"))) == 1 for size in different):
        return
    stdout().print("\nEach image's central square is used, and resized. Their sizes in pixels:")
    for label, counts in sizes.items():
        listed = some((f"{size} ({count:,})" for size, count in counts.items()), 3)
        stdout().print(f"  {label or 'No label'}: {listed}")
