"""`bench new`."""

from typing import Annotated

import typer

import bench
from bench.cli.options import Overwrite

app = typer.Typer(help="Start a plug-in of your own.", no_args_is_help=True)


@app.command()
def method(
    name: Annotated[str, typer.Argument(help="As tables will show it.")], overwrite: Overwrite = False
) -> None:
    """Write NAME.py, a working method to change into your own."""
    path = bench.new_method(name, overwrite=overwrite)
    print(f"Wrote {path}. Run it with:\n  bench run --method ./{path} --protocol transfer")
