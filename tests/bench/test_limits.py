"""Each limit at its real size, in a process whose memory and processor time are capped."""

import gzip
import json
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import tifffile

import bench
import scans
import toys
from bench import limits
from bench.archives import unpack

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
CAPPED = """
import resource, sys
from pathlib import Path
import bench
from bench.archives import unpack
from bench.results.files import read_results
from bench.slides.formats import open_slide
from bench.slides.regions import read_regions
from bench.suites.suite import load_suite
from bench.tiles.images import decode_all
from bench.tiles.tables import read_table
held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (held + 2**30,) * 2)
for name, call in zip(sys.argv[1::2], sys.argv[2::2]):
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(0)[:2])) + 30, -1))
    try:
        eval(call, globals(), {"path": Path(name)})
    except bench.BenchError as error:
        print(error)
    else:
        print("accepted")
"""
IMAGE = "list(decode_all('', [bench.Sample(str(path), path, None)], repr))"
TABLE, OUTLINES = "read_table(path, 'path')", "read_regions(path, bench.Tiling())"
ADD, SLIDE = "bench.add_dataset('lab', path, group='none')", "open_slide(path)"


def png_header(name, side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return written(name, b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))


def written(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content)
    return name


def sparse(name, limit):
    Path(name).parent.mkdir(exist_ok=True)
    with Path(name).open("wb") as file:
        file.truncate(limit.most + 1)
    return name


def zeros(name, limit):
    return written(name, gzip.compress(bytes(10**7)) * (limit.most // 10**7 + 1))


def hollow(name, *shapes):
    """An HDF5 file whose arrays have no data."""
    with h5py.File(name, "w") as file:
        for number, shape in enumerate(shapes):
            file.create_dataset(f"images{number}", shape, np.uint8)
    return name


def packed_zeros(name, member, size):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(member, bytes(size))
    return name


def capped(cases):
    command = [sys.executable, "-c", CAPPED, *(part for case in cases for part in case)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
def test_input_past_each_limit_is_refused_by_name_within_a_gigabyte_and_half_a_minute():
    scribble = np.random.default_rng(0).integers(0, 10**5, (100_000, 2))
    member = tarfile.TarInfo("big")
    member.size = 10**12
    pd.DataFrame({"path": np.zeros(limits.TABLE_ROWS.most + 1, np.uint8)}).to_parquet("rows.parquet")
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["ZZ1000000"] = "path"
    book.save("wide.xlsx")
    tifffile.imwrite("a.tif", shape=(14_000, 14_000, 3), dtype=np.uint8, rowsperstrip=14_000)
    cases = [
        (limits.SLIDE_PIXELS, png_header("c.png", 13_300), SLIDE),
        (limits.SLIDE_PIXELS, png_header("d.png", 100_000), SLIDE),
        (limits.SLIDE_PIXELS, "a.tif", SLIDE),
        (limits.WORKBOOK_BYTES, packed_zeros("a.xlsx", "xl/a.xml", limits.WORKBOOK_BYTES.most + 1), ADD),
        (limits.TABLE_CELLS, "wide.xlsx", ADD),
        (limits.TABLE_ROWS, "rows.parquet", ADD),
        (limits.TABLE_ROWS, hollow("a.h5", (limits.TABLE_ROWS.most + 1, 8, 8, 3)), ADD),
        (limits.IMAGE_PIXELS, hollow("b.h5", (2, 10_000, 10_000, 3)), ADD),
        (limits.PACKED_BYTES, hollow("c.h5", (10**6, 1000, 1000, 3)), ADD),
        (limits.ARRAYS, hollow("d.h5", *[(8, 8, 3)] * (limits.ARRAYS.most + 1)), ADD),
        (limits.IMAGE_PIXELS, png_header("a.png", 9000), IMAGE),
        (limits.IMAGE_PIXELS, png_header("b.png", 100_000), IMAGE),
        (limits.TABLE_BYTES, sparse("a.csv", limits.TABLE_BYTES), TABLE),
        (limits.TABLE_ROWS, written("b.csv", b"path\n" + b"a\n" * (limits.TABLE_ROWS.most + 1)), TABLE),
        (limits.TABLE_CELLS, written("c.csv", b"path" + b",x" * 10_000 + b"\na" * 10_000), TABLE),
        (limits.ANNOTATION_BYTES, sparse("a.xml", limits.ANNOTATION_BYTES), OUTLINES),
        (limits.VERTICES, written("b.xml", b"<Coordinate />" * (limits.VERTICES.most + 1)), OUTLINES),
        (limits.VERTICES, written("a.geojson", b"[" + b"[1,2]," * limits.VERTICES.most), OUTLINES),
        (limits.CROSSINGS, str(scans.asap("c.xml", ("Tumor", scribble))), OUTLINES),
        (limits.ARCHIVE_BYTES, zeros("a.gz", limits.ARCHIVE_BYTES), "unpack(path, Path('out'))"),
        (limits.ARCHIVE_BYTES, written("a.tar", member.tobuf()), "unpack(path, Path('out'))"),
        (limits.SUITE_BYTES, sparse("a.toml", limits.SUITE_BYTES), "load_suite(str(path))"),
        (limits.RECORD_BYTES, zeros("a/a.jsonl.gz", limits.RECORD_BYTES), "read_results(path.parent)"),
        (limits.RECORD_BYTES, sparse("b/a.json", limits.RECORD_BYTES), "read_results(path.parent)"),
    ]
    for (limit, name, call), message in zip(cases, capped(case[1:] for case in cases), strict=True):
        assert name in message or call == SLIDE  # whose caller names it
        assert f"limit of {limit.most:,} {limit.unit}" in message
    assert not list(Path("out").iterdir())


def test_the_files_of_an_archive_are_limited_and_a_dataset_may_state_a_larger_size(monkeypatch):
    with zipfile.ZipFile("a.zip", "w") as zipped:
        for name in "abc":
            zipped.writestr(name, bytes(100))
    monkeypatch.setattr(limits, "ARCHIVE_BYTES", limits.ARCHIVE_BYTES._replace(most=10))
    with pytest.raises(bench.BenchError, match="limit of 298 bytes"):
        unpack(Path("a.zip"), Path("out"), 149)
    assert unpack(Path("a.zip"), Path("out"), 150) == list("abc")
    monkeypatch.setattr(limits, "ARCHIVE_FILES", limits.ARCHIVE_FILES._replace(most=2))
    with pytest.raises(bench.BenchError, match="limit of 2 files"):
        unpack(Path("a.zip"), Path("out"), 150)


@pytest.mark.slow
def test_ten_thousand_outlines_are_read_under_the_same_caps():
    squares = [scans.square(x, y, x + 5, y + 5) for x in range(0, 1000, 10) for y in range(0, 1000, 10)]
    written("a.geojson", json.dumps([scans.feature("Tumor", square) for square in squares]).encode())
    assert capped([("a.geojson", OUTLINES)]) == ["accepted"]


def test_the_manual_states_every_limit(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/faults.md").read_text("utf-8")
    for limit in (value for value in vars(limits).values() if isinstance(value, limits.Limit)):
        assert f"{limit.most:,} {limit.unit}" in manual


@pytest.mark.slow
def test_a_board_s_memory_does_not_grow_as_the_square_of_its_rows(one_floor):
    """800 rows may take a gigabyte, so 240 may take 0.3."""
    toys.run("colour-histogram", out="one", evaluation="probe")
    [record] = Path("one").glob("*.json")
    for row in range(240):
        changed = json.loads(record.read_text()) | {"method": f"m{row}", "floor": False, "synthetic": False}
        written(f"many/{row}.json", json.dumps(changed).encode())
        written(f"many/{row}.npz", record.with_suffix(".npz").read_bytes())
    script = "import bench; bench.write_leaderboard('many', 'board'); print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "m239" in Path("board/README.md").read_text()
    assert int(status.split("VmHWM:")[1].split()[0]) < 300_000
