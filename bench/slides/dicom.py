"""A DICOM slide is all the files of one series in a folder. OpenSlide opens it through any of them."""

import os
import struct
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from bench.tiles.folders import entries

SERIES = 0x0020, 0x000E
DELIMITERS, ITEM, SEQUENCE_END, UNDEFINED = 0xFFFE, 0xE000, 0xE0DD, 0xFFFFFFFF
LONG_TYPES = {b"OB", b"OD", b"OF", b"OL", b"OV", b"OW", b"SQ", b"SV", b"UC", b"UN", b"UR", b"UT", b"UV"}
LONGEST_UID = 64


def series_in(folder: Path) -> list[list[Path]]:
    """The files of each series, the largest first."""
    found = defaultdict(list)
    for path in entries(folder):
        if uid := series_of(path):
            found[uid].append(path)
    return [sorted(files, key=lambda file: -file.stat().st_size) for files in found.values()]


def series_of(path: Path) -> bytes | None:
    """The SeriesInstanceUID. OpenSlide would read the whole folder again for each file."""
    suffix = path.suffix.lower()
    if suffix[1:].isalpha() and suffix not in (".dcm", ".dicom"):  # an archive may name a file by its UID
        return None
    with suppress(OSError, struct.error), path.open("rb") as file:
        if file.read(132)[128:] != b"DICM":
            return None
        depth = 0
        while True:
            group, element, length = struct.unpack("<HHI", header := file.read(8))
            if group == DELIMITERS:
                if element == SEQUENCE_END:
                    depth -= 1
                elif element == ITEM and length != UNDEFINED:
                    file.seek(length, os.SEEK_CUR)
                continue
            if (kind := header[4:6]) in LONG_TYPES:
                [length] = struct.unpack("<I", file.read(4))
            elif kind.isalpha() and kind.isupper():
                length >>= 16
            if not depth and (group, element) == SERIES:
                return file.read(min(length, LONGEST_UID)).rstrip(b"\0 ")
            if not depth and (group, element) > SERIES:
                break
            if length == UNDEFINED:
                depth += 1
            else:
                file.seek(length, os.SEEK_CUR)
    return None
