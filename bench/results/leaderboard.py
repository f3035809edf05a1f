"""The leaderboard page."""

import os
from pathlib import Path

from bench.errors import BenchError
from bench.progress import note
from bench.results.boards import titled
from bench.results.files import read_results
from bench.results.markdown import markdown_lines
from bench.storage import write_text

MARK = "<!-- Written by `bench leaderboard`; edits will be lost. -->"


def write_leaderboard(
    results: str | os.PathLike[str] | None = None, out: str | os.PathLike[str] = "leaderboard"
) -> Path:
    """Renders the records under `results` into `out`/README.md, leaving out the synthetic ones.

    Without `results`, the records are those in `out`/records if that exists, else those in `results/`.
    """
    page, published = Path(out) / "README.md", Path(out) / "records"
    if page.exists() and not page.read_bytes().startswith(MARK.encode()):
        raise BenchError(f"{page} exists and is not a leaderboard. Choose another --out, or move it.")
    folder = results or (published if published.is_dir() else "results")
    records = read_results(folder)
    if not records:
        raise BenchError(f"{folder} holds no records. Make some with `bench run`.")
    real = [record for record in records if not record.synthetic]
    note(f"Read {len(records)} records from {folder}.")
    if len(real) < len(records):
        note(f"Left out {len(records) - len(real)} synthetic records, which say nothing about real tissue.")
    lines = [line for title, board in titled(real).items() for line in markdown_lines(title, board)]
    empty = ["No results on real tiles yet. Synthetic scores stay off the leaderboard.", ""]
    write_text(page, "\n".join([MARK, "", "# Leaderboard", "", *(lines or empty)]))
    return page
