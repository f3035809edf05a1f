"""Telling the pictures that bench drew from tiles, wherever they were moved and whatever they are called."""

import struct
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

MAKER = "gcmae-bench"
"""In the `Software` tag of a PNG, or the comment of a JPEG."""
SHEET_WIDTH, SHEET_MARGIN = 1164, 4
HEADER_BYTES = 256
_MAKER, _SHEET_WIDTH = MAKER.encode(), struct.pack(">H", SHEET_WIDTH)


def is_drawn(path: Path) -> bool:
    """Whether it is a plot, a heat map or a contact sheet. Of a tile, only the first bytes are read."""
    if not path.name.lower().endswith((".png", ".jpg", ".jpeg")):
        return False
    with suppress(OSError, Image.DecompressionBombError):
        status = path.stat()
        return _is_drawn(str(path), status.st_ino, status.st_size, status.st_ctime_ns)
    return False


@lru_cache(maxsize=2**18)  # a command may list a folder twice, and opening a file costs more than `stat`
def _is_drawn(path: str, *version: int) -> bool:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        header = file.read(HEADER_BYTES)
    if _MAKER not in header and _SHEET_WIDTH not in header:
        return False
    with Image.open(path) as picture:
        tagged = picture.info.get("Software") == MAKER or picture.info.get("comment") == _MAKER
        return tagged or _is_untagged_sheet(picture)


def _is_untagged_sheet(picture: Image.Image) -> bool:
    """Version 0.1 did not tag its sheets. They have one width, and a white margin all round."""
    if picture.width != SHEET_WIDTH:
        return False
    grey = np.asarray(picture.convert("L"))
    margins = grey[:SHEET_MARGIN], grey[-SHEET_MARGIN:], grey[:, :SHEET_MARGIN], grey[:, -SHEET_MARGIN:]
    return all(margin.mean() > 248 for margin in margins)
