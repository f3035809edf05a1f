"""Each slide is cut once, or named with the reason."""

import json
from collections import Counter
from pathlib import Path

import pytest

import bench
from scans import PINK, asap, dicom, paint, rows, slide, square

SMALL = bench.Tiling(size=64, slide_mpp=0.5)


def tissue(seed=0):
    return paint(256, 256, glass=PINK, seed=seed)


def counts():
    return Counter(row["slide"] for row in rows())


@pytest.mark.parametrize("name", ["level-{}.dcm", "IMG{}", "1.2.840.{}", "{}.DCM"])
def test_a_dicom_slide_is_one_slide_however_it_is_named(name):
    files = dicom("all/case", tissue(), name=name)
    asap("notes/case.xml", ("Tumor", square(0, 0, 64, 64)))
    for given in (files, files[2], "all/case", "all", ["all", *files]):
        [result] = bench.tile_slides(given, "out", SMALL, annotations="notes")
        assert (result.labels, counts()) == ({"normal": 15, "tumor": 1}, {"case": 16})


def test_a_second_series_in_the_folder_does_not_rename_the_first():
    dicom("case", tissue(), name="a{}.dcm")
    bench.tile_slides("case", "out", SMALL)
    dicom("case", tissue(1), series=2, name="b{}.dcm")
    bench.tile_slides("case", "out", SMALL, workers=1)
    assert counts() == {"case": 16, "b0": 16}


def test_a_folder_of_several_formats(cli):
    for number, name in enumerate(["a.TIF", "b.svs", "c.btf", "d.scan", "e.tiff"]):
        slide(f"in/{name}", tissue(number))
    dicom("in/f", tissue(5))
    dicom("in", tissue(6), series=2, name="g{}.dcm")
    for name in ("e.isyntax", "h.vsi", "i.unheard"):
        Path("in", name).write_bytes(bytes(999))
    Path("in/link.tif").symlink_to("a.TIF")
    done = cli("tile", "in", "--out", "out", "--size", 64, "--slide-mpp", 0.5, "--workers", 1, "--json")
    assert counts() == dict.fromkeys([*"abcdef", "g0"], 16)
    assert (done.code, [result["slide"] for result in json.loads(done.out) if result["failed"]]) == (2, ["h"])
    assert all(name in done.err for name in ("e.isyntax", "i.unheard"))


def test_slides_that_each_have_a_folder_are_found():
    slide("in/0a1b/a.svs", tissue())
    slide("in/2c3d/b.svs", tissue(1))
    bench.tile_slides("in", "out", SMALL, workers=1)
    assert counts() == {"a": 16, "b": 16}
