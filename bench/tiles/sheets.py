"""The cells of a text file, a workbook, a list of JSON records or a Parquet file, as text."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bench import limits
from bench.errors import BenchError

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

WORKBOOK_SUFFIXES, PARQUET_SUFFIXES = (".xlsx", ".xlsm", ".xls"), (".parquet", ".pq")
JSON_SUFFIXES = (".json", ".jsonl")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", *JSON_SUFFIXES, *WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES)
SEPARATORS = "\t,;|"
"""A tab comes first, so that a table of one column may have commas in its cells."""
ENCODINGS = ("utf-8", "windows-1252")
"""Of a file that does not begin with the mark of UTF-8 or UTF-16."""
Lines = Iterator[tuple[int, list[str]]]
"""Each row with its number, without empty rows and without the empty cells at a row's end."""


class Sheet(NamedTuple):
    name: str
    height: int
    readings: list[Callable[[], Lines]]
    """Text has one for each separator that it holds, and its header tells which is right."""


def read_sheets(path: Path) -> list[Sheet]:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        columns = parquet_columns(path)
        return [_sheet("", [list(columns), *zip(*columns.values(), strict=True)])]
    limits.TABLE_BYTES.check(path.stat().st_size, path)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _workbook(path)
    text = _text(path)
    if path.suffix.lower() in JSON_SUFFIXES:
        return [_records(path, text)]
    separators = [mark for mark in SEPARATORS if mark in text or mark == SEPARATORS[0]]
    return [Sheet("", text.count("\n"), [partial(_separated, path, text, mark) for mark in separators])]


def read_cells(path: Path) -> list[list[str]]:
    """For a text that may lack a header, and has no separator within a cell."""
    text = _text(path)
    return [cells for _, cells in _separated(path, text, max(SEPARATORS, key=text.count))]


def as_text(value: Any) -> str:
    """As a spreadsheet shows it."""
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if isinstance(value, list):
        return " ".join(map(as_text, value))
    if isinstance(value, date):
        return value.strftime("%d-%b-%Y")
    return str(value)


@contextmanager
def reading_as(kind: str, path: Path) -> Iterator[None]:
    """Each library has errors of its own for a damaged file."""
    try:
        yield
    except (BenchError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise BenchError(f"Cannot read {path} as {kind} ({error}). Check that it is whole.") from error


def open_parquet(path: Path) -> "ParquetFile":
    from pyarrow.parquet import ParquetFile

    with reading_as("Parquet", path):
        file = ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    limits.TABLE_ROWS.check(file.metadata.num_rows, path)
    limits.TABLE_CELLS.check(file.metadata.num_rows * file.metadata.num_columns, path)
    return file


def parquet_columns(path: Path) -> dict[str, list[str]]:
    """Those that hold plain values. Hugging Face's numbered classes get their names."""
    with open_parquet(path) as file, reading_as("Parquet", path):
        schema, about = file.schema_arrow, file.metadata
        leaves = {path: path.rpartition(".")[2] for field in schema for path in _plain(field)}
        groups = map(about.row_group, range(about.num_row_groups))
        chunks = (group.column(number) for group in groups for number in range(about.num_columns))
        sizes = (
            one.total_uncompressed_size
            for one in chunks
            if one.path_in_schema.partition(".list.")[0] in leaves
        )
        limits.TABLE_BYTES.check(sum(sizes), path)
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        columns = {}
        for leaf, short in leaves.items():
            name = short if leaf not in schema.names and list(leaves.values()).count(short) == 1 else leaf
            columns[name] = list(map(as_text, file.read([leaf]).flatten().column(0).to_pylist()))
            feature = features.get("info", {}).get("features", {}).get(name, {})
            if isinstance(feature, dict) and (classes := feature.get("names")):
                named = {"-1": ""} | {str(number): label for number, label in enumerate(classes)}
                columns[name] = [named.get(cell, cell) for cell in columns[name]]
        return columns


def _plain(field: Any) -> list[str]:
    """The paths of its plain values. A list counts only as a label, since it may as well be an embedding."""
    if str(field.type).startswith("struct"):
        if field.type.get_field_index("bytes") >= 0:
            return []
        return [f"{field.name}.{one.name}" for one in field.type if _plain(one) == [one.name]]
    is_label = re.fullmatch(r"(?i)(label|class|target)(e?s)?", field.name)
    return [field.name] if "binary" not in str(field.type) and (is_label or not field.type.num_fields) else []


def _records(path: Path, text: str) -> Sheet:
    with reading_as("a list of JSON records", path):
        is_list = text.lstrip().startswith("[")
        records = (
            json.loads(text) if is_list else [json.loads(line) for line in text.split("\n") if line.strip()]
        )
        names = list(dict.fromkeys(name for record in records for name in record))
        limits.TABLE_CELLS.check(len(records) * len(names), path)
        return _sheet("", [names, *(list(map(record.get, names)) for record in records)])


def _text(path: Path) -> str:
    from bs4 import UnicodeDammit

    decoded = UnicodeDammit(limits.TABLE_BYTES.read(path), user_encodings=ENCODINGS)
    text = decoded.unicode_markup or ""
    if text and ("\0" in text or not str(decoded.original_encoding).startswith(("utf-16", *ENCODINGS))):
        raise BenchError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as 'CSV UTF-8'.")
    text = io.StringIO(text, newline=None).read()
    limits.TABLE_ROWS.check(text.count("\n") - 1, path)
    limits.TABLE_CELLS.check(max(map(text.count, SEPARATORS)), path)
    return text


def _separated(path: Path, text: str, separator: str) -> Lines:
    text = re.sub(rf'" +(?=[{separator}\n]|$)', '"', text)  # padding after a quoted cell
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        yield from _trimmed((reader.line_num, row) for row in reader)
    except csv.Error as error:
        raise BenchError(f"{path}, line {reader.line_num}: {error}. Look for an open quote.") from error


def _workbook(path: Path) -> list[Sheet]:
    import pandas as pd

    with reading_as("a workbook", path), warnings.catch_warnings(action="ignore"):  # of styles and charts
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as packed:
                limits.WORKBOOK_BYTES.check(sum(entry.file_size for entry in packed.infolist()), path)
        with pd.ExcelFile(
            path, engine_kwargs={} if zipfile.is_zipfile(path) else {"formatting_info": True}
        ) as book:
            if hasattr(book.book, "worksheets"):  # pandas fills the whole rectangle around their cells
                sizes = ((one.max_row or 0) * (one.max_column or 0) for one in book.book.worksheets)
                limits.TABLE_CELLS.check(sum(sizes), path)
            sheets = []
            for name, frame in pd.read_excel(book, None, header=None, dtype=object, na_filter=False).items():
                cells = frame.fillna("#ERROR!").to_numpy(copy=True)  # only a failed formula is missing
                for top, bottom, column in _merged(book.book, name):
                    cells[top + 1 : bottom, column : column + 1] = cells[top : top + 1, column : column + 1]
                sheets.append(_sheet(str(name), cells.tolist()))
    return sheets


def _merged(book: Any, name: str | int) -> list[tuple[int, int, int]]:
    """The first row, the row after the last, and the column. Only the first holds the value that all show."""
    if not hasattr(book, "worksheets"):
        return [merged[:3] for merged in book.sheet_by_name(name).merged_cells]
    from openpyxl.utils.cell import column_index_from_string

    with book[name]._get_source() as xml:  # openpyxl lists them only if it holds every cell in memory
        found = re.findall(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"', xml.read())
    return [(int(top) - 1, int(end), column_index_from_string(left.decode()) - 1) for left, top, end in found]


def _sheet(name: str, rows: list[Any]) -> Sheet:
    return Sheet(name, len(rows), [lambda: _trimmed(enumerate((map(as_text, row) for row in rows), 1))])


def _trimmed(rows: Iterable[tuple[int, Iterable[str]]]) -> Lines:
    for line, row in rows:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells
