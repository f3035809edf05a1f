"""What bench writes never replaces a dataset's file, and never joins a dataset."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

import bench
import scans
import toys
from bench.outputs import RECEIPT, Outputs
from bench.tiles.folders import entries, images_in


@pytest.fixture
def lab():
    for number in range(24):
        (folder := Path("d", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        toys.picture(number, red=number % 2).save(folder / f"{number}.png")
    bench.add_dataset("lab", "d")


def classes():
    bench.add_dataset("lab", "d")
    return bench.describe_dataset("lab").classes


def without_tags(file):
    """As version 0.1 wrote its sheets."""
    with Image.open(file) as picture:
        Image.frombytes("RGB", picture.size, picture.tobytes()).save(file)
    Path(file).with_name(RECEIPT).unlink()


def test_a_sheet_replaces_only_the_same_dataset_s_sheet(cli, lab):
    def code(name, file, *flags):
        return cli("data", "info", name, "--sheet", file, *flags).code

    toys.picture(0).save("figure.png")
    mine = Path("figure.png").read_bytes()
    assert (code("lab", "figure.png"), Path("figure.png").read_bytes()) == (2, mine)
    assert [code("lab", "figure.png", "--overwrite"), code("lab", "figure.png")] == [0, 0]
    bench.add_dataset("other", "d/a")
    assert code("other", "figure.png") == 2
    without_tags("figure.png")
    assert [code("other", "figure.png"), code("lab", "figure.png")] == [2, 0]
    tile = Path("d/b/1.png").read_bytes()
    assert [code(name, "d/b/1.png", "--overwrite") for name in ("lab", "other")] == [2, 2]
    assert Path("d/b/1.png").read_bytes() == tile


@pytest.mark.parametrize("file", ["d/sheet.png", "d/a/7000.png", "d/looks/sheet.jpg"])
def test_a_sheet_is_no_tile(lab, file):
    bench.write_contact_sheet("lab", file)
    assert classes() == {"a": 12, "b": 12}
    shutil.copy(file, Path(file).with_stem("copy"))
    without_tags(file)
    assert classes() == {"a": 12, "b": 12}


def test_an_image_as_wide_as_a_sheet_is_a_tile():
    toys.picture(0).resize((1164, 138)).save("wide.png")
    assert list(images_in(Path())) == [Path("wide.png")]


def test_results_pages_and_the_home_are_no_classes(lab, monkeypatch):
    monkeypatch.setenv("BENCH_HOME", str(Path("d/bench").absolute()))
    bench.add_dataset("lab", "d")
    shutil.copytree("d/a", "d/bench/data/fetched")
    toys.keep_floors(monkeypatch)
    for _ in range(2):
        toys.run("colour-histogram", "lab", "lab", evaluation="knn", out="d/results")
    bench.write_leaderboard("d/results", "d/pages")
    assert len(list(Path("d").glob("*/plots/*.png"))) == 3
    assert classes() == {"a": 12, "b": 12}
    for receipt in Path("d").rglob(RECEIPT):  # version 0.1 wrote none
        receipt.unlink()
    assert classes() == {"a": 12, "b": 12}


def test_cut_tiles_do_not_join_the_dataset_around_them(lab):
    slide = scans.slide("slide.tif", scans.paint(512, 256, (64, 64, 448, 192, scans.PINK)))
    bench.tile_slides(slide, "d/a/cut", bench.Tiling(size=32, mpp=1), workers=1)
    assert any(images_in(Path("d/a/cut")))
    assert classes() == {"a": 12, "b": 12}


def test_predictions_are_no_table_of_labels_until_someone_edits_them():
    Outputs("predict").write(file := Path("said.csv"), "path,predicted\n")
    assert entries(Path()) == []
    file.write_text("path,label\n")
    assert entries(Path()) == [file]
