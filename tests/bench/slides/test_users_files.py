"""What the user adds to a folder of tiles, or takes from it, stays that way."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import bench
from scans import PINK, asap, grid, labels, paint, rows, slide, square

STORED = Path(__file__).parents[2] / "stored"
EVERYWHERE = grid(0, 0, 256, 128)


@pytest.fixture
def tile(cli):
    path = slide("a.tif", paint(256, 128, glass=PINK))
    return lambda *flags, size=64: cli("tile", path, "--out", "out", "--size", size, *flags).code


def put(*names, text='{"format": 7, "mine": 1}'):
    for name in names:
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text(text)
    return lambda: all(Path("out", name).read_text() == text for name in names)


@pytest.mark.parametrize("name", ["records/a.json", "tiles.json", "manifest.csv", "tiles/a/curated.png"])
def test_a_file_in_the_way_stops_the_command(tile, name):
    is_kept = put(name)
    assert (tile(), is_kept()) == (2, True)


def test_other_files_stay_through_a_new_cut(tile):
    before = put("overviews/a.jpg", "records/notes.json")
    assert tile() == 0
    after = put("tiles/a/notes.txt", "tiles/a/masks/0.png", "tiles/a/a_1_1.png")
    shutil.copy("out/records/a.json", "out/records/a copy.json")
    assert (tile("--max-tiles", 3), before(), after(), len(rows())) == (0, True, True, 3)
    assert len(list(Path("out/tiles/a").glob("*.png"))) == 4


def test_a_tile_that_was_painted_on_is_never_replaced(tile):
    tile()
    Image.new("RGB", (64, 64)).save(file := Path("out/tiles/a/a_0_0.png"))
    mine = file.read_bytes()
    assert [tile(), tile("--seed", 1), file.read_bytes()] == [0, 2, mine]
    file.rename("mine.png")
    assert (tile("--seed", 1), len(rows())) == (0, 8)


def test_a_dataset_s_folder_gets_no_tiles(tile):
    for number in range(4):
        Path("out", "xy"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(paint(32, 32, seed=number)).save(f"out/{'xy'[number % 2]}/{number}.png")
    bench.add_dataset("lab", "out")
    assert (tile(), bench.describe_dataset("lab").classes) == (2, {"x": 2, "y": 2})


def test_a_removed_tile_stays_removed_until_it_is_restored(tile):
    tile()
    Path("out/tiles/a/a_0_0.png").unlink()
    pd.read_csv("out/manifest.csv").query("x != 64 or y != 0").to_csv("out/manifest.csv", index=False)
    asap("notes/a.xml", ("Tumor", square(0, 0, 128, 64)))
    for flags, size in [([], 64), ([], 64), (["--annotations", "notes"], 64), ([], 128), (["--seed", 1], 64)]:
        assert tile(*flags, size=size) == 0
        if size == 64:
            assert labels().keys() == EVERYWHERE - {(0, 0), (64, 0)}
            assert not list(Path("out/tiles/a").glob("a_0_0*"))
    pixels = np.stack([Image.open(Path("out", row["path"])) for row in rows()]) / 255
    assert json.loads(Path("out/tiles.json").read_text())["mean"] == pytest.approx(pixels.mean((0, 1, 2)))
    assert (tile("--seed", 1, "--restore"), labels().keys()) == (0, EVERYWHERE)
    assert Path("out/tiles/a/a_0_0.png").exists()


def test_a_slide_s_removed_folder_stays_removed_and_a_tile_put_back_returns(tile):
    tile()
    shutil.move("out/tiles/a", "bin")
    [result] = bench.tile_slides("a.tif", "out", bench.Tiling(size=64))
    assert (result.tiles, result.skipped, rows()) == (0, {"removed": 8}, [])
    shutil.move("bin", "out/tiles/a")
    assert (tile(), labels().keys()) == (0, EVERYWHERE)


@pytest.mark.parametrize("separator", [",", ";"])
def test_labels_and_columns_that_were_typed_into_the_manifest_stay(tile, separator):
    tile("--max-tiles", 3)
    table = pd.read_csv("out/manifest.csv").assign(patient="P7", label=["stroma", "", ""])
    table.to_csv("out/manifest.csv", index=False, sep=separator)
    assert [tile(), tile()] == [0, 0]
    assert [row["patient"] for row in rows()] == ["P7"] * 8
    assert [row["path"] for row in rows() if row["label"] == "stroma"] == [table["path"][0]]


@pytest.mark.parametrize("version", ["tiles-v1", "tiles"])
def test_a_stored_folder_is_cut_again_and_keeps_its_edits(cli, version):
    """`tiles-v1` is as version 0.1 wrote it."""
    shutil.copytree(STORED / "v2" / version, "out")
    command = ["tile", "a.tif", "--out", "out", "--size", 16, "--mpp", 2]
    Path("out/tiles/a/a_0_0.png").unlink()
    assert (cli(*command).code, len(rows())) == (0, 3)  # the slide has gone
    shutil.copy(STORED / "v2/slide.tif", "a.tif")
    assert (cli(*command).code, labels().keys()) == (0, {(64, 0), (0, 64), (64, 64)})
    assert (cli(*command[:4], "--size", 32, "--mpp", 1).code, len(rows())) == (0, 3)
    assert [file.name for file in Path("out/overviews").glob("*.jpg")] == ["a.jpg"]
