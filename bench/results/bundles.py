"""Many records in one zip file. Their predictions mostly have the same tiles and labels, stored once."""

import gzip
import hashlib
import io
import json
import zlib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, ZipInfo

import numpy as np
from numpy.typing import NDArray

from bench import limits
from bench.errors import BenchError
from bench.storage import replacing, require_format

FORMAT = 2
ENDING, FIRST_ENDING = ".records.zip", ".jsonl.gz"
"""Version 1 is the lines alone, without predictions."""
LINES, CONTENTS = "records.jsonl", "contents.json"


class Bundled(NamedTuple):
    text: bytes
    """The record, as one line of JSON."""
    columns: Mapping[str, NDArray[Any]]
    """Of its predictions. Empty without them."""


def is_bundle(path: Path) -> bool:
    return path.name.endswith((ENDING, FIRST_ENDING))


def write_bundled(path: Path, entries: Iterable[Bundled]) -> None:
    """The same entries give the same bytes."""
    lines, arrays = [], dict[str, bytes]()
    listed: list[dict[str, str]] = []
    for text, columns in entries:
        lines.append(text + b"\n")
        listed.append({})
        for name, column in columns.items():
            np.save(file := io.BytesIO(), _narrowed(column))
            member = listed[-1][name] = f"{hashlib.sha256(file.getvalue()).hexdigest()[:16]}.npy"
            arrays[member] = file.getvalue()
    contents = json.dumps({"format": FORMAT, "predictions": listed}).encode()
    members = {CONTENTS: contents, LINES: b"".join(lines), **arrays}
    _require_within_limit(path, {member: len(content) for member, content in members.items()}, listed)
    with replacing(path) as temporary, ZipFile(temporary, "w") as bundle:
        for member, content in members.items():
            bundle.writestr(ZipInfo(member), content, ZIP_DEFLATED, 9)


def read_bundled(path: Path) -> list[Bundled]:
    try:
        return _read_lines(path) if path.name.endswith(FIRST_ENDING) else _read_zip(path)
    except (
        gzip.BadGzipFile,
        BadZipFile,
        zlib.error,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        raise BenchError(f"{path} is damaged. Restore it, or remove it and add its runs again.") from error


def _read_lines(path: Path) -> list[Bundled]:
    with gzip.open(path) as file:
        content = file.read(limits.RECORD_BYTES.most + 1)
    limits.RECORD_BYTES.check(len(content), path)
    return [Bundled(line, {}) for line in content.splitlines()]


def _read_zip(path: Path) -> list[Bundled]:
    with ZipFile(path) as bundle:
        sizes = {member.filename: member.file_size for member in bundle.infolist()}
        _require_within_limit(path, sizes, [])
        contents = json.loads(bundle.read(CONTENTS))
        require_format(path, contents["format"], FORMAT)
        listed = contents["predictions"]
        _require_within_limit(path, sizes, listed)

        @cache
        def array(member: str) -> NDArray[Any]:
            found: NDArray[Any] = np.load(io.BytesIO(bundle.read(member)), allow_pickle=False)
            return found.astype(np.int64) if found.dtype.kind in "iu" else found

        return [
            Bundled(line, {name: array(member) for name, member in members.items()})
            for line, members in zip(bundle.read(LINES).splitlines(), listed, strict=True)
        ]


def _require_within_limit(path: Path, sizes: Mapping[str, int], listed: Iterable[Mapping[str, str]]) -> None:
    """An array counts once for each record that has it."""
    unfolded = sum(sizes[member] for members in listed for member in members.values())
    limits.RECORD_BYTES.check(max(unfolded, sum(sizes.values())), path)


def _narrowed(column: NDArray[Any]) -> NDArray[Any]:
    if column.dtype.kind != "i":
        return column
    return column.astype(np.min_scalar_type(-1 - int(np.abs(column).max(initial=0))))
