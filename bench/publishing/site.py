"""Rendering a folder of records into the leaderboard's files."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

from bench.errors import BenchError
from bench.evaluation.metrics import METRICS
from bench.outputs import Outputs, is_unedited, written_in
from bench.progress import note
from bench.publishing import markdown, webpages
from bench.publishing.chapters import MARK, Chapter, about_the_data, chapters_of
from bench.publishing.findings import findings_of
from bench.publishing.front import front_of
from bench.publishing.latex import all_tables
from bench.publishing.pictures import Picture, stamp_of
from bench.results.files import SCHEMA_FILE, read_results
from bench.results.published import INDEX, Index, PublishedBoard
from bench.results.record import RANKED_BY, Record, changes_of, is_tuning
from bench.results.scores import score_rows
from bench.storage import Place, content_hash
from bench.tiles.registrations import dataset_files
from bench.tiles.tables import inert

RECORDS = "records"
Drawing = Callable[[Picture], dict[str, bytes]]
VARYING = ("plots/*", "boards/*", "findings.*")
"""The files that depend on which boards there are."""
FIXED_START = 24
"""So many first bytes of a page never change, and tell it from somebody's file of that name."""
OTHER_METRICS = [name for name in METRICS if name != RANKED_BY]
CSV_COLUMNS = f"""
    board suite protocol protocol_version table rank method variant source target setting
    {RANKED_BY} low high optimistic repeats repeat_std seeds seed_std {" ".join(OTHER_METRICS)}
    floor supervised outside_data collapsed sampled parameters flops seconds rate_factors commands
    name main_metric score design seeded ties best_floor over_floor over_floor_low over_floor_high
    over_floor_p beats_floor licence
""".split()


def write_leaderboard(
    results: Place | None = None, out: Place = "leaderboard", *, overwrite: bool = False
) -> Path:
    """Renders the records under `results` into `out`, and returns its README. Synthetic ones are left out.

    Without `results`, the records are those in `out`/records if that exists, else those in `results/`.
    Nothing is written until every file is rendered. Only `overwrite` replaces a page that was edited.
    """
    out = Path(out)
    folder = _records_folder(results, out)
    files = _rendered(folder, out, Picture.draw)
    changed = [path for path, content in files.items() if not _holds(path, content)]
    outputs = claim_pages(folder, out, changed, overwrite)
    for path, content in files.items():
        if path in changed and path.exists() and path.name not in written_in(path.parent) and not overwrite:
            _keep_a_copy(path, content)
        # The claim has let it pass.
        replace(outputs, overwrite=outputs.overwrite or path.exists()).write(path, content)
    for path in _left_over(out, files):
        outputs.adopt(path.parent, [path.name])  # it may be of another folder of records
        outputs.remove(path)
    return out / "README.md"


def stale_pages(results: Place | None = None, out: Place = "leaderboard") -> list[Path]:
    """The files that `write_leaderboard` would change, add or remove."""
    files = _rendered(_records_folder(results, Path(out)), Path(out), lambda plot: plot.kept_in(Path(out)))
    stale = [path for path, content in files.items() if not _holds(path, content)]
    return stale + _left_over(Path(out), files)


def claim_pages(folder: Path, out: Path, paths: list[Path] | None, overwrite: bool) -> Outputs:
    """For the records in `folder`. Without `paths`, it claims the pages that any rendering may write."""
    if paths is None:
        paths = [*(out / name for name in _pages([], Picture.draw)), *filter(_is_generated, _varying(out))]
    if folder.resolve() == (out / RECORDS).resolve():  # its own records take over from any others
        paths = [path for path in paths if not (is_unedited(path) and _is_generated(path))]
    outputs = Outputs("leaderboard", folder, overwrite, _is_generated)
    outputs.claim(paths, dataset_files(paths))
    return outputs


def _is_generated(path: Path) -> bool:
    return path.is_file() and (_lines_alike(path).startswith(_fixed_starts()) or bool(stamp_of(path)))


@cache
def _fixed_starts() -> tuple[bytes, ...]:
    return tuple(text[:FIXED_START] for text in _pages([], Picture.draw).values())


def _varying(out: Path) -> list[Path]:
    return sorted(path for pattern in VARYING for path in out.glob(pattern) if path.suffix != ".bak")


def _keep_a_copy(path: Path, content: bytes) -> None:
    """Without a receipt, nothing tells a line that somebody added from a score that has changed."""
    old = _lines_alike(path).replace(b"; edits will be lost.", b".")  # the first line in version 0.1
    if path.suffix == ".png" or set(old.splitlines()) <= set(content.splitlines()):
        return
    outputs = Outputs("leaderboard", content_hash(path))
    outputs.write(copy := outputs.place_for(path.with_name(f"{path.name}.bak")), path.read_bytes())
    note(f"{path} may have been edited, so a copy is kept as {copy.name}.")


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and content in (path.read_bytes(), _lines_alike(path))


def why_unpublished(record: Record) -> str | None:
    if record.synthetic:
        return "are synthetic, and say nothing about real tissue"
    if is_tuning(record):
        return "are scores on the tuning data, not on test tiles"
    if any(not key.startswith("protocol.") for key in changes_of(record)):
        return "had their suite's budget changed by --set; a suite file of your own makes a board for them"
    return None


def publishable(records: list[Record]) -> list[Record]:
    """Tells the user of the rest."""
    reasons = list(map(why_unpublished, records))
    for reason in dict.fromkeys(filter(None, reasons)):
        note(f"Left out {reasons.count(reason):,} records that {reason}.")
    return [record for record, reason in zip(records, reasons, strict=True) if not reason]


def _records_folder(results: Place | None, out: Path) -> Path:
    published = out / RECORDS
    folder = Path(results or (published if published.is_dir() else "results"))
    if published.is_dir() and folder.resolve() != published.resolve():
        raise BenchError(
            f"{out} shows its own records. Give another --out, or `bench leaderboard add {folder}`."
        )
    return folder


def _rendered(folder: Path, out: Path, draw: Drawing) -> dict[Path, bytes]:
    records: list[Record] = read_results(folder)
    if not records:
        raise BenchError(f"{folder} holds no records. Make some with `bench run`.")
    note(f"Read {len(records):,} records from {folder}.")
    # A look at one's own results may have boards of changed budgets, which their titles tell.
    private = [] if folder.resolve() == (out / RECORDS).resolve() else [r for r in records if not r.synthetic]
    shown = private + publishable([record for record in records if record.synthetic or not private])
    return {out / name: content for name, content in _pages(shown, draw).items()}


def _pages(records: list[Record], draw: Drawing) -> dict[str, bytes]:
    chapters, about = chapters_of(records), about_the_data(records)
    front, findings = front_of(chapters), findings_of(chapters)
    index = Index(
        boards=[PublishedBoard.of(one.name, one.board) for one in chapters if not one.is_superseded]
    )
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    texts = {
        "README.md": markdown.front_page(front, chapters, about, bool(findings)),
        "index.html": webpages.front_page(front, chapters, about, bool(findings)),
        "scores.csv": spreadsheet(chapters),
        "tables.tex": all_tables(chapters),
        SCHEMA_FILE: _json(dialect | Record.model_json_schema()),
        INDEX: _json(index.model_dump()),
    }
    for suffix, renderer in {"md": markdown, "html": webpages}.items():
        texts |= {f"boards/{chapter.name}.{suffix}": renderer.board_page(chapter) for chapter in chapters}
        if findings:
            texts[f"findings.{suffix}"] = renderer.findings_page(findings)
    files = {name: text.encode() for name, text in texts.items()}
    for picture in chain(front.pictures if front else (), *(chapter.pictures for chapter in chapters)):
        files |= draw(picture)
    return files


def _json(document: dict[str, object]) -> str:
    return json.dumps({"$comment": MARK} | document, indent=1) + "\n"


def _lines_alike(path: Path) -> bytes:
    """Whichever line ends git has checked it out with."""
    return path.read_bytes().replace(b"\r\n", b"\n")


def _left_over(out: Path, files: dict[Path, bytes]) -> list[Path]:
    """Those of boards that are gone. A file stays unless the receipt shows it to be ours, and unedited."""
    return [path for path in _varying(out) if path not in files and is_unedited(path) and _is_generated(path)]


def spreadsheet(chapters: Sequence[Chapter]) -> str:
    rows = [row | {"board": chapter.name} for chapter in chapters for row in score_rows(chapter.board)]
    extras = sorted({key for row in rows for key in row}.difference(CSV_COLUMNS))
    writer = csv.DictWriter(file := io.StringIO(), [*CSV_COLUMNS, *extras], lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _csv_cell(value) for key, value in row.items()} for row in rows)
    return file.getvalue()


def _csv_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}"
    return inert(" ".join(value.splitlines())) if isinstance(value, str) else value
