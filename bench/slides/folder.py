"""The folder that tiling fills. A slide counts as cut once its record is there."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from bench.errors import BenchError
from bench.interfaces.settings import Settings
from bench.progress import note
from bench.slides.job import Job, SlideResult, Tiling
from bench.storage import content_hash, read_versioned, write_text
from bench.tiles.own_reading import MANIFEST, SUMMARY
from bench.tiles.tables import inert

FORMAT = 1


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
    """Level-0 x and y of the top left corner, and the label. Under a cap they stand in the order drawn."""
    sums: list[list[int]]
    """(2, 3): of the tiles' values and of their squares, by channel."""


@dataclass(frozen=True)
class TileFolder:
    root: Path

    @property
    def is_ours(self) -> bool:
        return (self.root / SUMMARY).exists()

    def tiles(self, name: str) -> Path:
        return self.root / "tiles" / name

    def tile(self, name: str, x: int, y: int, label: str | None) -> Path:
        """The label is in the name, so that an old copy of the manifest fails once a label has changed."""
        return self.tiles(name) / f"{name}_{x}_{y}{f'_{label}' if label else ''}.png"

    def overview(self, name: str) -> Path:
        return self.root / "overviews" / f"{name}.jpg"

    def record_file(self, name: str) -> Path:
        return self.root / "records" / f"{name}.json"

    def record(self, name: str) -> SlideRecord | None:
        """`None` if there is none, or a damaged one: the slide is then cut again."""
        with suppress(FileNotFoundError, ValueError):
            return SlideRecord.model_validate(read_versioned(self.record_file(name), FORMAT))
        return None

    def records(self) -> Iterator[SlideRecord]:
        return filter(
            None, (self.record(file.stem) for file in sorted((self.root / "records").glob("*.json")))
        )

    def mpp(self, name: str) -> float | None:
        """Of the slide's tiles."""
        if record := self.record(name):
            return record.tiling.mpp or record.slide_mpp
        with suppress(OSError, ValueError, KeyError, TypeError):
            return float(json.loads((self.root / SUMMARY).read_bytes())["mpp"])
        return None

    def finished(self, job: Job) -> SlideResult | None:
        """What came of the job, if its tiles are all here. The slide may have been deleted since."""
        record = self.record(job.name)
        if record is None or record.key != job.key:
            return None
        if job.slide.exists():
            now = SlideFile.of(job.slide)
            if (now.size, now.modified) != (record.file.size, record.file.modified):
                return None
        whole = all(self.tile(job.name, *tile).exists() for tile in record.tiles)
        return record.result if whole else None

    @contextmanager
    def changing(self, tiling: Tiling) -> Iterator[None]:
        """There is no manifest until it succeeds: none may give old labels, or a part for the whole."""
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.root / ".lock").acquire(timeout=1)
        except Timeout as error:
            raise BenchError(
                f"Another process is tiling into {self.root}. Wait, or choose another --out."
            ) from error
        with lock:
            self._retire_manifest()
            write_text(self.root / SUMMARY, json.dumps({"format": FORMAT}))
            yield
            self._write_manifest(tiling)

    def _retire_manifest(self) -> None:
        if not (manifest := self.root / MANIFEST).exists():
            return
        with suppress(FileNotFoundError, ValueError):
            if read_versioned(self.root / SUMMARY, FORMAT).get("manifest") == content_hash(manifest):
                manifest.unlink()
                return
        kept = manifest.rename(manifest.with_stem(f"manifest-edited-{content_hash(manifest)[:8]}"))
        note(f"{manifest} was edited and is kept as {kept.name}.")

    def _write_manifest(self, tiling: Tiling) -> None:
        table, sums, count = io.StringIO(), np.zeros((2, 3)), 0
        writer = csv.writer(table, lineterminator="\n")
        writer.writerow(["path", "slide", "x", "y", "label"])
        for record in self.records():
            if not same_scale(record.tiling, tiling):
                continue
            name = record.result.slide
            for x, y, label in record.tiles:
                writer.writerow(
                    [self.tile(name, x, y, label).relative_to(self.root).as_posix(), inert(name), x, y, label]
                )
            sums, count = sums + record.sums, count + len(record.tiles)
        write_text(self.root / MANIFEST, table.getvalue())
        mean, square = sums / max(1, count * tiling.size**2)
        deviation = np.sqrt((square - mean**2).clip(0))
        summary = {
            "format": FORMAT,
            "tiles": count,
            "size": tiling.size,
            "mpp": tiling.mpp,
            "mean": (mean / 255).tolist() if count else None,
            "std": (deviation / 255).tolist() if count else None,
            "manifest": content_hash(self.root / MANIFEST),
        }
        write_text(self.root / SUMMARY, json.dumps(summary, indent=1))


def same_scale(one: Tiling, other: Tiling) -> bool:
    return (one.size, one.mpp) == (other.size, other.mpp)
