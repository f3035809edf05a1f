import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import bench
import toys
from bench.training.loader import Loader


@pytest.fixture
def folder():
    for number in range(24):
        path = Path(
            "tiles", ["train", "train", "test"][number % 3], ["normal", "tumor"][number % 2], f"{number}.png"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        toys.picture(number, number % 2).save(path)
    bench.add_dataset("pcam", "tiles")
    return Path("tiles")


def test_the_store_holds_each_image_beside_its_label(folder):
    store = toys.stored("pcam", 32)
    assert isinstance(store.tiles, np.memmap)
    for tile, origin, label in zip(store.tiles, store.manifest.origins, store.manifest.labels, strict=True):
        number = int(Path(origin).stem)
        assert label == number % 2
        assert np.array_equal(tile.transpose(1, 2, 0), toys.picture(number, number % 2))
    mean, std = Loader(store, rows := np.flatnonzero(~store.manifest.is_test)[:5], 1).statistics()
    assert np.allclose([mean, std], [f(store.tiles[rows] / 255, axis=(0, 2, 3)) for f in (np.mean, np.std)])


def test_litter_letter_case_and_file_names_change_nothing(folder):
    before = bench.describe_dataset("pcam")
    for litter in (
        "train/normal/._0.png",
        "train/.ipynb_checkpoints/a.png",
        "__MACOSX/b.png",
        "test/Thumbs.db",
    ):
        (folder / litter).parent.mkdir(exist_ok=True)
        (folder / litter).write_bytes(b"litter")
    (folder / "train/normal/0.png").rename(folder / "train/normal/zz.PNG")
    (folder / "test").rename(folder / "Test")
    assert bench.describe_dataset("PCam") == before


def test_a_changed_image_is_named_until_the_data_is_added_again(folder):
    before = bench.describe_dataset("pcam").fingerprint
    toys.picture(99).save(folder / "train/normal/0.png")
    with pytest.raises(bench.BenchError, match=r"changed since it was added: train/normal/0\.png"):
        bench.describe_dataset("pcam")
    bench.add_dataset("pcam", folder)
    assert bench.describe_dataset("pcam").fingerprint != before


def test_a_store_outlives_its_folder(folder):
    before = toys.run("vit-random", target="pcam")
    shutil.rmtree(folder)
    assert toys.run("vit-random", target="pcam").to_frame().equals(before.to_frame())
    with pytest.raises(bench.BenchError, match="no longer in"):
        toys.run("vit-random", target="pcam", settings={"tile_size": 16})


def test_a_failed_add_keeps_the_registration(folder):
    shutil.copytree(folder, "copy")
    Path("copy/train/normal").rename("copy/train/healthy")
    with pytest.raises(bench.BenchError, match="has images in healthy"):
        bench.add_dataset("pcam", "copy")
    assert bench.describe_dataset("pcam").tiles == 24


def test_a_later_format_is_refused(folder, home):
    file = home / "datasets" / "pcam.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 3}))
    with pytest.raises(bench.BenchError, match=r"format version 3.*Upgrade"):
        bench.describe_dataset("pcam")


def test_a_class_that_rests_on_one_patient_is_warned_of(cli):
    for number in range(4):
        toys.picture(number).save(f"{number}.png")
    rows = "path,label,patient\n0.png,common,7\n1.png,common,8\n2.png,rare,7\n3.png,rare,{}\n"
    for last, expected in [("007", ["rare"]), ("9", [])]:
        Path("tiles.csv").write_text(rows.format(last))
        assert ("Warning" in cli("data", "add", "mine", "tiles.csv").out) == bool(expected)
        assert json.loads(cli("data", "info", "mine", "--json").out)["classes_in_one_group"] == expected
