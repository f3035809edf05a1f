"""`bench leaderboard`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import bench


def command(
    results: Annotated[
        Path | None,
        Option(metavar="DIR", help="The records. Default: OUT/records if it exists, else results."),
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where README.md goes.")] = Path("leaderboard"),
) -> None:
    """Render records as Markdown tables. Synthetic ones are left out."""
    print(bench.write_leaderboard(results, out))
