"""PCam's test tiles by hospital, from a table and from the original files."""

import csv
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import bench
import layouts
import toys
from bench.registry import DATASETS
from bench.tiles.catalogue import open_dataset

NAME = "pcam-hospitals"
TABLE = """path,label,slide,centre,slide_label
../tiles/0.png,normal,test_001,0,macro
../tiles/1.png,tumor,test_001,0,macro
../tiles/2.png,normal,test_002,1,negative
../tiles/3.png,tumor,test_049,1,macro
"""
REFERENCE = "image,type,class,center\ntest_001.tif,tumor,macro,1\ntest_002.tif,tumor,micro,0\n"


def table(text=TABLE, name="tiles.csv"):
    for number in range(4):
        layouts.save(f"tiles/{number}.png", number)
    Path("ids").mkdir(exist_ok=True)
    (file := Path("ids", name)).write_text(text)
    return file


def rows(root):
    bench.add_dataset(NAME, root)
    manifest = open_dataset(DATASETS.get(NAME)).manifest
    assert set(manifest.splits) == {""}
    labels = np.array(manifest.classes)[manifest.labels]
    return sorted(zip(manifest.origins, labels, manifest.groups, manifest.column("hospital"), strict=True))


def test_a_table_is_read_by_its_folder_or_as_a_file():
    expected = [
        ("../tiles/0.png", "normal", "test_001", "0"),
        ("../tiles/1.png", "tumor", "test_001", "0"),
        ("../tiles/2.png", "normal", "test_002", "1"),
    ]
    assert rows(table().parent) == expected
    retyped = TABLE.replace("test_", "camelyon16_Test_").replace("centre", "Hospital").replace(",", ";")
    assert rows(table(retyped.replace("tumor", "Tumor").replace("/", "\\"), "mine.csv")) == expected
    assert "transcribed" not in bench.describe_dataset(NAME).caveats[0]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("test_002", "normal_002", "line 4: normal_002 is no test slide"),
        ("tumor,test_001,0", "tumor,test_001,1", "line 3: test_001 has a second hospital"),
        ("test_002,1", "test_002,0", "one hospital only"),
        ("test_002,1", "test_002,NA", "no centre in line 4"),
        ("centre", "scanner", "no column 'hospital'"),
        ("tumor", "1", "'1' is no class"),
        ("2.png", "9.png", "not there"),
    ],
)
def test_a_wrong_table_is_refused(old, new, cause):
    with pytest.raises(bench.BenchError, match=cause):
        bench.add_dataset(NAME, table(TABLE.replace(old, new)))


def test_the_original_files_need_camelyon16s_reference():
    tiles = layouts.pcam("h5")
    slides = ["test_001"] * 2 + ["test_049"] * 2 + ["test_002"] * 2
    meta = Path("h5/camelyonpatch_level_2_split_test_meta.csv")
    meta.write_text("".join(f"{line}\n" for line in ["wsi", *(f"camelyon16_{slide}" for slide in slides)]))
    for text, cause in [
        (None, "lacks Camelyon16's reference.csv"),
        ("test_001,Tumor,IDC,Macro\n", "older reference.csv names no hospital"),
        (REFERENCE.replace("test_002", "test_003"), "no center for test_002"),
    ]:
        if text:
            Path("h5/reference.csv").write_text(text)
        with pytest.raises(bench.BenchError, match=cause):
            bench.add_dataset(NAME, "h5")
    Path("h5/reference.csv").write_text(REFERENCE)
    assert rows("h5") == [
        ("test/0", "normal", "test_001", "1"),
        ("test/1", "tumor", "test_001", "1"),
        ("test/4", "normal", "test_002", "0"),
        ("test/5", "tumor", "test_002", "0"),
    ]
    store = toys.stored(NAME, 32)
    for tile, origin in zip(store.tiles, store.manifest.origins, strict=True):
        assert np.array_equal(tile.transpose(1, 2, 0), tiles["test"][int(origin[-1])])
    assert "6 test tiles where the original has 32,768" in bench.describe_dataset(NAME).caveats[0]


@pytest.mark.slow
def test_the_real_table_agrees_with_camelyon16s_reference(real_data):
    with (real_data / "camelyon/reference.csv").open() as file:
        centres = {row["image"][:-4]: row["center"] for row in csv.DictReader(file)}
    found = rows(real_data / NAME)
    for origin, label, slide, hospital in found:
        assert (Path(origin).parts[-3:-1], hospital) == (("test", label), centres[slide])
    assert len(found) == 2767
    assert Counter(hospital for _, hospital in {row[2:] for row in found}) == {"0": 74, "1": 54}
    assert "transcribed" in bench.describe_dataset(NAME).caveats[0]


def test_each_hospital_is_tested_on_after_training_on_the_other():
    lines = [
        f"../tiles/{n}.png,{('normal', 'tumor')[n % 2]},test_00{n // 2},{'AB'[n // 2]}" for n in range(4)
    ]
    bench.add_dataset(NAME, table("\n".join(["path,label,slide,hospital", *lines])))
    bench.write_splits(NAME, "splits.csv", settings={"repeats": 1})
    with Path("splits.csv").open() as file:
        sides = {(row["fold"], row["part"], row["group"][-1]) for row in csv.DictReader(file)}
    assert sides == {("0", "test", "0"), ("0", "train", "1"), ("1", "test", "1"), ("1", "train", "0")}
