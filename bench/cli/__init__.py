"""The command line. Each command parses, calls and prints, and imports what it needs only once it runs."""

import sys
from collections.abc import Sequence

import typer

from bench.cli import apply, check, compare, data, export, leaderboard, listing, new, run, tile
from bench.errors import BenchError

app = typer.Typer(
    help="Pretrain self-supervised methods on H&E tiles and compare them fairly.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(run.command)
app.command("list")(listing.command)
app.add_typer(data.app, name="data")
app.command("tile")(tile.command)
app.command("export")(export.command)
app.command("embed")(apply.embed)
app.command("predict")(apply.predict)
app.add_typer(new.app, name="new")
app.command("check")(check.command)
app.command("compare")(compare.command)
app.add_typer(leaderboard.app, name="leaderboard")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="bench")
    except (BenchError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BenchError) else 1)
