"""Rendering a folder of records into the leaderboard's files."""

import json
from collections.abc import Callable
from pathlib import Path

from bench.errors import BenchError
from bench.progress import note
from bench.publishing.chapters import MARK, about_the_data, chapters_of
from bench.publishing.latex import latex
from bench.publishing.markdown import markdown
from bench.publishing.pictures import Picture, stamp_of
from bench.publishing.spreadsheet import spreadsheet
from bench.publishing.webpage import webpage
from bench.results.files import SCHEMA_FILE, read_results
from bench.results.record import Record
from bench.storage import Place, replacing

RECORDS = "records"
OWN_START = 24
"""So many first bytes of a page never change, and tell it from somebody's file of that name."""


def write_leaderboard(results: Place | None = None, out: Place = "leaderboard") -> Path:
    """Renders the records under `results` into `out`, and returns its README. Synthetic ones are left out.

    Without `results`, the records are those in `out`/records if that exists, else those in `results/`.
    Nothing is written until every file is rendered.
    """
    require_own(Path(out))
    files = _rendered(results, Path(out), Picture.draw)
    for path, content in files.items():
        with replacing(path) as temporary:
            temporary.write_bytes(content)
    for path in _old_plots(Path(out), files):
        path.unlink()
    return Path(out, "README.md")


def stale_pages(results: Place | None = None, out: Place = "leaderboard") -> list[Path]:
    """The files that `write_leaderboard` would change, add or remove."""

    def kept(picture: Picture) -> bytes:
        path = Path(out, picture.path)
        return path.read_bytes() if stamp_of(path) == picture.stamp else b""

    def holds(path: Path, content: bytes) -> bool:
        return path.is_file() and content in (path.read_bytes(), _lines_alike(path))

    files = _rendered(results, Path(out), kept)
    return [path for path, content in files.items() if not holds(path, content)] + _old_plots(
        Path(out), files
    )


def require_own(out: Path) -> None:
    if out.is_file():
        raise BenchError(f"{out} is a file. Give --out a folder.")
    for name, text in _pages([], Picture.draw).items():
        if (out / name).exists() and _lines_alike(out / name)[:OWN_START] != text[:OWN_START]:
            raise BenchError(
                f"{out / name} exists and is not a leaderboard. Choose another --out, or move it."
            )


def why_unpublished(record: Record) -> str | None:
    if record.synthetic:
        return "are synthetic, and say nothing about real tissue"
    if any(not key.startswith("protocol.") for key in record.provenance.changes):
        return "had their suite's budget changed by --set; a suite file of your own makes a board for them"
    return None


def publishable(records: list[Record]) -> list[Record]:
    """Tells the user of the rest."""
    reasons = list(map(why_unpublished, records))
    for reason in dict.fromkeys(filter(None, reasons)):
        note(f"Left out {reasons.count(reason):,} records that {reason}.")
    return [record for record, reason in zip(records, reasons, strict=True) if not reason]


def _rendered(results: Place | None, out: Path, content_of: Callable[[Picture], bytes]) -> dict[Path, bytes]:
    published = out / RECORDS
    folder = Path(results or (published if published.is_dir() else "results"))
    if published.is_dir() and folder.resolve() != published.resolve():
        raise BenchError(
            f"{out} shows its own records. Give another --out, or `bench leaderboard add {folder}`."
        )
    records: list[Record] = read_results(folder)
    if not records:
        raise BenchError(f"{folder} holds no records. Make some with `bench run`.")
    note(f"Read {len(records):,} records from {folder}.")
    # A look at one's own results may have boards of changed budgets, which their titles tell.
    own = [] if folder.resolve() == published.resolve() else [r for r in records if not r.synthetic]
    shown = own + publishable([record for record in records if record.synthetic or not own])
    return {out / name: content for name, content in _pages(shown, content_of).items()}


def _pages(records: list[Record], content_of: Callable[[Picture], bytes]) -> dict[str, bytes]:
    chapters, about = chapters_of(records), list(about_the_data(records))
    pictures = {picture.path: content_of(picture) for chapter in chapters for picture in chapter.pictures}
    dialect = {"$comment": MARK, "$schema": "https://json-schema.org/draft/2020-12/schema"}
    texts = {
        "README.md": markdown(chapters, about),
        "index.html": webpage(chapters, about, pictures) + "\n",
        "scores.csv": spreadsheet(chapters),
        "tables.tex": latex(chapters),
        SCHEMA_FILE: json.dumps(dialect | Record.model_json_schema(), indent=1) + "\n",
    }
    return pictures | {name: text.encode() for name, text in texts.items()}


def _lines_alike(path: Path) -> bytes:
    """Whichever line ends git has checked it out with."""
    return path.read_bytes().replace(b"\r\n", b"\n")


def _old_plots(out: Path, files: dict[Path, bytes]) -> list[Path]:
    return [path for path in sorted(out.glob("plots/*.png")) if path not in files and stamp_of(path)]
