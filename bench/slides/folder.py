"""The folder that tiling fills. A slide counts as cut once its record is there."""

import csv
import io
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, Field

from bench.errors import BenchError
from bench.interfaces.dataset import Sample
from bench.interfaces.settings import Settings
from bench.outputs import Outputs
from bench.progress import note
from bench.slides.job import VERSION, Job, SlideResult, Tiling
from bench.storage import content_hash, read_versioned, write_text
from bench.tiles.folders import MANIFEST, SUMMARY
from bench.tiles.images import load, pixel_hash
from bench.tiles.tables import inert

Place = tuple[int, int, int]
"""A tile's level-0 x, y and side."""
Row = dict[str, str]
FORMAT = 2
COLUMNS = ("path", "slide", "x", "y", "label")
STAGED = ".bench-staged"
OUTPUTS = Outputs("tile")


class Edits(BaseModel):
    """What the user has changed of one slide's tiles, which later runs keep."""

    deleted: set[Place] = set()
    unlisted: set[Place] = set()
    """Tiles whose row was taken out of the manifest."""
    slide_cells: Row = {}
    """Cells that all its rows were given, such as a patient. New tiles get them too."""
    tile_cells: dict[str, Row] = {}
    """By file name."""

    def read_from(self, ours: Mapping[Place, Row], theirs: Mapping[str, Row]) -> None:
        """`ours` are the slide's rows as they were cut, and `theirs` the edited manifest."""
        changes = {}
        for place, row in ours.items():
            if (edited := theirs.get(name := file_name(row))) is not None:
                self.unlisted.discard(place)
                changes[name] = {key: cell for key, cell in edited.items() if cell != row.get(key, "")}
            elif place not in self.deleted:
                self.unlisted.add(place)
        first = next(iter(changes.values()), {})
        self.slide_cells = {
            key: cell
            for key, cell in first.items()
            if key != "label" and all(cells.get(key) == cell for cells in changes.values())
        }
        self.tile_cells = {}
        for name, cells in changes.items():
            if of_tile := {key: cell for key, cell in cells.items() if key not in self.slide_cells}:
                self.tile_cells[name] = of_tile

    def applied(self, rows: Mapping[Place, Row]) -> list[Row]:
        return [
            row | self.slide_cells | self.tile_cells.get(file_name(row), {})
            for place, row in rows.items()
            if place not in self.deleted and place not in self.unlisted
        ]


def file_name(row: Row) -> str:
    return row["path"].replace("\\", "/").rpartition("/")[2]


def read_manifest(path: Path) -> dict[str, Row]:
    """By file name, without the cells that place a tile. Empty if it is no such table any more."""
    content = path.read_bytes()
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")  # Excel's own CSV
    separator = max(",;\t", key=text.partition("\n")[0].count)
    try:
        return {
            file_name(row): {key: cell for key, cell in row.items() if key and key not in ("path", "x", "y")}
            for row in csv.DictReader(io.StringIO(text, newline=""), delimiter=separator, restval="")
        }
    except (KeyError, csv.Error):
        return {}


class SlideFile(Settings):
    path: str
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> "SlideFile":
        return cls(path=str(path.resolve()), size=path.stat().st_size, modified=path.stat().st_mtime_ns)


class SlideRecord(Settings):
    format: int = FORMAT
    key: str
    tiling: Tiling
    file: SlideFile
    slide_mpp: float | None
    span: int
    """A tile's side in level-0 pixels."""
    result: SlideResult
    tiles: list[tuple[int, int, str | None]]
    """Level-0 x and y of the top left corner, and the label. Under a cap they stand in the order sampled."""
    sums: list[list[int]]
    """(2, 3): of the tiles' values and of their squares, by channel."""


class Summary(Settings):
    """While slides are being cut, it holds only the edits."""

    format: int = FORMAT
    tiles: int | None = None
    size: int | None = None
    mpp: float | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    manifest: str | None = None
    """Its hash."""
    edits: dict[str, Edits] = Field(default_factory=dict)


@dataclass(frozen=True)
class TileFolder:
    root: Path

    def summary(self) -> Summary | None:
        """`None` if the folder has none that `bench tile` wrote."""
        with suppress(OSError, ValueError):
            content = (self.root / SUMMARY).read_bytes()
            if re.match(rb'\s*{\s*"format":\s*\d+\s*(}|,\s*"tiles")', content):
                return Summary.model_validate(read_versioned(self.root / SUMMARY, FORMAT))
        return None

    def edits(self, name: str) -> Edits:
        return (self.summary() or Summary()).edits.get(name, Edits())

    def tiles(self, name: str) -> Path:
        return self.root / "tiles" / name

    def tile(self, name: str, x: int, y: int, label: str | None) -> Path:
        """The label is in the name, so that an old copy of the manifest fails once a label has changed."""
        return self.tiles(name) / f"{name}_{x}_{y}{f'_{label}' if label else ''}.png"

    def overview(self, name: str) -> Path:
        return self.root / "overviews" / f"{name}.jpg"

    def record_file(self, name: str) -> Path:
        return self.root / "records" / f"{name}.json"

    def is_record(self, name: str) -> bool:
        """Also if it is cut short."""
        with suppress(OSError), self.record_file(name).open("rb") as file:
            start = re.sub(rb"[\s\d]", b"", file.read(64))
            return b'{"format":,"key":'.startswith(start[:17])
        return False

    def record(self, name: str) -> SlideRecord | None:
        """`None` if there is none, or a damaged one: the slide is then cut again."""
        if self.is_record(name):
            with suppress(FileNotFoundError, ValueError):
                return SlideRecord.model_validate(read_versioned(self.record_file(name), FORMAT))
        return None

    def records(self) -> Iterator[SlideRecord]:
        for file in sorted((self.root / "records").glob("*.json")):
            if (record := self.record(file.stem)) and record.result.slide == file.stem:
                yield record

    def mpp(self, name: str) -> float | None:
        """Of the slide's tiles."""
        if record := self.record(name):
            return record.tiling.mpp or record.slide_mpp
        return (self.summary() or Summary()).mpp

    def finished(self, job: Job) -> SlideResult | None:
        """What came of the job, if its tiles are all here. The slide may have been deleted since."""
        if (record := self.record(job.name)) is None:
            return None
        if job.slide.exists():
            now = SlideFile.of(job.slide)
            if (job.key(), now.size, now.modified) != (record.key, record.file.size, record.file.modified):
                return None
        elif record.key not in map(job.key, range(1, VERSION + 1)):  # it cannot be cut any better now
            return None
        return record.result if self._missing(record) <= self.edits(job.name).deleted else None

    def retire(self, name: str) -> None:
        """Before a slide is cut again. Its files stay until the new ones are ready."""
        if (record := self.record(name)) and record.format == 1:  # which came without receipts
            OUTPUTS.adopt(self.tiles(name), (self.tile(name, *tile).name for tile in record.tiles))
            OUTPUTS.adopt(self.overview(name).parent, [self.overview(name).name])
        self.record_file(name).unlink(missing_ok=True)

    @contextmanager
    def filling(self, name: str) -> Iterator[Path]:
        """Yields an empty folder, whose tiles take the place of the slide's if the block succeeds."""

        def has_the_same_pixels(path: Path) -> bool:
            with suppress(OSError), Image.open(path) as old, Image.open(staged / path.name) as new:
                return pixel_hash(old) == pixel_hash(new)
            return False

        staged = self.root / STAGED / name
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        try:
            yield staged
            replace(OUTPUTS, recognises=has_the_same_pixels).fill(self.tiles(name), staged)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def as_listed(self, result: SlideResult) -> SlideResult:
        """With the counts that the manifest has after the user's edits."""
        edits = self.edits(result.slide)
        if result.failed or edits == Edits() or not (record := self.record(result.slide)):
            return result
        rows = edits.applied(self._rows(record))
        labels = Counter(row["label"] for row in rows if row["label"])
        result = result.model_copy(update={"tiles": len(rows), "labels": dict(sorted(labels.items()))})
        if not (removed := len(record.tiles) - len(rows)):
            return result
        told = f"{removed:,} tiles that you removed stay out. --restore brings them back."
        return result.model_copy(
            update={"skipped": result.skipped | {"removed": removed}, "notes": (*result.notes, told)}
        )

    @contextmanager
    def changing(self, tiling: Tiling, restored: Collection[str] = ()) -> Iterator[None]:
        """There is no manifest until it succeeds: none may give old labels, or a part for the whole.

        A tile that the user has removed stays out, unless its slide is among the `restored`.
        """
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.root / ".lock").acquire(timeout=1)
        except Timeout as error:
            raise BenchError(
                f"Another process is tiling into {self.root}. Wait, or choose another --out."
            ) from error
        with lock:
            manifest, before = self.root / MANIFEST, self.summary() or Summary()
            is_edited = manifest.exists() and before.manifest != content_hash(manifest)
            edits = self._with_new_edits(before.edits, read_manifest(manifest) if is_edited else {}, restored)
            self._write_summary(before.model_copy(update={"format": FORMAT, "edits": edits}))
            if is_edited:
                kept = manifest.replace(manifest.with_stem(f"manifest-edited-{content_hash(manifest)[:8]}"))
                note(f"{manifest} was edited, and is kept as {kept.name}. Its tiles keep their edits.")
            manifest.unlink(missing_ok=True)
            self._write_summary(Summary(edits=edits))
            yield
            self._write_manifest(tiling, edits)
            shutil.rmtree(self.root / STAGED, ignore_errors=True)

    def _with_new_edits(
        self, edits: dict[str, Edits], edited: dict[str, Row], restored: Collection[str]
    ) -> dict[str, Edits]:
        if edited and not any(
            file_name(row) in edited for r in self.records() for row in self._rows(r).values()
        ):
            edited = {}  # a table of something else
        for record in self.records():
            of_slide, rows = edits.setdefault(record.result.slide, Edits()), self._rows(record)
            if edited:
                of_slide.read_from(rows, edited)
            of_slide.deleted = (of_slide.deleted - rows.keys()) | self._missing(record)
        for name in edits.keys() & set(restored):
            edits[name].deleted, edits[name].unlisted = set(), set()
        return {name: of_slide for name, of_slide in edits.items() if of_slide != Edits()}

    def _missing(self, record: SlideRecord) -> set[Place]:
        name = record.result.slide
        return {
            (x, y, record.span) for x, y, label in record.tiles if not self.tile(name, x, y, label).exists()
        }

    def _rows(self, record: SlideRecord) -> dict[Place, Row]:
        name, rows = record.result.slide, {}
        for x, y, label in record.tiles:
            path = f"tiles/{name}/{self.tile(name, x, y, label).name}"
            cells = [path, inert(name), str(x), str(y), label or ""]
            rows[x, y, record.span] = dict(zip(COLUMNS, cells, strict=True))
        return rows

    def _write_manifest(self, tiling: Tiling, edits: dict[str, Edits]) -> None:
        rows: list[Row] = []
        sums = np.zeros((2, 3))
        for record in self.records():
            if not same_scale(record.tiling, tiling):
                continue
            listed = edits.get(record.result.slide, Edits()).applied(self._rows(record))
            rows += listed
            if len(listed) == len(record.tiles):
                sums += record.sums
            else:
                images = (load(Sample(row["path"], self.root / row["path"])) for row in listed)
                sums += sum(map(channel_sums, images))
        headings = dict.fromkeys([*COLUMNS, *(heading for row in rows for heading in row)])
        writer = csv.DictWriter(table := io.StringIO(), headings, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(self.root / MANIFEST, table.getvalue())
        mean, square = sums / max(1, len(rows) * tiling.size**2)
        std = np.sqrt((square - mean**2).clip(0))
        summary = Summary(
            tiles=len(rows),
            size=tiling.size,
            mpp=tiling.mpp,
            mean=(mean / 255).tolist() if rows else None,
            std=(std / 255).tolist() if rows else None,
            manifest=content_hash(self.root / MANIFEST),
            edits=edits,
        )
        self._write_summary(summary)

    def _write_summary(self, summary: Summary) -> None:
        write_text(self.root / SUMMARY, summary.model_dump_json(indent=1))


def channel_sums(image: Image.Image) -> NDArray[np.int64]:
    """(2, 3): of each channel's values, and of their squares."""
    counts = np.reshape(image.histogram(), (3, 256))
    return np.asarray(np.arange(256) ** np.array([[1], [2]]) @ counts.T)


def same_scale(one: Tiling, other: Tiling) -> bool:
    return (one.size, one.mpp) == (other.size, other.mpp)
