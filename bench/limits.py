"""The largest inputs that are accepted. Each is checked before the work that it bounds."""

from pathlib import Path
from typing import NamedTuple

from bench.errors import BenchError


class Limit(NamedTuple):
    most: int
    unit: str
    hint: str

    def excess(self, found: int) -> str | None:
        return f"more than the limit of {self.most:,} {self.unit}. {self.hint}" if found > self.most else None

    def check(self, found: int, subject: object) -> None:
        if excess := self.excess(found):
            raise BenchError(f"{subject} has {excess}.")

    def read(self, path: Path) -> bytes:
        """For a limit in bytes."""
        self.check(path.stat().st_size, path)
        return path.read_bytes()


IMAGE_PIXELS = Limit(80_000_000, "pixels", "Cut it into tiles with `bench tile`")
SLIDE_PIXELS = Limit(175_000_000, "pixels in one piece", "Save it as a tiled TIFF")
TABLE_BYTES = Limit(500_000_000, "bytes", "Leave out the columns that are not needed")
TABLE_ROWS = Limit(3_000_000, "rows", "Divide it into several datasets")
TABLE_CELLS = Limit(50_000_000, "cells", "Delete the rows and columns that are not needed")
WORKBOOK_BYTES = Limit(200_000_000, "bytes unpacked", "Save its sheet as CSV")
PACKED_BYTES = Limit(1_000_000_000_000, "bytes of images", "Divide it into several files")
ARRAYS = Limit(10_000, "arrays", "Stack its images in one array")
ANNOTATION_BYTES = Limit(500_000_000, "bytes", "Export only the annotations, without detections")
VERTICES = Limit(5_000_000, "vertices", "Export only the annotations, and simplify them")
CROSSINGS = Limit(50_000, "crossings with itself", "Simplify it, or draw it again")
ARCHIVE_FILES = Limit(3_000_000, "files", "Unpack it yourself, and use `bench data add`")
ARCHIVE_BYTES = Limit(1_000_000_000, "bytes unpacked", "Unpack it yourself, and use `bench data add`")
"""Or twice what the dataset states, if that is more."""
SUITE_BYTES = Limit(1_000_000, "bytes", "Check that it is a suite")
RECORD_BYTES = Limit(500_000_000, "bytes unpacked", "Move it out of the folder")
